import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fidan import UserError
from fidan.trainers.config.parser import parse_overrides
from fidan.trainers.distributed import DistributedContext
from fidan.trainers.planning import heuristics
from fidan.trainers.planning.budget import Budget
from fidan.trainers.planning.compute_budget import estimate_compute_budget
from fidan.trainers.planning.model_planning import plan_model
from fidan.trainers.planning.planned_model import PlannedModel
from fidan.trainers.planning.planner import plan_recipe, plan_tokenizer
from fidan.trainers.planning.request import resolve_request
from fidan.trainers.planning.stage_allocation import DatasetStats
from fidan.trainers.planning.throughput import DeviceProfiler, Throughput

FLOPS_PER_SECOND = 1e10


class MockProfiler(DeviceProfiler):
    """A CPU that trains every model at `FLOPS_PER_SECOND`."""

    def __init__(self):
        self.distributed = DistributedContext(torch.device("cpu"))

    def select_precision(self):
        return "fp32"

    def measure_throughput(self, recipe, pretrained, task_spec):
        model = PlannedModel.from_config(recipe.model, recipe.tokenizer.vocab_size)
        flops_per_token = heuristics.estimate_flops_per_token(model, uses_sampled_softmax=True)
        return Throughput(FLOPS_PER_SECOND / flops_per_token, 1e5)


def create_request(budget, corpus_bytes, settings=None):
    return resolve_request(parse_overrides(settings or {}), budget, ["text"], corpus_bytes, MockProfiler())


def create_stats(corpus_bytes):
    return [DatasetStats(corpus_bytes // 4, test_bytes=4000, test_token_count=1000, conversation_lengths=[])]


def plan_text_recipe(budget, corpus_bytes, settings=None):
    request = create_request(budget, corpus_bytes, settings)
    compute = estimate_compute_budget(request, time.monotonic(), MockProfiler())
    vocab_size = plan_tokenizer(request, compute).vocab_size
    return plan_recipe(request, compute, vocab_size, create_stats(corpus_bytes)).recipe


@given(st.floats(3, 10.5), st.floats(4, 10))
def test_token_budget_is_met_within_one_step(log_token_count, log_corpus_bytes):
    token_count = int(10**log_token_count)
    recipe = plan_text_recipe(Budget(tokens=token_count), int(10**log_corpus_bytes))
    tokens_per_step = recipe.stages[0].batch_size * recipe.model.context_length
    assert 0 <= recipe.stages[0].steps * tokens_per_step - token_count < tokens_per_step


@given(st.floats(9, 19), st.floats(4, 10))
def test_model_size_is_monotonic_in_flops(log_flops, log_corpus_bytes):
    corpus_bytes = int(10**log_corpus_bytes)
    smaller = heuristics.choose_model_size(10**log_flops, corpus_bytes)
    larger = heuristics.choose_model_size(3 * 10**log_flops, corpus_bytes)
    assert smaller.num_hidden_layers <= larger.num_hidden_layers
    assert smaller.hidden_size <= larger.hidden_size
    assert smaller.context_length <= larger.context_length


@given(st.floats(9, 16), st.floats(4.3, 8))
def test_layers_never_cost_less_for_a_larger_budget(log_flops, log_corpus_bytes):
    def estimate_cost(flops):
        model = plan_model(create_request(Budget(minutes=1), int(10**log_corpus_bytes)), flops)
        return heuristics.estimate_flops_per_token(model) - heuristics.estimate_head_flops(model)

    assert estimate_cost(10**log_flops) <= estimate_cost(10 ** (log_flops + 1))


def test_many_epochs_get_a_wide_calibrated_model_unless_a_size_is_set():
    budget = Budget(tokens=3 * 10**6)
    recipe = plan_text_recipe(budget, 400_000)
    assert recipe.model.intermediate_size < recipe.model.hidden_size == 192
    assert recipe.stages[0].calibration_steps
    single_epoch = plan_text_recipe(budget, 10**8)
    assert single_epoch.model.intermediate_size > single_epoch.model.hidden_size
    assert not single_epoch.stages[0].calibration_steps
    assert plan_text_recipe(budget, 400_000, {"model.hidden_size": 256}).model.intermediate_size == 512


def test_flops_budget_excludes_time_outside_training(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1015.0)
    compute = estimate_compute_budget(create_request(Budget(minutes=1.25), 10**7), 1000.0, MockProfiler())
    # Of 75 seconds, 15 have elapsed, and as many are reserved for the work after planning.
    assert compute.flops == pytest.approx(45 * FLOPS_PER_SECOND)


def test_short_fine_tuning_gets_a_lower_learning_rate():
    def choose_lr(step_count):
        return heuristics.choose_adamw_settings(
            500, step_count, is_finetuning=True, uses_adapters=False
        ).adam_lr

    assert choose_lr(25) == pytest.approx(choose_lr(100) / 2)
    assert choose_lr(100) == choose_lr(10_000)


def test_planning_does_not_modify_its_arguments(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0)
    request = create_request(Budget(minutes=2), 10**7)
    compute = estimate_compute_budget(request, 1000.0, MockProfiler())
    first_plan = plan_recipe(request, compute, 4096, create_stats(10**7))
    assert plan_recipe(request, compute, 4096, create_stats(10**7)) == first_plan
    assert first_plan.time_budget.stage_ratios == [1]
    assert compute.time_budget.stage_ratios == []


@pytest.mark.parametrize("overrides", [{"stages.0.micro_batch_size": 10**11}, {"model.hidden_size": 2**18}])
def test_plan_that_exceeds_memory_is_rejected(overrides):
    with pytest.raises(UserError, match="fit in memory"):
        plan_text_recipe(Budget(steps=5), 10**6, overrides)


def test_more_epochs_increase_regularization():
    multi_epoch = plan_text_recipe(Budget(tokens=10**7), 10**6)
    single_epoch = plan_text_recipe(Budget(tokens=10**7), 10**9)
    assert multi_epoch.model.dropout > single_epoch.model.dropout == 0
    assert multi_epoch.stages[0].weight_decay > single_epoch.stages[0].weight_decay
    assert multi_epoch.stages[0].bpe_dropout > single_epoch.stages[0].bpe_dropout == 0
    assert multi_epoch.model.induction_heads == "match_and_copy"
    assert single_epoch.model.induction_heads == "match"
    assert multi_epoch.tokenizer.vocab_size < single_epoch.tokenizer.vocab_size


@pytest.mark.parametrize(
    ("overrides", "uses_sampled_softmax", "uses_char_ngrams"),
    [
        ({}, True, True),
        ({"tokenizer.vocab_size": 1024}, False, True),
        ({"model.family": "gpt"}, False, False),
        ({"stages.0.optimizer": "adamw8bit"}, False, False),
    ],
)
def test_sampled_softmax_and_char_ngrams_are_planned_only_where_measured(
    overrides, uses_sampled_softmax, uses_char_ngrams
):
    stage = plan_text_recipe(Budget(tokens=10**6), 10**7, overrides).stages[0]
    assert (stage.sampled_softmax_negatives > 0) == uses_sampled_softmax
    assert (stage.char_ngram_lr > 0) == uses_char_ngrams


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.induction_heads": "none"},
        {"model.num_hidden_layers": 1},
        {"model.num_key_value_heads": 1},
        {"model.family": "gpt"},
    ],
)
def test_induction_heads_are_not_planned_against_overrides(overrides):
    assert plan_text_recipe(Budget(tokens=10**7), 10**7, overrides).model.induction_heads == "none"


def test_large_budget_disables_induction_heads_only_on_a_large_corpus():
    budget = Budget(tokens=10**10)
    assert plan_text_recipe(budget, 10**6).model.induction_heads == "match_and_copy"
    assert plan_text_recipe(budget, 10**10).model.induction_heads == "none"


@pytest.mark.parametrize(
    ("name", "value"), [("num_attention_heads", 5), ("hidden_size", 50), ("num_key_value_heads", 3)]
)
def test_planned_sizes_adapt_to_an_override(name, value):
    model = plan_text_recipe(Budget(steps=500), 10**6, {f"model.{name}": value}).model
    assert getattr(model, name) == value
