"""Faster linear layers on a CPU."""

import platform
from typing import Any

import torch


def use_onednn(model: torch.nn.Module) -> None:
    """Run frozen float32 linear layers through oneDNN. torch's default, MKL, is slow on AMD's processors."""
    if platform.machine() == "x86_64" and torch.backends.mkldnn.is_available():
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.__class__ = _Linear


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        trains = any(parameter.requires_grad for parameter in self.parameters())
        if trains or not input.is_cpu or input.dtype != torch.float32:
            return super().forward(input)
        return _FrozenLinear.apply(input, self.weight, self.bias)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.weight = weight
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _linear(gradient, context.weight.t(), None), None, None


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
