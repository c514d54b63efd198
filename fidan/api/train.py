"""`train` and `resume`: prepare the data, train, evaluate and export."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fidan.common.paths import DataSources, StrPath
from fidan.common.progress_reporter import ProgressReporter
from fidan.common.public_function import wrap_public_function
from fidan.common.run_metrics import RunResult
from fidan.evaluation.benchmarks.suite import build_benchmark_config
from fidan.models.device import check_device, limit_openmp_spinning
from fidan.pipeline.data_sampling import sample_for_training
from fidan.pipeline.launcher import is_worker_process
from fidan.pipeline.lifecycle import resume_training, start_training
from fidan.pipeline.overrides import gather_overrides
from fidan.pipeline.renamed_arguments import reject_renamed_arguments
from fidan.pipeline.run_arguments import RUN_ARGUMENTS_FILE
from fidan.pipeline.source_arguments import DataInput, accept_python_sources
from fidan.trainers.planning.budget import Budget

# Errors in the data are reported before PyTorch is imported, which takes seconds.
lazy from fidan.pipeline.runner import run_worker


@wrap_public_function
@reject_renamed_arguments
@accept_python_sources
def train(
    data: DataInput = (),
    *,
    out: StrPath,
    minutes: float | None = None,
    steps: int | None = None,
    tokens: int | None = None,
    epochs: float | None = None,
    overwrite: bool = False,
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
    pairs: StrPath | None = None,
    pairs_name: str | None = None,
    tasks: DataSources = (),
    allow_task_code: bool = False,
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
) -> RunResult:
    """Train a model on `data` in the run directory `out`, and return its metrics and paths.

    `data` is a path, a Hub dataset, a `datasets.Dataset` or `IterableDataset`, a data frame, an iterable of
    strings or dicts, or a list of those. If it is far more than the budget can use, a sample is read.

    The budget is at most one of `minutes`, `steps`, `tokens` and `epochs`. `minutes` counts from the call,
    or from `start_time`, a value of `time.monotonic()`. `device` is auto, cpu, cuda, cuda:N or mps, and is
    not stored in the run. `settings` maps dotted recipe keys to values, and overrides `recipe`. The other
    keywords correspond to the options of `fidan train`, and override both.

    `continue_from` is a finished run to train further, on its own data and on any new `data`.

    The final model is also evaluated on the minimal pairs in `pairs` and on the lm-evaluation-harness
    `tasks`. They are validated before training, and their time is outside the budget.

    Under a distributed launcher, every rank except 0 returns an empty dict.
    """
    start_time = start_time or time.monotonic()
    run_directory = Path(out)
    limit_openmp_spinning()
    check_device(device, distributed=True)
    if is_worker_process():
        run_worker(run_directory, device, trust_remote_code)
        return {}
    budget = Budget(minutes, steps, tokens, epochs)
    benchmark_config = build_benchmark_config(pairs, tasks, pairs_name)
    overrides = gather_overrides(
        data,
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
    return start_training(
        sample_for_training(overrides, budget, device, ProgressReporter(quiet)),
        budget,
        run_directory,
        overwrite=overwrite,
        start_time=start_time,
        device=device,
        trust_remote_code=trust_remote_code,
        quiet=quiet,
        benchmark_config=benchmark_config,
        allow_task_code=allow_task_code,
    )


@wrap_public_function
def resume(
    run: StrPath,
    *,
    memory: float | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    allow_task_code: bool = False,
    quiet: bool = False,
    start_time: float | None = None,
) -> RunResult:
    """Finish the interrupted run in the directory `run`, and return what `train` would have returned.

    `memory` replaces the run's memory limit. The other arguments are as for `train`.
    """
    start_time = start_time or time.monotonic()
    run_directory = Path(run)
    limit_openmp_spinning()
    check_device(device, distributed=True)
    if is_worker_process():
        # A finished run needs no workers. `run_worker` reports a directory that this node cannot access.
        if (run_directory / RUN_ARGUMENTS_FILE).is_file() or not run_directory.exists():
            run_worker(run_directory, device, trust_remote_code)
        return {}
    return resume_training(
        run_directory,
        memory=memory,
        allow_task_code=allow_task_code,
        start_time=start_time,
        device=device,
        trust_remote_code=trust_remote_code,
        quiet=quiet,
    )
