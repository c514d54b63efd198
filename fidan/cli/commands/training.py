"""The `train`, `plan`, `resume` and `grow` commands.

`start_time` is read before `fidan.train` and its siblings are accessed. That access imports PyTorch, and the
import counts toward the time budget.
"""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

import fidan
from fidan.cli import options
from fidan.cli.options import create_option
from fidan.cli.output import print_result
lazy from fidan.cli.formatters.runs import format_growth, format_plan_as_recipe, format_run


def train_model(
    data: options.DataArgument = None,
    *,
    out: Annotated[Path, Option(help="The run directory to write.")],
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a finished or interrupted run in --out.")
    ] = False,
    as_json: options.JsonOption = False,
    minutes: options.MinutesOption = None,
    steps: options.StepsOption = None,
    tokens: options.TokensOption = None,
    epochs: options.EpochsOption = None,
    recipe: options.RecipeOption = None,
    settings: options.SettingsOption = None,
    seed: options.SeedOption = None,
    start_from: options.StartFromOption = None,
    continue_from: options.ContinueOption = None,
    lora: options.LoraOption = False,
    qlora: options.QloraOption = False,
    trust_remote_code: options.TrustRemoteCodeOption = False,
    device: options.DeviceOption = "auto",
    memory: options.MemoryOption = None,
    trackers: options.TrackersOption = None,
    license: options.LicenseOption = None,
    credits: options.CreditOption = None,
    pairs: options.PairsOption = None,
    pairs_name: options.PairsNameOption = None,
    tasks: options.TasksOption = None,
    allow_task_code: options.AllowTaskCodeOption = False,
    sample: options.SampleOption = False,
    validation: options.ValidationOption = None,
    test: options.TestOption = None,
    mix: options.MixOption = None,
    group_column: options.GroupColumnOption = None,
    speeches: options.SpeechesOption = False,
    chats_as: options.ChatsAsOption = None,
    keep_identifiers: options.KeepIdentifiersOption = None,
    language: options.LanguageOption = None,
    encoding: options.EncodingOption = None,
    text_column: options.TextColumnOption = None,
    prompt_column: options.PromptColumnOption = None,
    reply_column: options.ReplyColumnOption = None,
    subset: options.SubsetOption = None,
    limit: options.LimitOption = None,
) -> None:
    """Prepare the data, then train, evaluate and export a model."""
    start_time = time.monotonic()
    result = fidan.train(
        options.parse_sources(data),
        out=out,
        overwrite=overwrite,
        start_time=start_time,
        minutes=minutes,
        steps=steps,
        tokens=tokens,
        epochs=epochs,
        recipe=recipe,
        settings=options.parse_settings(settings),
        seed=seed,
        start_from=start_from,
        continue_from=continue_from,
        tuning=options.select_tuning(lora, qlora),
        trust_remote_code=trust_remote_code,
        device=device,
        memory=memory,
        trackers=trackers,
        license=license,
        credits=credits,
        pairs=pairs,
        pairs_name=pairs_name,
        tasks=options.split_commas(tasks),
        allow_task_code=allow_task_code,
        sample=sample,
        validation=validation,
        test=test,
        mix=options.parse_mix(mix),
        group_column=group_column,
        speeches=speeches,
        chats_as=chats_as,
        keep_identifiers=options.split_commas(keep_identifiers),
        language=language,
        encoding=encoding,
        text_column=text_column,
        prompt_column=prompt_column,
        reply_column=reply_column,
        subset=subset,
        limit=limit,
    )
    print_result(result, format_run, as_json)


def plan_run(
    data: options.DataArgument = None,
    *,
    as_json: options.JsonOption = False,
    minutes: options.MinutesOption = None,
    steps: options.StepsOption = None,
    tokens: options.TokensOption = None,
    epochs: options.EpochsOption = None,
    recipe: options.RecipeOption = None,
    settings: options.SettingsOption = None,
    seed: options.SeedOption = None,
    start_from: options.StartFromOption = None,
    continue_from: options.ContinueOption = None,
    lora: options.LoraOption = False,
    qlora: options.QloraOption = False,
    trust_remote_code: options.TrustRemoteCodeOption = False,
    device: options.DeviceOption = "auto",
    memory: options.MemoryOption = None,
    trackers: options.TrackersOption = None,
    license: options.LicenseOption = None,
    credits: options.CreditOption = None,
    sample: options.SampleOption = False,
    validation: options.ValidationOption = None,
    test: options.TestOption = None,
    mix: options.MixOption = None,
    group_column: options.GroupColumnOption = None,
    speeches: options.SpeechesOption = False,
    chats_as: options.ChatsAsOption = None,
    keep_identifiers: options.KeepIdentifiersOption = None,
    language: options.LanguageOption = None,
    encoding: options.EncodingOption = None,
    text_column: options.TextColumnOption = None,
    prompt_column: options.PromptColumnOption = None,
    reply_column: options.ReplyColumnOption = None,
    subset: options.SubsetOption = None,
    limit: options.LimitOption = None,
) -> None:
    """Print the recipe that train would use with the same options."""
    start_time = time.monotonic()
    result = fidan.plan(
        options.parse_sources(data),
        start_time=start_time,
        minutes=minutes,
        steps=steps,
        tokens=tokens,
        epochs=epochs,
        recipe=recipe,
        settings=options.parse_settings(settings),
        seed=seed,
        start_from=start_from,
        continue_from=continue_from,
        tuning=options.select_tuning(lora, qlora),
        trust_remote_code=trust_remote_code,
        device=device,
        memory=memory,
        trackers=trackers,
        license=license,
        credits=credits,
        sample=sample,
        validation=validation,
        test=test,
        mix=options.parse_mix(mix),
        group_column=group_column,
        speeches=speeches,
        chats_as=chats_as,
        keep_identifiers=options.split_commas(keep_identifiers),
        language=language,
        encoding=encoding,
        text_column=text_column,
        prompt_column=prompt_column,
        reply_column=reply_column,
        subset=subset,
        limit=limit,
    )
    print_result(result, format_plan_as_recipe, as_json)


def resume_run(
    run: options.RunArgument,
    *,
    as_json: options.JsonOption = False,
    device: options.DeviceOption = "auto",
    memory: options.MemoryOption = None,
    trust_remote_code: options.TrustRemoteCodeOption = False,
    allow_task_code: options.AllowTaskCodeOption = False,
) -> None:
    """Resume an interrupted run."""
    start_time = time.monotonic()
    result = fidan.resume(
        run,
        start_time=start_time,
        device=device,
        memory=memory,
        trust_remote_code=trust_remote_code,
        allow_task_code=allow_task_code,
    )
    print_result(result, format_run, as_json)


def grow_model(
    model: options.ModelArgument,
    *,
    out: Annotated[Path, Option(help="The model directory to write.")],
    as_json: options.JsonOption = False,
    layers: Annotated[
        int | None, create_option("--layers", panel="Growth", help="Target number of layers.")
    ] = None,
    mlp_width: Annotated[
        int | None,
        create_option("--mlp-width", panel="Growth", help="Target intermediate size of each MLP or expert."),
    ] = None,
    experts: Annotated[
        int | None,
        create_option("--experts", panel="Growth", help="Number of experts that replace each MLP."),
    ] = None,
    experts_per_token: Annotated[
        int | None,
        create_option("--experts-per-token", panel="Growth", help="Active experts per token. Default: 2."),
    ] = None,
    seed: Annotated[
        int, create_option("--seed", panel="Growth", help="Random seed of the new weights. Default: 0.")
    ] = 0,
) -> None:
    """Expand a model into a larger one that computes the same function."""
    result = fidan.grow(
        model,
        out=out,
        layers=layers,
        mlp_width=mlp_width,
        experts=experts,
        experts_per_token=experts_per_token,
        seed=seed,
    )
    print_result(result, format_growth, as_json)
