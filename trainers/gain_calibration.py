"""Calibration of a trained decoder's gains on the validation split.

After many epochs a model is overconfident, and relies on memorized text instead of its context. A few scalar
gains correct much of that. They are multiplied into the weights, so the architecture is unchanged.
"""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from fidan.evaluation.token_losses import TokenizedExample
from fidan.hub_models.modeling_base import IGNORE_INDEX
from fidan.trainers.data.base import Batch
from fidan.trainers.losses.base import LossFunction

# The attention output has one gain per head. The other three scale a layer's attention logits, a layer's MLP
# and the model's logits.
ATTENTION_OUTPUT_SUFFIX = "o_proj.weight"
SCALED_WEIGHT_SUFFIXES = (ATTENTION_OUTPUT_SUFFIX, "q_norm.weight", "down_proj.weight", "model.norm.weight")
BATCH_TOKENS = 2048
PEAK_LR = 0.05
ADAM_BETAS = (0.7, 0.95)
# The standard deviation of the Gaussian prior on each log-gain, which matters for a tiny validation split.
PRIOR_STD = 0.4


def _build_batches(examples: Sequence[TokenizedExample], context_length: int) -> list[Batch]:
    """Concatenate `examples`, and split them into sequences. Only their scored tokens are labels."""
    input_ids = []
    labels = []
    for token_ids, loss_mask, _ in examples:
        input_ids.append(np.asarray(token_ids[:-1], np.int64))
        labels.append(np.where(True if loss_mask is None else loss_mask[1:], token_ids[1:], IGNORE_INDEX))

    def split_into_batches(arrays: list[np.ndarray], padding_id: int) -> tuple[Tensor, ...]:
        stream = torch.from_numpy(np.concatenate(arrays, dtype=np.int64))
        sequences = F.pad(stream, (0, -len(stream) % context_length), value=padding_id)
        batch_count = max(round(len(sequences) / max(BATCH_TOKENS, context_length)), 1)
        return sequences.view(-1, context_length).tensor_split(batch_count)

    pairs = zip(split_into_batches(input_ids, 0), split_into_batches(labels, IGNORE_INDEX), strict=True)
    return [Batch(*pair) for pair in pairs]


def _scale_weights(weights: dict[str, Tensor], log_gains: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights that have gains, with each gain applied to an equal range of input channels."""
    return {
        name: weights[name] * log_gain.exp().repeat_interleave(weights[name].shape[-1] // len(log_gain))
        for name, log_gain in log_gains.items()
    }


def calibrate_gains(
    loss_function: LossFunction, examples: Sequence[TokenizedExample], context_length: int, step_count: int
) -> None:
    """Fit the gains of `loss_function.model` to `examples` in `step_count` steps, and apply them in place."""
    model = loss_function.model
    weights = {name: parameter.detach() for name, parameter in loss_function.named_parameters()}
    log_gains = {
        name: weight.new_zeros(
            model.config.num_attention_heads if name.endswith(ATTENTION_OUTPUT_SUFFIX) else 1
        ).requires_grad_()
        for name, weight in weights.items()
        if name.endswith(SCALED_WEIGHT_SUFFIXES)
    }
    batches = _build_batches(examples, context_length)[:step_count]
    optimizer = torch.optim.Adam(log_gains.values(), PEAK_LR, ADAM_BETAS)
    for step, batch in enumerate(islice(cycle(batches), step_count)):
        optimizer.param_groups[0]["lr"] = PEAK_LR * min(2 * (1 - step / step_count), 1)
        scaled_weights = weights | _scale_weights(weights, log_gains)
        batch_nats = functional_call(loss_function, scaled_weights, (batch.to(model.device),))
        prior_nats = torch.cat(list(log_gains.values())).square().sum() / (2 * PRIOR_STD**2)
        optimizer.zero_grad()
        (batch_nats + prior_nats / len(batches)).backward()
        optimizer.step()
    with torch.no_grad():
        for name, scaled_weight in _scale_weights(weights, log_gains).items():
            weights[name].copy_(scaled_weight)
