"""A frozen output head on a CPU.

TRL's computes the logits a second time in the backward pass. With a frozen head, a log-probability's gradient is one
vector a token, which the forward pass can add up while it has the logits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from trl.kernels.chunked_logprob import ChunkedLogProbFunction
from trl.trainer import utils

from actors.kernels.cpu_linear import linear

_TILE = 2**20  # logits at once, so that they stay in the processor's cache
_LEAST_WORDS = 512


@contextmanager
def faster_head() -> Iterator[None]:
    """Takes the place of the kernel in TRL's fused head, which still finds each architecture's scale."""
    utils._ChunkedLogProbFunction = _Either
    try:
        yield
    finally:
        utils._ChunkedLogProbFunction = ChunkedLogProbFunction


class _Either:
    @staticmethod
    def apply(*arguments: Any) -> Any:
        hidden, weight, bias, targets, temperature, _, softcap, scale, *_ = arguments
        is_plain = bias is None and softcap is None and hidden.dtype == weight.dtype == torch.float32
        if not (is_plain and hidden.is_cpu) or weight.requires_grad or torch.is_autocast_enabled("cpu"):
            return ChunkedLogProbFunction.apply(*arguments)
        logprobs, entropy = _FrozenHead.apply(hidden * (scale / temperature), weight, targets)
        return logprobs, entropy, None, None, None, None


class _FrozenHead(torch.autograd.Function):
    """Each sum leaves the target out. It would swallow the others when the model is sure, and their gradient too."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> Any:
        learns, own = context.needs_input_grad[0], weight[targets]  # (tokens, hidden size)
        target_logit = (hidden * own).sum(-1, keepdim=True)  # (tokens, 1)
        # The sums are of exp(logit - top): alone, times the logit less the target's, and times the head's row.
        top, others, moment, rows = target_logit, *torch.zeros((2, len(hidden), 1)), torch.zeros_like(hidden)
        words = max(_LEAST_WORDS, 1 << (_TILE // len(hidden)).bit_length())
        for start in range(0, len(weight), words):
            tile = weight[start : start + words]
            logits = linear(hidden, tile)  # (tokens, words)
            top, before = torch.maximum(top, logits.amax(-1, keepdim=True)), top
            shrink, odds = (before - top).exp(), logits.sub_(top).exp()
            inside = ((targets >= start) & (targets < start + words)).nonzero()[:, 0]
            odds[inside, targets[inside] - start] = 0
            total = odds.sum(-1, keepdim=True)
            others = others * shrink + total
            if learns:
                moment = moment * shrink + logits.mul_(odds).sum(-1, keepdim=True) + total * (top - target_logit)
                rows.mul_(shrink).add_(linear(odds, tile.t()))

        whole = others + (target_logit - top).exp()
        logprobs = -torch.nn.functional.softplus(others.log() + (top - target_logit))
        if not learns:
            return logprobs[:, 0], None
        context.save_for_backward((others * own - rows) / whole)
        entropy = (-logprobs - moment / whole)[:, 0]
        context.mark_non_differentiable(entropy)
        return logprobs[:, 0], entropy

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor, _: Any) -> tuple[torch.Tensor, None, None]:
        return gradient[:, None] * context.saved_tensors[0], None, None
