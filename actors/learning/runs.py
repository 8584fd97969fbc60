"""The runs that one rank holds. A sweep's trials take turns on it, and each keeps its own `Learner` in between."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from torch.utils._pytree import tree_leaves
from transformers.utils.import_utils import enable_tf32

from actors.learning.config import LearnerSpec
from actors.learning.shared_base import SharedBase, base_key
from actors.learning.trainer import Learner
from actors.model.tensor_files import local_rows
from actors.types import Batch, Metrics


@dataclass
class _Run:
    learner: Learner
    spec: LearnerSpec
    base: SharedBase | None
    accelerate_states: dict[Any, dict[str, Any]]  # accelerate has one for the process, and each new trainer resets it
    on_host: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = field(default_factory=list)

    def leave_device(self) -> None:
        """Moves the memory, and not the tensors, to which the optimiser, DDP and FSDP all refer."""
        shared = {weight.untyped_storage().data_ptr() for weight in self.base.weights()} if self.base else set()
        for tensor in tree_leaves([*self.learner.model.parameters(), *self.learner.optimizer.state.values()]):
            if isinstance(tensor, torch.Tensor) and tensor.ndim and _is_on_device(tensor):
                storage = local_rows(tensor)[0].untyped_storage()
                if storage.nbytes() and storage.resizable() and storage.data_ptr() not in shared:
                    self.on_host.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
                    storage.resize_(0)

    def enter_device(self) -> None:
        while self.on_host:
            storage, kept = self.on_host.pop()
            storage.resize_(kept.nbytes())
            storage.copy_(kept)
        for kind, state in self.accelerate_states.items():
            kind._shared_state.update(state)
        _set_torch_switches(self.spec)


class Runs:
    """Only the run in use has its adapter and optimiser on the GPU, so several need no more memory there than one."""

    def __init__(self) -> None:
        self._runs: dict[int, _Run] = {}
        self._active: int | None = None
        self._base: SharedBase | None = None

    def add(self, number: int, spec: LearnerSpec, tokenizer: Any, on_progress: Callable[[], None]) -> Learner:
        """Makes and starts the run's learner, in place of any that has this number. Run 0 shares its base with none."""
        if number in self._runs:
            self.drop(number)
        self._set_active_aside()
        key = base_key(spec) if number else None
        if not self._base or self._base.key != key:
            self._base = SharedBase(key) if key else None
        _set_torch_switches(spec)
        learner = Learner(spec, tokenizer, on_progress, self._base)
        if self._base:  # DDP would send the whole base to every rank
            frozen = [name for name, weight in learner.model.named_parameters() if not weight.requires_grad]
            learner.model._ddp_params_and_buffers_to_ignore = frozen
        learner.start()
        states = {kind: dict(kind._shared_state) for kind in (AcceleratorState, PartialState)}
        self._runs[number], self._active = _Run(learner, spec, self._base, states), number
        return learner

    def use(self, number: int) -> Learner:
        if number != self._active:
            self._set_active_aside()
            self._active = number
            self._runs[number].enter_device()
        return self._runs[number].learner

    def train(self, number: int, batch: Batch) -> list[Metrics]:
        """Checking that the sampler computes the same model takes a pass over the batch, so a base gets that once."""
        learner, base = self.use(number), self._runs[number].base
        if base and base.has_trained:
            learner.checks_sampler = False
        metrics = learner.train_on(batch)
        if base:
            base.has_trained = True
        return metrics

    def drop(self, number: int) -> None:
        self._runs.pop(number, None)
        gc.collect()  # a trainer refers to itself, so only this frees it, even one that failed to start

    def _set_active_aside(self) -> None:
        active, self._active = self._active, None
        if active in self._runs:
            self._runs[active].leave_device()
            torch.cuda.empty_cache()  # the next run's tensors may have other sizes


def _is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def _set_torch_switches(spec: LearnerSpec) -> None:
    """transformers turns these on for the whole process, and never off."""
    torch.use_deterministic_algorithms(spec.options.full_determinism)
    torch.backends.cudnn.deterministic = spec.options.full_determinism
    if spec.on_gpu:
        enable_tf32(bool(spec.options.tf32))
