"""Text output of `train`, `resume`, `plan` and `grow`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Final

import tomli_w

from fidan.cli.formatters.benchmarks import format_pair_scores, format_task_scores
from fidan.cli.formatters.common import BLOCK_BOOTSTRAP_NOTE
from fidan.cli.formatters.turns import format_turn_metrics
from fidan.common.filesystem import ADAPTER_DIRECTORY, BASE_DIRECTORY
from fidan.common.run_metrics import PretrainedMetrics, RunMetrics, RunResult
from fidan.common.score_metrics import HeldOutScores
from fidan.common.shell import quote_path
from fidan.common.stage_metrics import StageMetrics
from fidan.common.text import format_size
from fidan.common.turn_metrics import TurnMetrics
from fidan.corpus.prepared_corpus import find_training_corpus
from fidan.evaluation.formatting import describe_diagnostics, describe_test_details, format_with_interval
from fidan.pipeline.messages import (
    format_architecture,
    format_expert_metrics,
    format_parameter_count,
    format_plan,
)
from fidan.pipeline.plan_summary import PlanSummary
from fidan.pipeline.results import GrowthResult, ModelSummary
from fidan.trainers.tasks.registry import TASKS

BASELINE_NAMES: Final = ("compressor", "bigram", "uniform")
STAGE_OUTPUT_DESCRIPTIONS: Final = {
    ADAPTER_DIRECTORY: "The LoRA adapter",
    BASE_DIRECTORY: "The model from before chat tuning",
}


def format_plan_as_recipe(plan: PlanSummary) -> str:
    """Format `plan` as a valid recipe file, preceded by a summary in TOML comments."""
    summary = "".join(f"# {line}\n" for line in format_plan(plan).splitlines())
    return f"{summary}\n{tomli_w.dumps(plan['recipe']).rstrip()}"


def _format_model_size(model: ModelSummary) -> str:
    parameters_text = format_parameter_count(model["parameters"], model["active_parameters"])
    return f"{parameters_text} ({format_architecture(model)})"


def format_growth(growth: GrowthResult) -> str:
    return (
        f"From {_format_model_size(growth['before'])} to {_format_model_size(growth)}.\n"
        f"The logits changed by at most {growth['logit_change']:.1g}. To train the new weights:\n"
        f"  fidan train DATA --from {quote_path(growth['model'])} --out RUN"
    )


def _format_test_scores(label: str, scores: dict[str, HeldOutScores]) -> Iterator[str]:
    """Yield one line, prefixed with `label`, for each record kind in `scores`."""
    for metrics in scores.values():
        if "average_precision" in metrics:
            score = f"average precision {metrics['average_precision']:.3f}"
        else:
            score = format_with_interval(metrics["bits_per_byte"], metrics["interval"], unit=" bits per byte")
        yield f"{label}: {score} on {format_size(metrics['bytes'])} of test {metrics['of']}."


def _format_base(base: PretrainedMetrics) -> Iterator[str]:
    if transfer := base.get("transfer"):
        yield (
            f"Vocabulary: {transfer['added_tokens']:,} tokens added and {transfer['removed_tokens']:,} "
            f"removed; bytes per token went from {transfer['bytes_per_token_before']:.2f} "
            f"to {transfer['bytes_per_token_after']:.2f}."
        )
    if replay := base.get("replay"):
        yield (
            f"Replay text: {replay['before']['bits_per_byte']:.3f} bits per byte before training, "
            f"and {replay['after']['bits_per_byte']:.3f} after."
        )
    yield from _format_test_scores("Base model", base["scores"])


def _format_stage(stage_index: int, stage: StageMetrics, show_index: bool) -> Iterator[str]:
    sources = stage.get("sources", [])
    if len(sources) > 1:
        for source_number, source in enumerate(sources, start=1):
            yield f"Text source {source_number}: {source['tokens']:,} tokens, {source['epochs']:.2f} epochs."
    if packing := stage.get("packing"):
        yield (
            f"Packed {packing['conversations']:,} conversations with {packing['padding']:.1%} padding; "
            f"{packing['cut']:,} were truncated to the context length, "
            f"and {packing['dropped']:,} had no assistant token within it."
        )
    name = TASKS[stage["kind"]].progress_label.lower()
    if show_index:
        name = f"stage {stage_index}, {name}"
    yield from _format_test_scores(f"After {name}", stage["scores"])
    if "experts" in stage:
        yield format_expert_metrics(stage["experts"])


def _format_test_details(run: RunMetrics, run_directory: str) -> Iterator[str]:
    # File names are private, so they are in the corpus report and not in metrics.json.
    corpus = find_training_corpus(run_directory)
    source_names = [source.name for source in corpus.report.sources] if corpus else []
    for metrics in run.stages[-1]["scores"].values():
        yield from (f"  {line}" for line in describe_test_details(metrics, source_names))


def _format_turn_evaluation(turn_metrics: TurnMetrics, test_scores: HeldOutScores) -> Iterator[str]:
    yield f"\n{format_turn_metrics(turn_metrics)}"
    if leaked_count := test_scores["leaked"]:
        yield f"{leaked_count:,} test dialogues overlap the training data."


def _format_text_evaluation(run: RunMetrics) -> Iterator[str]:
    test_metrics = run.test
    if test_metrics["resampled"] == "blocks":
        yield BLOCK_BOOTSTRAP_NOTE
    for target_name, baselines in run.baselines.items():
        values = [f"{name} {baselines[name]['bits_per_byte']:.3f}" for name in BASELINE_NAMES]
        yield f"Baselines on the test {target_name}: {', '.join(values)}."
    compressor_metrics = run.baselines[test_metrics["of"]]["compressor"]
    if test_metrics["bits_per_byte"] > compressor_metrics["bits_per_byte"]:
        yield "The model is worse than the compressor baseline. It needs a larger budget or more data."
    yield from describe_diagnostics(run.diagnostics)

    forgetting = run.forgotten_bits_per_byte
    if forgetting is not None:
        yield f"Chat tuning changed the score on text by {forgetting:+.3f} bits per byte."
    for metrics in run.stages[-1]["scores"].values():
        if metrics["leaked"]:
            line = f"{metrics['leaked']:,} of {metrics['documents']:,} test records have leaked."
            if metrics["unleaked_bits_per_byte"]:
                line += f" The others score {metrics['unleaked_bits_per_byte']:.3f}."
            yield line
    if not test_metrics["lossless"]:
        yield "The tokenizer is lossy, so these scores are not comparable with those of other models."


def _format_usage_examples(run: RunMetrics, run_directory: str, model_directory: str) -> list[str]:
    run_directory = quote_path(run_directory)
    demo_command = f"  fidan demo {run_directory}"
    if run.turns:
        return [f"  fidan turns {run_directory} DIALOGUES", demo_command]
    if run.chat:
        inference_command = f"  fidan chat {run_directory}"
    else:
        inference_command = f'  fidan generate {run_directory} "Your prompt"'
    trust_argument = ", trust_remote_code=True" if run.has_remote_code else ""
    return [
        inference_command,
        demo_command,
        "Or load it in Python, with or without fidan:",
        "  from transformers import pipeline",
        f'  generate = pipeline("text-generation", model={model_directory!r}{trust_argument})',
    ]


def format_run(result: RunResult) -> str:
    run = RunMetrics.model_validate(result)
    lines: list[str] = []
    if run.base:
        lines.extend(_format_base(run.base))
    stage_kinds = {stage["kind"] for stage in run.stages}
    has_repeated_kind = len(stage_kinds) < len(run.stages)
    for stage_index, stage in enumerate(run.stages):
        lines.extend(_format_stage(stage_index, stage, show_index=has_repeated_kind))
    lines.extend(_format_test_details(run, result["run"]))
    lines.extend(_format_turn_evaluation(run.turns, run.test) if run.turns else _format_text_evaluation(run))
    if run.minimal_pairs:
        lines.append(f"\n{format_pair_scores({'This model': run.minimal_pairs})}\n")
    if run.tasks:
        lines.append(f"{format_task_scores({'This model': run.tasks})}\n")
    if not run.data["language"]:
        lines.append(
            f"To name the language on the card: fidan card {quote_path(result['run'])} --language CODE"
        )
    for name, description in STAGE_OUTPUT_DESCRIPTIONS.items():
        if (directory := Path(result["run"], name)).is_dir():
            lines.append(f"{description} is in {directory}.")
    lines.append(f"Done in {run.seconds:.0f} s. The model is in {result['model']}. Try it:")
    lines.extend(_format_usage_examples(run, result["run"], result["model"]))
    return "\n".join(lines)
