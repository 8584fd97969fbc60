"""Faster linear layers on a CPU."""

import platform
from typing import Any

import torch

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
