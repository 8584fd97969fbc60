"""One base model for all the LoRA trials of a learner.

peft, TRL and transformers change a model in many ways: they replace modules, patch forwards, add hooks and edit its
config. None of that is undone here. Each trial gets modules of its own, and only the frozen weights' memory is shared.
"""

import copy
from types import FunctionType
from typing import Any

import torch
from peft import PeftConfig

from actors.errors import summary
from actors.learning.build import base_dtype, lora_config
from actors.learning.config import LearnerSpec
from actors.model.loading import load_base

_HARMLESS_INITIALISATIONS = (True, False, "gaussian", "orthogonal")  # PiSSA and its kin rewrite the base's weights
_LARGE_BUFFER_BYTES = 2**16  # A pass may change a small buffer. A large one is a mask or a quantised weight.


def base_key(spec: LearnerSpec) -> tuple[Any, ...] | None:
    """Runs with equal keys can share a base. None stands for a run that needs a base of its own."""
    source, adapter = spec.source, spec.lora and lora_config(spec.lora)
    if adapter and adapter.use_dora and spec.strategy == "fsdp":  # it is computed from whole weights
        return None
    if source.adapter:
        adapter = PeftConfig.from_pretrained(source.adapter, revision=source.adapter_revision)
    if not adapter or adapter.bias != "none" or adapter.init_lora_weights not in _HARMLESS_INITIALISATIONS:
        return None
    return source, base_dtype(spec), spec.on_gpu, spec.strategy


class SharedBase:
    """The first trial loads the weights. They are kept as a model that never runs, or under FSDP as its shards."""

    def __init__(self, key: tuple[Any, ...]) -> None:
        self.key = key
        self.shards: dict[str, torch.Tensor] = {}  # this rank's rows of each weight, which `DeferredBase` fills
        self.has_trained = False  # whether any trial has made a step on it
        self._model: Any = None

    def model_for(self, spec: LearnerSpec, device: torch.device) -> Any:
        """The base as if it had just been loaded."""
        if self._model is None:
            self._model = load_base(spec.source, base_dtype(spec), packed=True)
            if getattr(self._model, "quantization_method", None) != "bitsandbytes":  # which loads onto the device
                self._model.to(device)
        try:
            return _with_the_same_weights(self._model)
        except (TypeError, copy.Error) as error:
            print(f"warning: each trial loads {spec.source.base} again, because it cannot be copied: {summary(error)}.")
            model, self._model = self._model, None
            return model

    def weights(self) -> list[torch.Tensor]:
        return [*self.shards.values(), *(self._model.parameters() if self._model else ())]


def _with_the_same_weights(model: Any) -> Any:
    if any(_refers_to_a_module(value) for module in model.modules() for value in vars(module).values()):
        raise copy.Error("a function of the copy would call the original's layers")
    copies: dict[int, Any] = {id(each): each for each in model.buffers() if each.nbytes >= _LARGE_BUFFER_BYTES}
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter:  # a new one, so that casting or freezing it does not reach the original
            copies[id(weight)] = torch.nn.Parameter(weight.data, weight.requires_grad)
            vars(copies[id(weight)]).update(vars(weight))
        else:  # A quantised weight is never cast, and its module refers to its scales too.
            parts = [weight, *vars(weight).values()]
            copies |= {id(part): part for part in parts if not isinstance(part, torch.nn.Module)}
    return copy.deepcopy(model, copies)


def _refers_to_a_module(value: Any) -> bool:
    cells = value.__closure__ or () if isinstance(value, FunctionType) else ()
    return any(isinstance(cell.cell_contents, torch.nn.Module) for cell in cells)
