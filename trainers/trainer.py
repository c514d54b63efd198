"""The training loop of one stage: time budget, evaluation, rollback and checkpoints."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fidan.common.errors import UserError
from fidan.common.stage_metrics import (
    ValidationPoint,
)
from fidan.models.conversion import StateDict
from fidan.trainers.best_checkpoint import BestCheckpointTracker, WeightsKind, is_all_finite
from fidan.trainers.callbacks import TrainerCallback
from fidan.trainers.checkpoint_manager import Checkpoint, CheckpointManager
from fidan.trainers.compilation import CompilationError, compile_train_step
from fidan.trainers.config.recipe import Recipe
from fidan.trainers.data.base import Batch, StageData
from fidan.trainers.data.bpe_dropout import apply_bpe_dropout
from fidan.trainers.gain_calibration import calibrate_gains
from fidan.trainers.hardware import seed_device
from fidan.trainers.losses.base import LossFunction
from fidan.trainers.losses.sampled_softmax import SampledSoftmaxCandidates, sample_candidates
from fidan.trainers.optim.char_ngram import CHAR_NGRAM_UPDATE_INTERVAL, CharNgramUpdater
from fidan.trainers.optim.ema import WeightEMA
from fidan.trainers.optim.hooks import OptimizerHook
from fidan.trainers.optim.lr_scheduler import LR_BACKOFF_FACTOR, LRScheduler
from fidan.trainers.planning.budget import Deadline
from fidan.trainers.planning.eval_budget import STEP_TO_FORWARD_RATIO
from fidan.trainers.precision import autocast
from fidan.trainers.signals import SignalHandler, TrainingInterrupted, handle_stop_signals
from fidan.trainers.time_budget import StepCountController
from fidan.trainers.train_step import TrainStep
from fidan.trainers.trainer_state import TrainerState, TrainOutput

# Micro-batches between updates of the EMA and, on a CPU, between logs.
EMA_INTERVAL = 4
# A log reads the loss, which idles an accelerator until the host has enqueued the next step.
ACCELERATOR_LOG_SECONDS = 0.25
LOSS_HISTORY_LENGTH = 100
MAX_ROLLBACKS = 3
# A run can diverge and stay finite. A stable one never exceeds this multiple of its first or a uniform loss.
DIVERGENCE_FACTOR = 2
# Prevents a division by zero before the first step is timed.
MIN_TRAIN_SECONDS = 1e-9

type StepInputs = tuple[Batch, SampledSoftmaxCandidates | None]


class DivergenceError(Exception):
    """The training loss is above the divergence threshold, or a loss or weight is not finite."""


class Trainer:
    """Runs `recipe.stages[stage_index]`, and leaves `model` with the weights of the lowest validation loss.

    Step count revisions, learning-rate backoffs and a failed compilation change `state`, never `recipe`.
    `loss_function` and `optimizer_hooks` are passed to `TrainStep`. Between logs, the host reads nothing from
    the device, and processes exchange only gradients.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        recipe: Recipe,
        stage_index: int,
        stage_data: StageData,
        checkpoint_manager: CheckpointManager,
        callbacks: Sequence[TrainerCallback] = (),
        loss_function: LossFunction | None = None,
        optimizer_hooks: Sequence[OptimizerHook] = (),
    ) -> None:
        self.model = model
        self.recipe = recipe
        self.stage_index = stage_index
        self.stage_data = stage_data
        self.checkpoint_manager = checkpoint_manager
        self.callbacks = list(callbacks)
        self.distributed = checkpoint_manager.distributed
        self.stage = recipe.stages[stage_index]
        self.scheduler = LRScheduler(self.stage)
        self.train_step = TrainStep(
            model.train(), self.stage, recipe.precision, self.distributed, loss_function, optimizer_hooks
        )
        parameters: StateDict = {
            name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.ema = WeightEMA(parameters, self.stage.ema_window_ratio)
        self.best_tracker = BestCheckpointTracker(parameters, checkpoint_manager, stage_index)
        self.state = TrainerState(parameters, self.train_step, self.scheduler, self.ema, self.best_tracker)
        self.char_ngram_updater = None
        if stage_data.vocabulary_stats and self.stage.char_ngram_lr:
            token_texts = stage_data.vocabulary_stats.token_texts
            self.char_ngram_updater = CharNgramUpdater(token_texts, model, self.train_step.optimizer)
        self.is_cpu = self.distributed.device.type == "cpu"
        self.ema_interval = max(EMA_INTERVAL // self.stage.gradient_accumulation_steps, 1)
        self.log_interval = self.ema_interval if self.is_cpu else 1
        self.validation_seconds = 0.0
        self._unread_losses: list[Tensor] = []
        # At most one entry, under the arguments of `_load_inputs`.
        self._prefetched_inputs: dict[tuple[int, bool], StepInputs] = {}

    @property
    def tokens_per_second(self) -> float:
        output = self.state.output
        token_count = output.step_count * self.stage.batch_size * self.recipe.model.context_length
        return token_count / max(output.train_seconds, MIN_TRAIN_SECONDS)

    @property
    def is_compiled(self) -> bool:
        return self.recipe.compile and not self.state.compilation_failed

    def get_updated_recipe(self) -> Recipe:
        """Return a copy of `recipe` that reproduces the training so far without a time budget."""
        recipe = self.recipe.replace_stage(self.stage_index, self.scheduler.get_updated_stage())
        return recipe.model_copy(update={"compile": self.is_compiled})

    def _report_updated_recipe(self) -> None:
        recipe = self.get_updated_recipe()
        for callback in self.callbacks:
            callback.on_recipe_update(recipe)

    def _warn(self, message: str) -> None:
        for callback in self.callbacks:
            callback.on_warning(message)

    def _compute_validation_loss(self) -> float:
        start_time = time.monotonic()
        shard = slice(self.distributed.rank, None, self.distributed.world_size)
        with autocast(self.distributed.device, self.recipe.precision):
            local_sums = self.stage_data.compute_validation_loss(self.model, shard)
        loss_sum, label_count = self.distributed.all_reduce_sum(local_sums)
        self.validation_seconds = time.monotonic() - start_time
        return loss_sum / label_count

    @contextmanager
    def _enter_eval_mode(self) -> Iterator[None]:
        self.model.eval().zero_grad()
        with torch.compiler.set_stance("force_eager"):
            yield
        self.model.train()

    def _evaluate_and_save_if_best(self, step: int, kind: WeightsKind) -> float:
        loss = self._compute_validation_loss()
        self.best_tracker.save_if_best(loss, step, kind)
        return loss

    def _evaluate(self, step: int) -> None:
        with self._enter_eval_mode():
            loss = math.inf
            if self.ema.is_enabled:
                self.ema.swap_parameters()
                loss = self._evaluate_and_save_if_best(step, "average")
                self.ema.swap_parameters()
            # Until the learning rate has decayed, the EMA is always the better of the two.
            if step == self.scheduler.total_steps or not self.ema.is_enabled:
                loss = min(loss, self._evaluate_and_save_if_best(step, "checkpoint"))
            if not math.isfinite(loss):
                raise DivergenceError
            metrics: ValidationPoint = {"step": step, "loss": loss}
            for callback in self.callbacks:
                metrics = {**metrics, **callback.on_evaluate(step, loss, self.model)}
            self.state.output.validation_history.append(metrics)

    def _estimate_remaining_validation_seconds(self) -> float:
        seconds = self.validation_seconds
        if not seconds:
            token_count = self.stage_data.validation_token_count
            seconds = token_count / self.tokens_per_second / STEP_TO_FORWARD_RATIO
        return seconds * (self.stage.evaluations - len(self.state.output.validation_history) + 1)

    def _check_divergence(self) -> float:
        """Read the losses from the device, and return their mean since the last log."""
        state = self.state
        if self._unread_losses:
            local_losses = torch.stack(self._unread_losses).tolist()
            state.unlogged_losses += self.distributed.all_reduce_sum(local_losses)
            self._unread_losses = []
        losses = state.unlogged_losses
        if losses and not state.divergence_threshold:
            uniform_loss = math.log(self.model.config.get_text_config().vocab_size)
            state.divergence_threshold = DIVERGENCE_FACTOR * max(uniform_loss, losses[0])
        mean_loss = sum(losses) / max(len(losses), 1)
        # The negated comparison also rejects NaN.
        if not mean_loss <= state.divergence_threshold:
            raise DivergenceError
        return mean_loss

    def _uses_exact_loss(self, step: int) -> bool:
        return self.scheduler.get_progress(step) >= 1 - self.stage.exact_loss_ratio

    def _load_inputs(self, step: int, is_exact: bool) -> StepInputs:
        """Sample for the entire step, so that the result does not depend on micro-batches or processes."""
        stage = self.stage
        vocabulary_stats = self.stage_data.vocabulary_stats
        batch = self.stage_data.dataset[step]
        if not vocabulary_stats or is_exact:
            return batch, None
        seed = [self.recipe.seed, self.stage_index, step]
        if stage.bpe_dropout and stage.task_spec.has_token_stream:
            batch = apply_bpe_dropout(batch, vocabulary_stats.merge_pairs, stage.bpe_dropout, [*seed, 1])
        negative_count = stage.sampled_softmax_negatives
        if not negative_count:
            return batch, None
        return batch, sample_candidates(vocabulary_stats.token_counts, batch.labels, negative_count, seed)

    def get_inputs(self, step: int) -> StepInputs:
        """Return the batch and the sampled-softmax candidates of `step`, and keep them for the next call."""
        key = (step, self._uses_exact_loss(step))
        if key not in self._prefetched_inputs:
            self._prefetched_inputs = {key: self._load_inputs(*key)}
        return self._prefetched_inputs[key]

    def _get_context_length(self, step: int) -> int:
        return self.recipe.get_context_length(self.stage_index, self.scheduler.get_progress(step))

    def _run_step(self) -> None:
        step = self.state.output.step_count
        seed = [self.recipe.seed, self.stage_index, step, self.distributed.rank]
        seed_device(self.distributed.device, seed)
        batch, candidates = self.get_inputs(step)
        lr_factor = self.scheduler.get_lr_factor(step)
        used_cuda_graph = self.train_step.uses_cuda_graph
        loss = self.train_step(batch, lr_factor, self._get_context_length(step), candidates)
        self._unread_losses.append(loss)
        if used_cuda_graph and (reason := self.train_step.cuda_graph_error):
            self._warn(f"CUDA graph capture failed, so training continues eagerly: {reason}")
        if self.char_ngram_updater and (step + 1) % CHAR_NGRAM_UPDATE_INTERVAL == 0:
            self.char_ngram_updater.step(step + 1, self.stage.char_ngram_lr * lr_factor)
            self.train_step.run_post_update_hooks()
        self.state.output.step_count += 1
        if step + 1 < self.scheduler.total_steps:
            # Prefetch while the device runs this step.
            self.get_inputs(step + 1)

    def _log(self, loss: float) -> None:
        output = self.state.output
        self.state.unlogged_losses = []
        if self.scheduler.get_progress(output.step_count) * LOSS_HISTORY_LENGTH >= len(output.loss_history):
            output.loss_history.append({"step": output.step_count, "loss": loss})
        for callback in self.callbacks:
            callback.on_log(output.step_count, self.scheduler.total_steps, loss, self.tokens_per_second)

    def _choose_log_interval(self) -> int:
        """Return the steps between logs on an accelerator, doubling from 1 while the speed is uncertain."""
        output = self.state.output
        train_seconds = max(output.train_seconds, MIN_TRAIN_SECONDS)
        interval_by_time = int(ACCELERATOR_LOG_SECONDS * output.step_count / train_seconds)
        return max(
            min(interval_by_time, 2 * self.log_interval, self.scheduler.total_steps // LOSS_HISTORY_LENGTH), 1
        )

    def _save_checkpoint(self) -> None:
        self._report_updated_recipe()
        self.state.save_checkpoint(self.checkpoint_manager, self.stage_index)

    def _load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.state.load_checkpoint(self.checkpoint_manager, checkpoint)
        self.distributed.barrier()

    def _sync_control_state(self, is_save_due: bool, signal_handler: SignalHandler) -> tuple[bool, int]:
        """Adopt the main process's time-based decisions. Return `is_save_due`, and any process's signal."""
        # The other ranks contribute zeros, so the sum broadcasts the decisions.
        decisions = [0, 0, 0]
        if self.distributed.is_main_process:
            decisions = [self.scheduler.total_steps, is_save_due, self.log_interval]
        signal_number = signal_handler.signal_number
        sums = self.distributed.all_reduce_sum([*decisions, signal_number, bool(signal_number)])
        total_steps, save_flag, log_interval, signal_sum, signal_count = map(int, sums)
        if total_steps != self.scheduler.total_steps:
            self.scheduler.revise_step_count(self.state.output.step_count, total_steps)
        self.log_interval = log_interval
        return bool(save_flag), signal_sum // max(signal_count, 1)

    def _is_done(self) -> bool:
        output = self.state.output
        best_step = self.best_tracker.best.step
        unimproved_count = sum(metrics["step"] > best_step for metrics in output.validation_history)
        return (
            output.step_count >= self.scheduler.total_steps
            or unimproved_count == self.stage.early_stopping_patience
        )

    def _run_iteration(self) -> bool:
        """Take one step, with any EMA update, log and evaluation that is due. Return whether it logged."""
        output = self.state.output
        start_time = time.monotonic()
        should_evaluate = self.scheduler.should_evaluate_after(output.step_count)
        self._run_step()
        steps_since_log = len(self.state.unlogged_losses) + len(self._unread_losses)
        should_log = should_evaluate or steps_since_log >= self.log_interval
        loss = self._check_divergence() if should_log else math.nan
        is_ema_update_due = should_log if self.is_cpu else output.step_count % self.ema_interval == 0
        if should_evaluate or is_ema_update_due:
            self.ema.update(self.scheduler.get_progress(output.step_count))
        output.train_seconds += time.monotonic() - start_time
        if should_log:
            self._log(loss)
            if not self.is_cpu:
                self.log_interval = self._choose_log_interval()
        if should_evaluate:
            self._evaluate(output.step_count)
        return should_log

    def _check_divergence_and_save(self) -> None:
        start_time = time.monotonic()
        # This waits for the enqueued steps, so it counts as training time.
        self._check_divergence()
        self.state.output.train_seconds += time.monotonic() - start_time
        if not is_all_finite(self.state.parameters):
            raise DivergenceError
        self._save_checkpoint()

    def _raise_if_interrupted(self, signal_number: int) -> None:
        if signal_number:
            self.checkpoint_manager.synchronize()
            raise TrainingInterrupted(signal_number)

    def _run_steps(self, deadline: Deadline | None, signal_handler: SignalHandler) -> None:
        output = self.state.output
        last_save_time = time.monotonic()
        last_save_step = output.step_count
        step_count_controller = None
        timed_context_length = None
        while not self._is_done():
            # Each context length has its own speed, and its first steps may compile or capture a graph.
            context_length = self._get_context_length(output.step_count)
            if deadline and self.distributed.is_main_process and context_length != timed_context_length:
                timed_context_length = context_length
                step_count_controller = StepCountController(
                    self.scheduler, time.monotonic(), deadline, output.step_count
                )
            has_logged = self._run_iteration()
            is_save_due = False
            signal_number = 0
            if has_logged or self.distributed.world_size == 1:
                # Between logs, the host's clock is ahead of an accelerator's work.
                if step_count_controller and (has_logged or self.is_cpu):
                    overhead_seconds = self._estimate_remaining_validation_seconds()
                    step_count_controller.update_step_count(
                        output.step_count, time.monotonic(), output.train_seconds, overhead_seconds
                    )
                is_save_due = time.monotonic() > last_save_time + 60 * self.recipe.checkpoint_minutes
                is_save_due, signal_number = self._sync_control_state(is_save_due, signal_handler)
            is_checkpoint_step = output.step_count - last_save_step == self.stage.checkpoint_steps
            if is_save_due or is_checkpoint_step or signal_number or self._is_done():
                self._check_divergence_and_save()
                last_save_time = time.monotonic()
                last_save_step = output.step_count
            self._raise_if_interrupted(signal_number)

    def _roll_back(self) -> bool:
        """Load the last checkpoint, or the one before if that has diverged already, and back off the rates.

        Return False, and change nothing, after `MAX_ROLLBACKS` rollbacks without a recovery.
        """
        backoff_steps = self.scheduler.lr_backoff_steps
        diverged_step = self.state.output.step_count
        self.checkpoint_manager.synchronize()
        checkpoints = [
            checkpoint
            for checkpoint in self.checkpoint_manager.list_valid_checkpoints()
            if checkpoint.stage_index == self.stage_index
        ]
        # A backoff before the oldest checkpoint was a successful recovery.
        if sum(backoff_step >= checkpoints[-1].step for backoff_step in backoff_steps) >= MAX_ROLLBACKS:
            return False
        skips_newest = len(checkpoints) > 1 and checkpoints[0].step in backoff_steps
        self._load_checkpoint(checkpoints[1] if skips_newest else checkpoints[0])
        if skips_newest and self.distributed.is_main_process:
            checkpoints[0].path.unlink()
        step = self.state.output.step_count
        self.scheduler.add_backoff(step)
        lr_factor = LR_BACKOFF_FACTOR ** len(self.scheduler.lr_backoff_steps)
        for callback in self.callbacks:
            callback.on_rollback(diverged_step, step, lr_factor)
        self._save_checkpoint()
        return True

    def _compile(self, step: int) -> None:
        """Compile the train step, or fall back to eager steps in every process if that fails in any."""
        reason = None
        batch, candidates = self.get_inputs(step)
        try:
            compile_train_step(self.train_step, batch, self._get_context_length(step), candidates)
        except CompilationError as error:
            reason = str(error)
        (failure_count,) = self.distributed.all_reduce_sum([reason is not None])
        if failure_count:
            self.state.compilation_failed = True
            self._warn(
                "torch.compile does not work on this machine, so training continues eagerly: "
                f"{reason or 'it failed in another process'}"
            )

    def _prepare(self, checkpoint: Checkpoint | None) -> None:
        if self.recipe.compile:
            self._compile(checkpoint.step if checkpoint else 0)
        if checkpoint:
            self._load_checkpoint(checkpoint)
            return
        if self.recipe.start_from or self.stage_index > 0:
            # The initial weights are already trained, so they may remain the best.
            with self._enter_eval_mode():
                self._evaluate_and_save_if_best(0, "checkpoint")
        self._save_checkpoint()

    def _finish(self) -> TrainOutput:
        output = self.state.output
        best = self.best_tracker.best
        divergence_message = (
            f"Training diverged by step {output.step_count:,}, "
            f"after {MAX_ROLLBACKS} retries at lower learning rates"
        )
        if not best.weights_name:
            raise UserError(
                f"{divergence_message}, so there is no model to keep. "
                f"Lower stages.{self.stage_index}.muon_lr and stages.{self.stage_index}.adam_lr with --set, "
                "and pass --overwrite."
            )
        if output.diverged:
            self._warn(f"{divergence_message}. Keeping the weights of step {best.step:,}.")
        elif best.step == 0:
            self._warn("Training did not lower the validation loss, so the starting weights are kept.")
        self._report_updated_recipe()
        self.best_tracker.restore_best()
        if self.stage.calibration_steps:
            with self._enter_eval_mode():
                calibrate_gains(
                    self.train_step.loss_function,
                    self.stage_data.validation_examples,
                    self.stage_data.context_length,
                    self.stage.calibration_steps,
                )
        self.model.eval().zero_grad()
        output.best_checkpoint = {"step": best.step, "kind": best.kind, "loss": best.loss}
        return output

    def train(self, deadline: Deadline | None = None, checkpoint: Checkpoint | None = None) -> TrainOutput:
        """Train from `checkpoint` or from step 0, revising the step count so as to end at `deadline`."""
        self._prepare(checkpoint)
        with (
            handle_stop_signals(deferred=True) as signal_handler,
            torch.compiler.set_stance("default" if self.is_compiled else "force_eager"),
        ):
            while True:
                try:
                    self._run_steps(deadline, signal_handler)
                    break
                except DivergenceError:
                    self.model.train()
                    if not self._roll_back():
                        self.state.output.diverged = True
                        break
        _, signal_number = self._sync_control_state(is_save_due=False, signal_handler=signal_handler)
        self._raise_if_interrupted(signal_number)
        return self._finish()
