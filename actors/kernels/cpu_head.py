"""Log-probabilities from a frozen output head on a CPU.

TRL's kernel computes the logits a second time in the backward pass. With a frozen head, the gradient of a
log-probability is one vector per token, which the forward pass can add up while it has the logits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from trl.kernels.chunked_logprob import ChunkedLogProbFunction
from trl.trainer import utils

from actors.kernels.cpu_linear import linear

_TILE = 2**20  # this many logits are computed at once, so that they stay in the processor's cache
_MIN_TILE_SIZE = 512


@contextmanager
def faster_head() -> Iterator[None]:
    """Replace only the kernel in TRL's fused head, so that TRL still finds each architecture's logit scale.

    The entropy then has no gradient, and a pass without gradients leaves it out.
    """
    utils._ChunkedLogProbFunction = _KernelChoice
    try:
        yield
    finally:
        utils._ChunkedLogProbFunction = ChunkedLogProbFunction


class _KernelChoice:
    """Uses our kernel where it applies, and TRL's otherwise."""

    @staticmethod
    def apply(*arguments: Any) -> Any:
        hidden, weight, bias, targets, temperature, _, softcap, scale, *_ = arguments
        is_plain = bias is None and softcap is None and all(ids is None for ids in arguments[9:])  # no candidates
        is_float32 = hidden.dtype == weight.dtype == torch.float32
        if not (is_plain and is_float32 and hidden.is_cpu) or weight.requires_grad or torch.is_autocast_enabled("cpu"):
            return ChunkedLogProbFunction.apply(*arguments)
        logprobs, entropy = _FrozenHead.apply(hidden * (scale / temperature), weight, targets)
        return logprobs, entropy, None, None, None, None


class _FrozenHead(torch.autograd.Function):
    """Computes the softmax tile by tile over the vocabulary.

    Each sum leaves out the target token. When the model is sure, that term would round away the others and their
    gradient.
    """

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> Any:
        needs_grad = context.needs_input_grad[0]
        target_rows = weight[targets]  # (tokens, hidden size)
        target_logit = (hidden * target_rows).sum(-1, keepdim=True)  # (tokens, 1)
        # `top` is the largest logit so far. The three running sums are of exp(logit - top), weighted as noted.
        top = target_logit
        others = torch.zeros((len(hidden), 1))  # by 1
        moment = torch.zeros((len(hidden), 1))  # by the logit minus the target's logit
        rows = torch.zeros_like(hidden)  # by the token's row of the head
        tile_size = max(_MIN_TILE_SIZE, 1 << (_TILE // len(hidden)).bit_length())
        for start in range(0, len(weight), tile_size):
            tile = weight[start : start + tile_size]
            logits = linear(hidden, tile)  # (tokens, tile_size)
            before = top
            top = torch.maximum(top, logits.amax(-1, keepdim=True))
            shrink = (before - top).exp()
            odds = logits.sub_(top).exp()
            inside = ((targets >= start) & (targets < start + tile_size)).nonzero()[:, 0]
            odds[inside, targets[inside] - start] = 0
            total = odds.sum(-1, keepdim=True)
            others = others * shrink + total
            if needs_grad:
                moment = moment * shrink + logits.mul_(odds).sum(-1, keepdim=True) + total * (top - target_logit)
                rows.mul_(shrink).add_(linear(odds, tile.t()))

        whole = others + (target_logit - top).exp()
        logprobs = -torch.nn.functional.softplus(others.log() + (top - target_logit))
        if not needs_grad:
            return logprobs[:, 0], None
        context.save_for_backward((others * target_rows - rows) / whole)
        entropy = (-logprobs - moment / whole)[:, 0]
        context.mark_non_differentiable(entropy)
        return logprobs[:, 0], entropy

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor, _: Any) -> tuple[torch.Tensor, None, None]:
        return gradient[:, None] * context.saved_tensors[0], None, None
