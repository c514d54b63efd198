import copy

import numpy as np
import pytest
import torch
from factories import create_random_model

import fidan
from fidan import UserError
from fidan.evaluation.token_losses import TokenizedExample
from fidan.trainers.config.parser import parse_overrides
from fidan.trainers.config.recipe_files import load_recipe, load_recipe_values
from fidan.trainers.config.validation import build_recipe
from fidan.trainers.gain_calibration import calibrate_gains
from fidan.trainers.losses.causal_lm import CausalLMLoss

CONTEXT_LENGTH = 16


def sample_sequences(model, count):
    """Sample from `model` token by token, so that it is perfectly calibrated on the result."""
    token_ids = torch.randint(model.config.vocab_size, (count, 1))
    with torch.no_grad():
        for _ in range(CONTEXT_LENGTH):
            probabilities = model(token_ids).logits[:, -1].softmax(-1)
            token_ids = torch.cat((token_ids, torch.multinomial(probabilities, 1)), dim=1)
    return token_ids


@pytest.mark.parametrize("variant", ["decoder", "moe"])
def test_calibration_undoes_a_wrong_temperature_on_unseen_text(variant):
    true_model = create_random_model(variant).eval()
    validation_ids, test_ids = sample_sequences(true_model, 300).chunk(2)
    model = copy.deepcopy(true_model)
    model.model.norm.weight.data *= 1.6

    def compute_excess_loss():
        return (model(test_ids, labels=test_ids).loss - true_model(test_ids, labels=test_ids).loss).item()

    initial_excess_loss = compute_excess_loss()
    examples = list(map(TokenizedExample, validation_ids.tolist()))
    calibrate_gains(CausalLMLoss(model), examples, CONTEXT_LENGTH, step_count=24)
    assert compute_excess_loss() < 0.2 * initial_excess_loss
    assert model.model.embed_tokens.weight.equal(true_model.model.embed_tokens.weight)


def test_unscored_tokens_do_not_affect_the_gains():
    def calibrate(unscored_token_id):
        model = create_random_model().eval()
        example = TokenizedExample([1, 2, 3, 4, 5, unscored_token_id], np.arange(6) < 5)
        calibrate_gains(CausalLMLoss(model), [example], CONTEXT_LENGTH, step_count=3)
        return model.model.norm.weight

    assert calibrate(6).equal(calibrate(7))
    assert not calibrate(6).equal(create_random_model().model.norm.weight)


def test_calibration_is_rejected_for_another_family():
    values = load_recipe_values("tiny-shakespeare-chat") | {"stages.0.calibration_steps": 4}
    with pytest.raises(UserError, match="calibration_steps requires a decoder"):
        build_recipe(parse_overrides(values))


def test_replay_of_a_format_1_recipe_is_not_calibrated(stored, data):
    recipe_paths = [path for path in stored.rglob("recipe.toml") if load_recipe(str(path)).start_from is None]
    recipe_path = next(path for path in recipe_paths if load_recipe(str(path)).stages[0].char_ngram_lr)
    plan = fidan.plan(data, recipe=recipe_path, epochs=10, quiet=True)
    assert [stage["calibration_steps"] for stage in plan["recipe"]["stages"]] == [0]
