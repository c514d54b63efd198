import csv
import shutil

import pytest
from factories import generate_documents, read_split_texts

import fidan
from fidan import UserError
from fidan.common.run_metrics import RunMetrics
from fidan.trainers.config.recipe_files import load_recipe


def read_texts(run_directory):
    return read_split_texts(run_directory / "work" / "corpus")


def test_more_time_starts_from_the_same_score_on_the_same_splits(run, tmp_path):
    prior_metrics = RunMetrics.load(run / "model")
    result = fidan.train(continue_from=run, out=tmp_path / "second", tokens=30_000, quiet=True)
    assert read_texts(tmp_path / "second") == read_texts(run)
    prior_score = prior_metrics.test["bits_per_byte"]
    assert result["base"]["scores"]["text"]["bits_per_byte"] == pytest.approx(prior_score, rel=1e-4)
    assert result["test"]["bits_per_byte"] < prior_score
    assert result["data"]["language"] == "tr"

    recipe = fidan.plan(continue_from=tmp_path / "second", steps=10, quiet=True)["recipe"]
    assert recipe["prior_tokens"] == prior_metrics.train["tokens"] + result["train"]["tokens"]
    assert recipe["stages"][0]["char_ngram_lr"] > 0


def test_more_text_keeps_the_old_text_and_ignores_its_options_for_it(cli, run, tmp_path):
    new_texts = generate_documents(80, first_seed=1000)
    with (tmp_path / "new.csv").open("w", encoding="cp1254", newline="") as file:
        csv.writer(file).writerows([("id", "body"), *enumerate(new_texts)])
    options = ["--text-column=body", "--encoding=cp1254", "--steps=2", "--out=second"]
    assert cli("train", "new.csv", "--continue", run, *options).exit_code == 0
    texts = read_texts(tmp_path / "second")
    old_texts = set(read_texts(run)["train"])
    assert old_texts < set(texts["train"])
    assert {*texts["train"], *texts["validation"], *texts["test"]} - old_texts == set(new_texts)


def test_model_grows_only_for_a_much_larger_budget(run):
    def plan_first_stage(tokens):
        return fidan.plan(continue_from=run, tokens=tokens, quiet=True)["recipe"]["stages"][0]

    assert plan_first_stage(10_000)["kind"] == "pretrain"
    stage = plan_first_stage(10**7)
    assert stage["kind"] == "grow"
    assert stage["num_hidden_layers"] > load_recipe(str(run / "recipe.toml")).model.num_hidden_layers


def test_grown_model_starts_from_the_prior_score(run, tmp_path):
    settings = {"stages.0.kind": "grow", "stages.0.num_hidden_layers": 3}
    result = fidan.train(continue_from=run, out=tmp_path / "second", steps=2, settings=settings, quiet=True)
    assert result["architecture"]["layers"] == 3
    assert result["test"]["bits_per_byte"] < 1.02 * RunMetrics.load(run / "model").test["bits_per_byte"]


def test_chat_run_continues_both_stages(chat_run, tmp_path):
    result = fidan.train(continue_from=chat_run, out=tmp_path / "second", steps=4, quiet=True)
    assert [stage["kind"] for stage in result["stages"]] == ["pretrain", "chat"]


def test_only_a_finished_run_can_be_continued(run, tmp_path):
    shutil.copytree(run / "model", tmp_path / "copy")
    with pytest.raises(UserError, match="not a finished run"):
        fidan.train(continue_from=tmp_path / "copy", out=tmp_path / "second")
    with pytest.raises(UserError, match="excludes --from"):
        fidan.train(continue_from=run, start_from=run, out=tmp_path / "second")
    with pytest.raises(UserError, match="cannot replace the one that it starts from"):
        fidan.train(continue_from=run, out=run, overwrite=True)
