"""One adapter at a time on a base model, for the transformers engine."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from peft.tuners import lora

from actors.kernels import cpu_linear
from actors.model.adapter import load_adapter


class Adapters:
    """The base weights stay as they are, because subtracting the last adapter would not give the same bits."""

    def __init__(self, base: Any) -> None:
        self._model = base
        self._config: bytes | None = None  # of the adapter that is on it
        self._merged: list[torch.nn.Module] = []

    def apply(self, folder: Path | None) -> Any:
        """Without a folder, it is the base model."""
        while self._merged:
            del self._merged.pop().forward
        before, self._config = self._config, None
        config = (folder / "adapter_config.json").read_bytes() if folder else None
        if config and config == before:
            set_peft_model_state_dict(self._model, load_peft_weights(str(folder), device="cpu"))
        else:
            base = self._model.unload() if isinstance(self._model, PeftModel) else self._model
            vars(base).pop("peft_config", None)
            self._model = load_adapter(base, str(folder)) if folder else base
        self._config = config
        self._merge_within(self._model)
        return self._model

    @torch.no_grad()
    def _merge_within(self, parent: torch.nn.Module) -> None:
        """Each linear layer gets a copy of its weights with the adapter added, in the form that decodes fastest."""
        for module in parent.children():
            layer = module.base_layer if type(module) is lora.Linear else module
            # In half precision or 4 bits, adding would round small updates away.
            if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32 and layer.weight.is_cpu:
                weight, bias = (layer.weight, layer.bias) if layer is module else _merged(module)
                module.forward = partial(cpu_linear.linear, weight=cpu_linear.packed(weight), bias=bias)
                self._merged.append(module)
            elif not isinstance(module, lora.LoraLayer):
                self._merge_within(module)


def _merged(module: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """peft merges in place, so it is given copies."""
    layer = module.base_layer
    originals = layer.weight, layer.bias
    layer.weight, layer.bias = (None if each is None else torch.nn.Parameter(each.clone()) for each in originals)
    try:
        module.merge()
        return layer.weight, layer.bias
    finally:
        layer.weight, layer.bias = originals
        module.merged_adapters.clear()
