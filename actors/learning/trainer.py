"""The subclass of TRL's `GRPOTrainer`. Every override of a private method of TRL or transformers is in this file."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftModel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from trl import GRPOTrainer
from trl.trainer.callbacks import SyncRefModelCallback
from trl.trainer.utils import use_adapter

from actors.kernels.cpu_linear import fuse_lora
from actors.learning.build import defer_base, load_policy, lora_config, trl_arguments
from actors.learning.checkpoints import Checkpoints
from actors.learning.checks import check_agreement
from actors.learning.config import LearnerSpec
from actors.learning.entropy import EntropyBonus, least_high_entropy
from actors.learning.forward import Scores, backbone_of, start_forward
from actors.learning.micro_batches import deal
from actors.learning.sharding import Sharded, gather_adapter
from actors.learning.shared_base import SharedBase
from actors.learning.snapshot import Snapshot
from actors.learning.step_metrics import StepMetrics
from actors.model.freezing import freeze
from actors.model.loading import dtype_of, load_config
from actors.model.weight_files import MODEL_FILES
from actors.types import Batch, Completion, Metrics, Prompt, Sample
from actors.weights.layers import Layers, write_layers

_MEAN_OVER_TOKENS = ("dapo", "cispo", "vespo")  # the other losses are means over rows
# Ranks must make equal numbers of passes, so one with too few samples runs this one, which has no weight in the loss.
_FILLER = Sample(Completion(Prompt((0,)), (0,), (0.0,), (False,), "length"), 0.0)


@dataclass
class _MicroBatch:
    samples: list[Sample]
    inputs: dict[str, torch.Tensor]  # as TRL's loss takes them
    weight: float  # turns its own mean loss into its share of the whole batch's loss
    chosen: torch.Tensor  # the tokens that the policy's loss and the entropy bonus act on


@dataclass(frozen=True)
class _OneRank:
    """The part of `Accelerator` that TRL's loss uses, as it behaves with no other ranks."""

    device: torch.device
    num_processes: int = 1

    def gather(self, tensor: torch.Tensor, reduction: str = "sum") -> torch.Tensor:
        return tensor

    gather_for_metrics = reduce = gather


def _base_of(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _as_reference(model: Any) -> AbstractContextManager[Any]:
    """TRL takes no reference model as an argument, and would load a whole one."""
    return patch("trl.trainer.grpo_trainer.create_model_from_path", lambda *_, **__: model)


class Learner(GRPOTrainer):
    """Call `start` once, and then `train_on`, `write_weights` and `snapshot` in any order. Each is a collective.

    The caller drives the steps, not the loop of transformers' `Trainer`, because a batch exists only after the weights
    for it have been sent. `on_progress` is called before each forward pass.
    """

    accelerator: Any
    ref_model: Any

    def __init__(
        self,
        spec: LearnerSpec,
        tokenizer: Any,
        on_progress: Callable[[], None] = lambda: None,
        shared: SharedBase | None = None,
    ) -> None:
        args = trl_arguments(spec)
        self._is_sharded = spec.strategy == "fsdp" and args.world_size > 1
        self._deferred = defer_base(spec, shared.shards if shared else None) if self._is_sharded else None
        base = shared.model_for(spec, args.device) if shared and not self._is_sharded else None
        policy = load_policy(spec, self._deferred.model if self._deferred else base)
        args.gradient_checkpointing &= policy.supports_gradient_checkpointing
        self._pad_token_id = getattr(policy.config.get_text_config(), "pad_token_id", None)
        continued = {p: p.data for p in policy.parameters() if p.requires_grad} if spec.source.adapter else {}
        has_reference = args.beta and not (spec.lora or spec.source.adapter)
        reference = defer_base(spec) if self._deferred and has_reference else None
        with _as_reference(reference.model) if reference else nullcontext():
            super().__init__(
                args=args,
                model=policy,
                peft_config=lora_config(spec.lora) if spec.lora else None,
                processing_class=tokenizer,
                # TRL insists on both, though neither is used: samples arrive generated and scored.
                reward_funcs=lambda **_: None,
                train_dataset=Dataset.from_dict({"prompt": [""]}),
            )
        for parameter in self.model.parameters():
            if parameter.requires_grad:  # on a 4-bit base, TRL has rounded the adapter to bfloat16
                parameter.data = continued.get(parameter, parameter.data).to(parameter.device, torch.float32)
        freeze(self.model, spec.freeze)
        for config in getattr(self.model, "peft_config", {}).values():
            config.revision = spec.source.revision  # so that peft loads the saved adapter onto the same commit
        if self.ref_model is not None:
            self.ref_model.float()  # dequantised experts are in bfloat16, whatever was asked for
        if self._is_sharded and self.ref_model is not None:
            self.ref_model = Sharded(self.ref_model, args)
        if reference:
            reference.read()
        if not spec.on_gpu:
            fuse_lora(self.model)
        self.use_vllm = True  # from here on, this only makes TRL's loss correct for the sampler's log-probabilities
        self.current_gradient_accumulation_steps = 1  # TRL's loss divides by it
        self._entropy_bonus_enabled = False  # `_backward` adds it
        self.entropy_bonus = EntropyBonus(spec.options)
        self._spec = spec
        self._on_progress = on_progress
        self._checkpoints = Checkpoints(self, spec.source)
        self._generator_dtype = getattr(torch, dtype_of(load_config(spec.source), spec.generator_dtype))
        self.checks_sampler = spec.max_sampler_gap is not None  # on the next batch
        self._forward = start_forward(_base_of(self.model), self.args, spec.options.trains_on_entropy)

    def start(self) -> None:
        """Have the `Trainer` wrap the model and make the optimiser and its schedule, and load any checkpoint."""
        checkpoint = self._spec.resume_from
        if checkpoint:
            self._checkpoints.restore_adapter(checkpoint)
        self.train()
        if self._deferred and (not checkpoint or isinstance(self.model, PeftModel)):
            self._deferred.read()
        if checkpoint:
            self._checkpoints.restore(checkpoint)

    def train_on(self, batch: Batch) -> list[Metrics]:
        """Make the batch's optimiser steps, and return the metrics of each. Every rank is given the whole batch."""
        began = self._now()
        self.model_wrapped.train()
        if self.checks_sampler:
            check_agreement(self._sampler_gaps(batch, self._own_logprobs), self._spec)
        self.checks_sampler = False
        micro_batches = self._micro_batches(batch)
        steps: list[Metrics] = []
        for _ in range(batch.steps):
            metrics = StepMetrics(sequence_level=self.importance_sampling_level == "sequence")
            if batch.measure_kl and not steps:
                self._measure_kl(batch, metrics)
            preparing = self._now() - began
            if self.top_entropy_quantile < 1:
                self._choose_tokens(micro_batches)
            losses = self._backward(micro_batches, metrics)
            update = self._update()
            spent = self._now() - began
            steps.append(metrics.reduce() | update | losses | {"time/reference": preparing, "time/learner": spent})
            began += spent
        return steps

    def write_weights(self, folder: Path) -> Iterator[Path]:
        """Write the adapter, or the whole model in the generators' precision, and yield each file when it is complete.

        Only rank 0 writes anything.
        """
        is_main, is_whole = self.accelerator.is_main_process, not isinstance(self.model, PeftModel)
        adapter = gather_adapter(self.model) if self._is_sharded and not is_whole else None
        if is_main:
            self._save_pretrained(str(folder), {} if is_whole else adapter)  # of a whole model, only the config
            (folder / MODEL_FILES[0]).unlink(missing_ok=True)
            yield from sorted(folder.iterdir())
        if is_whole:
            yield from write_layers(self.layers(), folder if is_main else None)

    def layers(self) -> Layers:
        return Layers(self.model, self._generator_dtype)

    def snapshot(self) -> Snapshot:
        """Copy this rank's files of a checkpoint to host memory."""
        return self._checkpoints.snapshot()

    # One step

    def _choose_tokens(self, micro_batches: list[_MicroBatch]) -> None:
        """Keep the tokens of the highest entropy. The threshold needs all of them, and so passes of its own."""
        pairs = [(micro, self._own_scores(micro.samples).entropy) for micro in micro_batches]
        mine = torch.cat([entropy[micro.inputs["completion_mask"].bool()] for micro, entropy in pairs])
        least = least_high_entropy(mine, self.top_entropy_quantile)
        for micro, entropy in pairs:
            micro.chosen = micro.inputs["completion_mask"] * (entropy >= least)

    def _backward(self, micro_batches: list[_MicroBatch], metrics: StepMetrics) -> Metrics:
        """Accumulate the whole batch's gradient, and return its loss."""
        model, has_bonus = self.model_wrapped, self._spec.options.has_entropy_bonus
        total, entropy = torch.zeros((), device=self.args.device), torch.zeros((), device=self.args.device)
        tokens = self._mean_of_ranks(sum(micro.chosen.sum() for micro in micro_batches)) if has_bonus else 0
        for micro in micro_batches:
            with nullcontext() if micro is micro_batches[-1] else self.accelerator.no_sync(model):
                self._scores, self._chosen = self._score(model, micro.samples, self.aux_loss_enabled), micro.chosen
                # On a batch's first step the policy has not moved, so this pass is the old policy's too.
                old = micro.inputs.setdefault("old_per_token_logps", self._scores.logprobs.detach())
                loss = self._compute_loss(model, micro.inputs) * micro.weight
                if tokens:  # the bonus is a mean over tokens, whatever the loss is a mean over
                    assert self._scores.entropy is not None
                    share = (self._scores.entropy * micro.chosen).sum() / tokens
                    loss = loss - self.entropy_bonus.weight * share
                    entropy += share.detach()
                self.accelerator.backward(loss)
            total += loss.detach()
            gaps = (old - micro.inputs["sampling_per_token_logps"])[micro.inputs["completion_mask"].bool()]
            metrics.add(self._metrics["train"], gaps, rows=len(micro.samples))
            self._metrics["train"].clear()
        whole = self._mean_of_ranks(total)
        if not has_bonus:
            return {"loss": whole}
        mean_entropy = self._mean_of_ranks(entropy)
        policy_loss = whole + self.entropy_bonus.weight * mean_entropy
        self.entropy_bonus.observe(mean_entropy)
        return {"loss": whole, "policy_loss": policy_loss, "entropy_coef": self.entropy_bonus.coefficient}

    def _mean_of_ranks(self, value: Any) -> float:
        return sum(gather_object([value.item()])) / self.accelerator.num_processes

    def _update(self) -> Metrics:
        """Clip and apply the gradient as the `Trainer` does, except that one which is not finite changes nothing."""
        model = self.model_wrapped
        clipped = self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None
        grad_norm = self._get_grad_norm(model, clipped).item()
        metrics: Metrics = {"grad_norm": grad_norm, "learning_rate": self._get_learning_rate()}
        if not math.isfinite(grad_norm):
            metrics["skipped"] = 1
            if self.accelerator.scaler is None:  # float16's scaler skips the step by itself
                model.zero_grad()
        self.optimizer.step()
        if not self.accelerator.optimizer_step_was_skipped:
            self.lr_scheduler.step()
        model.zero_grad()
        self.state.global_step += 1
        if self.args.sync_ref_model and self.state.global_step % self.args.ref_model_sync_steps == 0:
            SyncRefModelCallback.sync_target_model(self.model, self.ref_model, self.args.ref_model_mixup_alpha)
        return metrics

    def _now(self) -> float:
        if self.args.device.type == "cuda":
            torch.cuda.synchronize()
        return time.monotonic()

    def _compute_loss(self, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """TRL's loss on this micro-batch alone. Its gathers for metrics need equal numbers of rows on all ranks."""
        accelerator, self.accelerator = self.accelerator, _OneRank(self.accelerator.device)
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self.accelerator = accelerator

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        return self._scores.logprobs, self._scores.entropy, self._scores.aux_loss

    def get_high_entropy_mask(self, *args: Any) -> torch.Tensor:
        return self._chosen

    def _score(self, model: Any, samples: Sequence[Sample], with_aux_loss: bool = False) -> Scores:
        self._on_progress()
        bare = model.module if isinstance(model, Sharded) else self.accelerator.unwrap_model(model)
        with self.accelerator.autocast(), backbone_of(_base_of(bare)) as backbone:
            return self._forward(model, backbone, samples, with_aux_loss)

    @torch.no_grad()
    def _own_scores(self, samples: Sequence[Sample]) -> Any:
        return self._score(self.model_wrapped if self._is_sharded else self.model, samples)

    def _own_logprobs(self, samples: Sequence[Sample]) -> torch.Tensor:
        return self._own_scores(samples).logprobs

    @torch.no_grad()
    def _reference_logprobs(self, samples: Sequence[Sample]) -> torch.Tensor:
        if self.ref_model is not None:
            return self._score(self.ref_model, samples).logprobs
        # TRL keeps a frozen copy of an adapter that training continues from.
        with use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None):
            logprobs = self._own_logprobs(samples)
        freeze(self.model, self._spec.freeze)  # peft has just made the whole adapter trainable again
        return logprobs

    def _measure_kl(self, batch: Batch, metrics: StepMetrics) -> None:
        """Above `beta` 0 the loss reports KL anyway. At 0, only a new adapter has a reference model: its base."""
        if self.beta == 0 and self._spec.lora:
            metrics.add_sampled_kl(self._sampler_gaps(batch, self._reference_logprobs))

    def _sampler_gaps(self, batch: Batch, logprobs: Callable[[Sequence[Sample]], torch.Tensor]) -> torch.Tensor:
        """Each token's log-probability minus the sampler's, from separate passes that do not affect the update."""
        gaps = []
        for samples in self._my_passes(batch.samples):
            inputs = self._loss_inputs(samples)
            gaps.append((logprobs(samples) - inputs["sampling_per_token_logps"])[inputs["completion_mask"].bool()])
        return torch.cat(gaps)

    def _my_passes(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """This rank's part of the samples. Ranks run equal numbers of passes, and at least one."""
        rounds = deal(samples, self.accelerator.num_processes, self._forward.limits(self._spec.micro_batch_tokens))
        mine = [parts[self.accelerator.process_index] for parts in rounds] or [[]]
        return [[replace(s, completion=s.completion.unpacked()) for s in part] or [_FILLER] for part in mine]

    def _micro_batches(self, batch: Batch) -> list[_MicroBatch]:
        """This rank's passes, each with its weight in the loss and the reference's scores."""
        needs_every_row = self.beta != 0 or self.aux_loss_enabled or self._spec.options.trains_on_entropy
        useful = [sample for sample in batch.samples if sample.loss_tokens and (sample.advantage or needs_every_row)]
        prepared = []
        for samples in self._my_passes(useful):
            tokens = sum(sample.loss_tokens for sample in samples)
            count, whole = (tokens, batch.tokens) if self.loss_type in _MEAN_OVER_TOKENS else (len(samples), batch.rows)
            weight = count / whole * self.accelerator.num_processes if tokens else 0.0  # DDP and FSDP average the ranks
            inputs = self._loss_inputs(samples)
            prepared.append(_MicroBatch(samples, inputs, weight, inputs["completion_mask"]))
        if self.beta != 0:
            for micro in prepared:
                micro.inputs["ref_per_token_logps"] = self._reference_logprobs(micro.samples)
        return prepared

    def _loss_inputs(self, samples: list[Sample]) -> dict[str, torch.Tensor]:
        def padded(field: str) -> torch.Tensor:
            rows = [torch.tensor(getattr(sample.completion, field)) for sample in samples]
            return pad_sequence(rows, batch_first=True).to(self.args.device)  # (samples, longest completion)

        ids, mask = padded("ids"), padded("loss_mask").long()
        return {
            "prompt_ids": ids[:, :0],  # TRL reads the prompt only for its own forward pass
            "prompt_mask": mask[:, :0],
            "completion_ids": ids,
            "completion_mask": mask,
            "sampling_per_token_logps": padded("logprobs"),
            "advantages": torch.tensor([float(sample.advantage) for sample in samples], device=self.args.device),
            "num_items_in_batch": mask.sum(),
        }

    # What `start` does

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The `Trainer` only takes its length."""
        return DataLoader([{}] * self.args.max_steps)  # type: ignore[arg-type]

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        if self._is_sharded:
            self.accelerator.device_placement = False  # or TRL would move the whole reference model there
        else:
            super()._move_model_to_device(model, device)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_sharded:  # the optimiser is not yet made
            self.model_wrapped = Sharded(self.model, self.args, self._deferred)
        elif self.args.world_size == 1:
            # A single learner needs neither DDP's copy of the gradients nor its broadcast of the weights. This mode
            # applies mixed precision alone, and accelerate does not wrap a model that it has already prepared.
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        return super()._prepare_for_training(*args, **kwargs)

    def _run_epoch(self, **_: Any) -> None:
        """Runs no step, so that `train` returns once everything is set up."""

    def _finalize_training(self, *_: Any) -> None:
        pass

    # Files for generators and checkpoints

    def _save_pretrained(self, folder: str, weights: dict[str, Any] | None) -> None:
        if isinstance(self.model, PeftModel):
            self.model.save_pretrained(
                folder, state_dict=weights, selected_adapters=["default"], save_embedding_layers=False
            )
            Path(folder, "README.md").unlink(missing_ok=True)  # an unfilled template
        else:
            self.model.config.use_cache = True  # the Trainer turns it off, which would slow the saved model
            # TRL sets the tokenizer's pad token here, which may have no embedding, or shift a loaded model's positions.
            self.model.config.get_text_config().pad_token_id = self._pad_token_id
            self.model.save_pretrained(folder, state_dict=weights)
