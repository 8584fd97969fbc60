"""LoRA over a frozen float32 layer on a CPU, with fewer passes over the activations than peft's own."""

from typing import Any

import torch
from peft.tuners import lora

from actors.kernels.cpu_linear import linear


def fuse_lora(model: Any) -> None:
    """Switch the model's plain LoRA layers to the fused kernel. The model must have no dropout."""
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
