"""Faster frozen linear layers on a CPU, with or without LoRA."""

import platform
from typing import Any

import torch
from peft.tuners import lora

AVAILABLE = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
_USUAL_ROWS = 32


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Like torch's `linear`, but only for float32 on a CPU, and without autograd."""
    if not AVAILABLE:
        return torch.nn.functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def packed(weight: torch.Tensor) -> torch.Tensor:
    """Convert a weight once to the layout that `linear` would otherwise make on every call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS) if AVAILABLE else weight


def use_onednn(model: torch.nn.Module) -> None:
    """Run frozen float32 linear layers through oneDNN. torch's default, MKL, is slow on AMD's processors."""
    if AVAILABLE:
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.__class__ = _OneDnnLinear


class _OneDnnLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        trains = any(parameter.requires_grad for parameter in self.parameters())
        if trains or not input.is_cpu or input.dtype != torch.float32:
            return super().forward(input)
        return _FrozenLinear.apply(input, self.weight, self.bias)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.weight = weight
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return linear(gradient, context.weight.t()), None, None


def fuse_lora(model: Any) -> None:
    """Give plain LoRA layers a kernel with fewer passes over the activations. The model must have no dropout."""
    for module in model.modules():
        if type(module) is lora.Linear and "default" in module.lora_A and not module.lora_variant:
            layer = module.base_layer
            is_plain = isinstance(layer, torch.nn.Linear) and module.lora_B["default"].bias is None
            is_frozen = all(not each.requires_grad and each.dtype == torch.float32 for each in layer.parameters())
            if is_plain and is_frozen:
                module.__class__ = _FusedLoraLinear


class _FusedLoraLinear(lora.Linear):
    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if self.disable_adapters or self.active_adapters != ["default"] or not is_plain:
            return super().forward(x, *args, **kwargs)
        down = self.lora_A["default"].weight
        up = self.lora_B["default"].weight * self.scaling["default"]
        flat = _Lora.apply(x.flatten(0, -2), self.base_layer.weight, self.base_layer.bias, down, up)
        return flat.unflatten(0, x.shape[:-1])


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: Any) -> torch.Tensor:
        inputs, weight, bias, down, up = tensors
        low = linear(inputs, down)  # (tokens, rank)
        context.save_for_backward(inputs, weight, down, up, low)
        return linear(inputs, weight, bias).addmm_(low, up.t())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, down, up, low = context.saved_tensors
        low_grad = linear(gradient, up.t())
        inputs_grad = linear(gradient, weight.t()).addmm_(low_grad, down) if context.needs_input_grad[0] else None
        return inputs_grad, None, None, linear(low_grad.t(), inputs.t()), linear(low.t(), gradient.t()).t()
