"""A prefix tree on a GPU: torch's variable-length FlashAttention, which needs no mask and computes no hidden score."""

from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch

from actors.errors import summary
from actors.kernels.prefix_tree import PrefixTree

_LARGEST_HEAD = 256  # that FlashAttention has a kernel for
_TOLERANCE = 0.03  # of a result's norm. Rounding to bfloat16 causes about a tenth of this.
# Branches on both sides of the kernel's tile size, a branch of one token, and a second root.
_TRIAL = [(0,) * 150 + (1,) * 170, (0,) * 150 + (2,) * 9, (0,) * 150 + (2, 3), (0,) * 20 + (4,) * 40, (5,) * 30]
_TRIAL_WINDOW = 5  # so small that one key too many shows


class VarlenTree(PrefixTree):
    """Each branch is one sequence for the kernel: its queries are the nodes that it adds, and its keys its whole path.

    With fewer queries than keys, FlashAttention aligns the last query with the last key, so a node sees its ancestors.
    """

    def __init__(self, sequences: Sequence[tuple[int, ...]], device: torch.device) -> None:
        super().__init__(sequences, device)
        queries, keys = [added for _, added in self.branches], [len(path) for path, _ in self.branches]
        self._all_paths = torch.cat([path for path, _ in self.branches])
        self._starts = [torch.tensor([0, *accumulate(n)], dtype=torch.int32, device=device) for n in (queries, keys)]
        self._longest = max(2, *queries), max(2, *keys)  # at 1, the kernel would take its route for decoding

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        from torch.nn.attention.varlen import varlen_attn  # here, so that `fault_of_varlen` reports its absence

        if query.size(-1) > _LARGEST_HEAD:  # as in the few global layers of Gemma 4
            return super().attend(module, query, key, value, **options)
        # Under autocast, norms and rotary embeddings give float32, and nothing casts for this kernel.
        device = query.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
        query, key, value = (states[0].transpose(0, 1).to(dtype) for states in (query, key, value))
        window = options.get("sliding_window")
        attended: Any = varlen_attn(
            query.contiguous(),
            key.index_select(0, self._all_paths),
            value.index_select(0, self._all_paths),
            self._starts[0],
            self._starts[1],
            *self._longest,
            scale=options["scaling"],
            window_size=(window - 1 if window else -1, 0),
            enable_gqa=True,
        )
        return attended[None]


def fault_of_varlen(heads: int, key_heads: int, head_size: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Compare the kernel's results and gradients with those of the masked tree in float32, and describe any fault."""
    masked, generator = PrefixTree(_TRIAL, device), torch.Generator().manual_seed(0)
    shapes = [(1, count, masked.ids.size(1), head_size) for count in (heads, key_heads, key_heads, heads)]
    *states, gradient = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    config = SimpleNamespace(_attn_implementation="sdpa")
    module = SimpleNamespace(config=config, num_key_value_groups=heads // key_heads)

    def results(tree: PrefixTree, dtype: torch.dtype, window: int | None) -> list[torch.Tensor]:
        inputs = [each.detach().to(dtype).requires_grad_() for each in states]
        attended = tree.attend(module, *inputs, scaling=0.7 * head_size**-0.5, sliding_window=window)
        return [attended, *torch.autograd.grad(attended, inputs, gradient.transpose(1, 2).to(dtype))]

    for window in (None, _TRIAL_WINDOW):
        try:
            actual = results(VarlenTree(_TRIAL, device), dtype, window)
        except Exception as error:
            return summary(error)
        for ours, plain in zip(actual, results(masked, torch.float32, window), strict=True):
            difference = ((ours - plain).norm() / plain.norm()).item()
            if not difference <= _TOLERANCE:
                return f"it differs from plain attention by {difference:.0%}"
    return None
