"""`plan`: the recipe that `train` would use, without training."""

import time
from collections.abc import Mapping, Sequence

from fidan.common.paths import StrPath
from fidan.common.progress_reporter import ProgressReporter
from fidan.common.public_function import wrap_public_function
from fidan.models.device import check_device, limit_openmp_spinning
from fidan.pipeline.data_sampling import sample_for_planning
from fidan.pipeline.overrides import gather_overrides
from fidan.pipeline.plan_summary import PlanSummary
from fidan.pipeline.renamed_arguments import reject_renamed_arguments
from fidan.pipeline.setup import plan_dry_run, summarize_complete_recipe
from fidan.pipeline.source_arguments import DataInput, accept_python_sources, resolve_sources
from fidan.trainers.config.validation import is_complete_recipe
from fidan.trainers.planning.budget import Budget


@wrap_public_function
@reject_renamed_arguments
@accept_python_sources
def plan(
    data: DataInput = (),
    *,
    minutes: float | None = None,
    steps: int | None = None,
    tokens: int | None = None,
    epochs: float | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    quiet: bool = False,
    start_time: float | None = None,
    sample: bool = False,
    recipe: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int | None = None,
    start_from: StrPath | None = None,
    continue_from: StrPath | None = None,
    tuning: str | None = None,
    license: str | None = None,
    credits: Sequence[str] | None = None,
    memory: float | None = None,
    trackers: Sequence[str] | None = None,
    validation: DataInput | None = None,
    test: DataInput | None = None,
    mix: Sequence[float | str] | None = None,
    group_column: str | None = None,
    speeches: bool = False,
    chats_as: str | None = None,
    keep_identifiers: Sequence[str] | None = None,
    language: str | None = None,
    encoding: str | None = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    reply_column: str | None = None,
    subset: str | None = None,
    limit: int | None = None,
) -> PlanSummary:
    """Return the plan that `train` would execute with the same arguments. A complete recipe needs no data.

    Of large data only a sample is read, from which the token counts are extrapolated.
    """
    start_time = start_time or time.monotonic()
    limit_openmp_spinning()
    check_device(device, distributed=True)
    budget = Budget(minutes, steps, tokens, epochs)
    sources = resolve_sources(data)
    overrides = gather_overrides(
        sources,
        sample=sample,
        recipe=recipe,
        settings=settings,
        seed=seed,
        start_from=start_from,
        continue_from=continue_from,
        tuning=tuning,
        license=license,
        credits=credits,
        memory=memory,
        trackers=trackers,
        validation=validation,
        test=test,
        mix=mix,
        group_column=group_column,
        speeches=speeches,
        chats_as=chats_as,
        keep_identifiers=keep_identifiers,
        language=language,
        encoding=encoding,
        text_column=text_column,
        prompt_column=prompt_column,
        reply_column=reply_column,
        subset=subset,
        limit=limit,
    )
    if not (sources or sample or budget) and is_complete_recipe(overrides):
        return summarize_complete_recipe(overrides, device)
    if not overrides.data.sources:
        return plan_dry_run(overrides, budget, start_time, device, trust_remote_code, quiet)
    plan_sample = sample_for_planning(overrides, budget, device, ProgressReporter(quiet))
    summary = plan_dry_run(
        plan_sample.overrides, budget, start_time, device, trust_remote_code, quiet, plan_sample.data_scale
    )
    if plan_sample.data_scale != 1:
        # These describe the sample that was planned on, and not the data of the run.
        summary["recipe"].pop("data_digest", None)
        summary["recipe"]["data"].pop("sample_fractions", None)
        if plan_sample.training_fractions:
            summary["recipe"]["data"]["sample_fractions"] = plan_sample.training_fractions
    return summary
