"""The subclass of TRL's `GRPOTrainer`. Every override of a private method of TRL or transformers is in this file."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from trl import GRPOTrainer
from trl.trainer.utils import use_adapter

from actors.kernels.cpu_lora import fuse_lora
from actors.learning.build import load_policy, lora_config, trl_arguments
from actors.learning.config import LearnerSpec
from actors.learning.first_batch import check_agreement
from actors.learning.forward import Forward, Scores, backbone_of, fits_fused_head
from actors.learning.sharding import Sharded, gather_optimiser, gather_weights, load_optimiser
from actors.learning.step_metrics import StepMetrics
from actors.model.adapter import base_tensors
from actors.model.loading import dtype_of, load_base, load_config
from actors.model.saving import check_saved, copy_side_files, narrowed, side_files
from actors.model.weight_files import ADAPTER_FILES
from actors.types import Batch, Completion, Metrics, Sample

_MEAN_OVER_TOKENS = ("dapo", "cispo", "vespo")  # the other losses are means over rows
_BUCKET_SIZE = "256MB"
_FILLER = Sample((0,), Completion((0,), (0.0,), (False,), "length"), 0.0)


@dataclass
class _MicroBatch:
    samples: list[Sample]
    inputs: dict[str, torch.Tensor]  # as TRL's loss takes them
    weight: float  # turns its own mean loss into its part of the whole batch's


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


class Learner(GRPOTrainer):
    """Trains on what `next_batch` returns.

    Before the first batch and after each, rank 0 calls `publish` with a folder of weights and each step's metrics.
    `progress` is called before each pass, and with True before a checkpoint is written, which may take long.
    """

    accelerator: Any
    ref_model: Any

    def __init__(
        self,
        spec: LearnerSpec,
        tokenizer: Any,
        next_batch: Callable[[], Batch],
        publish: Callable[[Path, list[Metrics]], None],
        progress: Callable[[bool], None] = lambda is_saving: None,
    ) -> None:
        args, policy = trl_arguments(spec), load_policy(spec)
        args.gradient_checkpointing &= policy.supports_gradient_checkpointing
        self._pad_token_id = getattr(policy.config.get_text_config(), "pad_token_id", None)
        continued = {p: p.data for p in policy.parameters() if p.requires_grad} if spec.source.adapter else {}
        self._shards = spec.strategy == "fsdp" and args.world_size > 1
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
        for config in getattr(self.model, "peft_config", {}).values():
            config.revision = spec.source.revision  # so that peft loads the saved adapter onto the same commit
        if self.ref_model is not None:
            self.ref_model.float()  # dequantised experts are in bfloat16, whatever was asked for
        if self._shards and self.ref_model is not None:
            self.ref_model = Sharded(self.ref_model, args)
        if not spec.on_gpu:
            fuse_lora(self.model)
        self.use_vllm = True  # from here on, this only makes TRL's loss correct for the sampler's log-probabilities
        self.remove_callback(PrinterCallback)
        self._spec, self._next_batch, self._publish = spec, next_batch, publish
        self._progress, self._side_files = progress, side_files(spec.source)
        self._published_dtype = getattr(torch, dtype_of(load_config(spec.source), spec.generator_dtype))
        self._is_first = True  # nothing has been trained on since this learner started
        self._forward = Forward(self.model.config, self.temperature, fits_fused_head(_base_of(self.model)))
        self._batch: Batch | None = None
        self._micro_batches: list[_MicroBatch] = []
        self._step_metrics: list[Metrics] = []  # of the current batch

    def run(self) -> None:
        resume_from = self._spec.resume_from
        self.train(resume_from_checkpoint=str(resume_from) if resume_from else None)

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        if self._shards:
            self.accelerator.device_placement = False  # or TRL would move the whole reference model there
        else:
            super()._move_model_to_device(model, device)

    # One step

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        model.train()
        metrics = StepMetrics(sequence_level=self.importance_sampling_level == "sequence")
        if self._batch is None:
            while not (batch := self._next_batch()).steps:  # the run is about to stop, and wants a checkpoint
                self._finish(batch)
            self._batch, self._began = batch, time.monotonic()
            if self._is_first and self._spec.max_sampler_gap is not None:
                check_agreement(self._sampler_gaps(batch, self._own_logprobs), self._spec)
            self._is_first, self._micro_batches = False, self._cut(self._batch)
            if batch.measure_kl:
                self._measure_kl(batch, metrics)
        preparing = self._lap()
        total = torch.zeros((), device=self.args.device)
        for micro in self._micro_batches:
            with nullcontext() if micro is self._micro_batches[-1] else self.accelerator.no_sync(model):
                self._scores = self._score(model, micro.samples, self.aux_loss_enabled)
                # On a batch's first step the policy has not moved, so this pass is the old policy's too.
                old = micro.inputs.setdefault("old_per_token_logps", self._scores.logprobs.detach())
                loss = self._compute_loss(model, micro.inputs) * micro.weight
                self.accelerator.backward(loss)
            total += loss.detach()
            gaps = (old - micro.inputs["sampling_per_token_logps"])[micro.inputs["completion_mask"].bool()]
            metrics.add(self._metrics["train"], gaps, rows=len(micro.samples))
            self._metrics["train"].clear()
        self._step_metrics.append(metrics.reduce() | {"time/reference": preparing})
        return total

    def _lap(self) -> float:
        """The seconds since this step's work began."""
        if self.args.device.type == "cuda":
            torch.cuda.synchronize()
        return time.monotonic() - self._began

    def _compute_loss(self, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """TRL's loss on this micro-batch alone. Its gathers for metrics need equal numbers of rows on all ranks."""
        accelerator, self.accelerator = self.accelerator, _OneRank(self.accelerator.device)
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self.accelerator = accelerator

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        return self._scores.logprobs, self._scores.entropy, self._scores.aux_loss

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        grad_norm = super()._get_grad_norm(model, grad_norm)
        if not math.isfinite(grad_norm):
            self._step_metrics[-1]["skipped"] = 1
            if self.accelerator.scaler is None:  # float16's scaler skips the step by itself
                model.zero_grad()
        return grad_norm

    def _score(self, model: Any, samples: Sequence[Sample], with_aux_loss: bool = False) -> Scores:
        self._progress(False)
        bare = model.module if isinstance(model, Sharded) else self.accelerator.unwrap_model(model)
        with self.accelerator.autocast(), backbone_of(_base_of(bare)) as backbone:
            return self._forward(model, backbone, samples, with_aux_loss)

    @torch.no_grad()
    def _own_logprobs(self, samples: Sequence[Sample]) -> torch.Tensor:
        return self._score(self.model_wrapped if self._shards else self.model, samples).logprobs

    @torch.no_grad()
    def _reference_logprobs(self, samples: Sequence[Sample]) -> torch.Tensor:
        if self.ref_model is not None:
            return self._score(self.ref_model, samples).logprobs
        # TRL keeps a frozen copy of an adapter that training continues from.
        with use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None):
            return self._own_logprobs(samples)

    def _measure_kl(self, batch: Batch, metrics: StepMetrics) -> None:
        """At `beta` 0, only a new adapter has a reference."""
        if self.beta == 0 and self._spec.lora:
            metrics.add_sampled_kl(self._sampler_gaps(batch, self._reference_logprobs))

    def _sampler_gaps(self, batch: Batch, logprobs: Callable[[Sequence[Sample]], torch.Tensor]) -> torch.Tensor:
        """Each token's log-probability less the sampler's, in a pass of its own that changes no bit of the update."""
        mine, gaps = self._forward.micro_batches(batch.samples, self._spec.micro_batch_tokens), []
        for samples in mine + [[_FILLER]] * (max(gather_object([len(mine)])) - len(mine)):
            inputs = self._loss_inputs(samples)
            gaps.append((logprobs(samples) - inputs["sampling_per_token_logps"])[inputs["completion_mask"].bool()])
        return torch.cat(gaps) if gaps else torch.zeros(0)

    def _cut(self, batch: Batch) -> list[_MicroBatch]:
        needs_every_row = self.beta != 0 or self.aux_loss_enabled
        useful = [sample for sample in batch.samples if sample.loss_tokens and (sample.advantage or needs_every_row)]
        mine = self._forward.micro_batches(useful, self._spec.micro_batch_tokens)
        # Ranks run equal numbers of passes, and at least the one in which they exchange gradients.
        fillers = max(1, *gather_object([len(mine)])) - len(mine)
        prepared = []
        for samples in mine:
            tokens = sum(sample.loss_tokens for sample in samples)
            share = tokens / batch.tokens if self.loss_type in _MEAN_OVER_TOKENS else len(samples) / batch.rows
            weight = share * self.accelerator.num_processes  # DDP and FSDP average over the ranks
            prepared.append(_MicroBatch(samples, self._loss_inputs(samples), weight))
        prepared += [_MicroBatch([_FILLER], self._loss_inputs([_FILLER]), 0.0) for _ in range(fillers)]
        for micro in prepared if self.beta != 0 else ():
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

    # Between steps

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Only counts steps. A real loader would fetch the next batch before the weights for it were published."""
        return DataLoader([{}] * self.args.max_steps, batch_size=1, collate_fn=lambda _: {})  # type: ignore[arg-type]

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._shards:  # a checkpoint's weights are loaded by now, and the optimiser is not yet made
            self.model_wrapped = Sharded(self.model, self.args)
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._publish_weights()
        return prepared

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self._batch is None:
            return
        logged = self.state.log_history.pop()
        self._step_metrics[-1] |= {name: logged[name] for name in ("loss", "grad_norm", "learning_rate")}
        self._step_metrics[-1]["time/learner"], self._began = self._lap(), time.monotonic()
        if len(self._step_metrics) == self._batch.steps:
            self._finish(self._batch)

    def _finish(self, batch: Batch) -> None:
        if batch.save:
            self._progress(True)
            Trainer._save_checkpoint(self, self.model, trial=None)  # TRL's own adds a model card
            self.accelerator.wait_for_everyone()
        self._publish_weights()
        self._batch, self._micro_batches, self._step_metrics = None, [], []

    def _publish_weights(self) -> None:
        weights = gather_weights(self.model) if self._shards else None
        if self.accelerator.is_main_process:
            with tempfile.TemporaryDirectory(prefix="grpo-publish-") as folder:
                is_whole = not isinstance(self.model, PeftModel)
                if is_whole:
                    weights = narrowed(self.model, weights or self.model.state_dict(), self._published_dtype)
                self._write_weights(folder, weights, max_shard_size=_BUCKET_SIZE)
                if is_whole and self._is_first:
                    check_saved(self.model, Path(folder))
                self._publish(Path(folder), self._step_metrics)

    # Checkpoints

    def _write_weights(self, folder: str, weights: dict[str, Any] | None, **options: Any) -> None:
        if isinstance(self.model, PeftModel):
            self.model.save_pretrained(
                folder, state_dict=weights, selected_adapters=["default"], save_embedding_layers=False
            )
            Path(folder, "README.md").unlink(missing_ok=True)  # an unfilled template
        else:
            self.model.config.use_cache = True  # the Trainer turns it off, which would slow the saved model
            # TRL sets the tokenizer's, which may have no embedding, or shift the positions of a model that is loaded.
            self.model.config.get_text_config().pad_token_id = self._pad_token_id
            self.model.save_pretrained(folder, state_dict=weights, **options)

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        weights = gather_weights(self.model) if self._shards else None
        if self.accelerator.is_main_process:
            self._write_weights(output_dir, weights)
            if embeddings := base_tensors(self._spec.source):  # generators have them, so only checkpoints need them
                file = Path(output_dir, ADAPTER_FILES[0])
                save_file(load_file(file) | {k: v.clone() for k, v in embeddings.items()}, file, {"format": "pt"})
            self.processing_class.save_pretrained(output_dir)
            copy_side_files(self._side_files, Path(output_dir))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = gather_optimiser(self.optimizer) if self._shards else self.optimizer.state_dict()
        if self.accelerator.is_main_process:
            torch.save(state, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        if self.accelerator.is_main_process or not self._shards:  # no step draws a random number
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if isinstance(self.model, PeftModel):
            set_peft_model_state_dict(self.model, load_peft_weights(resume_from_checkpoint, device="cpu"))
        else:  # through from_pretrained, which undoes any renaming that save_pretrained did
            saved = load_base(replace(self._spec.source, base=resume_from_checkpoint, revision=None), "float32")
            self.model.load_state_dict(saved.state_dict())

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if self._shards:
            load_optimiser(self.optimizer, Path(checkpoint, OPTIMIZER_NAME))
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)
        # The saved learning rate belongs to the old schedule, and `max_steps` or the rate may have changed.
        schedule = self.lr_scheduler
        schedule.base_lrs = [self.args.learning_rate] * len(schedule.base_lrs)
        schedule._last_lr = [self.args.learning_rate * factor(schedule.last_epoch) for factor in schedule.lr_lambdas]
        for group, rate in zip(self.optimizer.param_groups, schedule._last_lr, strict=True):
            group["lr"], group["initial_lr"] = rate, self.args.learning_rate
