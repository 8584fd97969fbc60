"""A forward pass over sequences laid end to end, in which a prefix that they share appears only once."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface

_OURS = "prefix_tree_over_"
_BLOCK_ON_CPU, _BLOCK_ON_GPU = 64, 256


def plain_attention(config: Any) -> str:
    """The attention implementation that the model had before `attend_with` wrapped it."""
    return str(config._attn_implementation).removeprefix(_OURS)


def in_common(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the prefix that two sequences share."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def attend_with(attention: Any, config: Any) -> dict[str, Any]:
    """Keywords that make a forward pass call `attention.attend`. Passes without them use eager attention or sdpa.

    The config is not changed back, because gradient checkpointing runs the layers again later.
    """
    config = config.get_text_config()
    config._attn_implementation = _OURS + ("eager" if plain_attention(config) == "eager" else "sdpa")
    return {"attention": attention, "attention_mask": torch.empty(0, 0, 0, 0)}  # given a 4D mask, none is built


class PrefixTree:
    """A trie of tokens. Its nodes are in depth-first order, so a node's descendants directly follow it."""

    def __init__(self, sequences: Sequence[tuple[int, ...]], device: torch.device) -> None:
        ids: list[int] = []
        before: tuple[int, ...] = ()
        paths, path = {}, np.empty(0, dtype=np.int64)
        depths, ends = np.zeros((2, sum(map(len, sequences))), dtype=np.int64)
        self.branches: list[tuple[torch.Tensor, int]] = []  # each distinct sequence's path, and how many nodes it adds
        for sequence in sorted(set(sequences)):
            common = in_common(before, sequence)
            path = np.concatenate([path[:common], len(ids) + np.arange(len(sequence) - common)])
            ids += sequence[common:]
            depths[path], ends[path] = np.arange(len(path)), len(ids)
            paths[sequence], before = torch.from_numpy(path).to(device), sequence
            self.branches.append((paths[sequence], len(sequence) - common))

        self.paths = [paths[sequence] for sequence in sequences]  # the node of each token
        self.ids = torch.tensor([ids], device=device)  # (1, nodes)
        self.positions = torch.from_numpy(depths[None, : len(ids)]).to(device)
        self._ends = torch.from_numpy(ends[: len(ids)]).to(device)  # where each node's descendants end
        self._depth = max(map(len, sequences))
        self._masks: dict[int | None, tuple[torch.Tensor, torch.Tensor]] = {}  # by sliding window

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """Attend each node to its ancestors, from (1, heads, nodes, head size) to (1, nodes, heads, head size)."""
        window = options.get("sliding_window")
        window = window if window and window < self._depth else None
        if window not in self._masks:
            self._masks[window] = self._blocks(window, value.dtype)
        keys, mask = self._masks[window]
        nodes, (blocks, _, block, _) = query.size(2), mask.shape

        def in_blocks(states: torch.Tensor) -> torch.Tensor:
            return states.unflatten(0, (blocks, -1)).transpose(1, 2)  # (blocks, heads, tokens, head size)

        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        query = in_blocks(pad(query, (0, 0, 0, 0, 0, blocks * block - nodes)))
        key, value = (in_blocks(states.index_select(0, keys)) for states in (key, value))
        if query.is_cpu and plain_attention(module.config) == "sdpa":  # only there do grouped heads accept a mask
            attended = scaled_dot_product_attention(query, key, value, mask, scale=options["scaling"], enable_gqa=True)
            attended = attended.transpose(1, 2)
        else:
            attended, _ = _plain(plain_attention(module.config), module)(module, query, key, value, mask, **options)
        return attended.flatten(0, 1)[None, :nodes]

    def _blocks(self, window: int | None, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Cuts the nodes into equal blocks of queries. A block's keys are itself, and the ancestors of its first node.

        Returns the keys (blocks x keys) and a mask (blocks, 1, block, keys).
        """
        ends, depths = self._ends, self.positions[0]
        nodes = torch.arange(len(ends), device=ends.device)
        # Every block holds a copy of its ancestors' keys, so deep trees get larger blocks.
        most = max(_BLOCK_ON_CPU if ends.is_cpu else _BLOCK_ON_GPU, (self._depth - 1) // 4)
        count = -(-len(ends) // most)
        block = -(-len(ends) // count)
        wanted = [nodes[(nodes < start + block) & (ends > start)] for start in range(0, count * block, block)]
        keys = pad_sequence(wanted, batch_first=True, padding_value=-1)[:, None]  # (blocks, 1, keys)
        queries = torch.arange(count * block, device=ends.device).clamp(max=len(ends) - 1).view(count, block, 1)
        visible = (keys >= 0) & (keys <= queries) & (queries < ends[keys])
        if window:
            visible &= depths[queries] - window < depths[keys]
        mask = torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0.0)
        return keys.clamp(min=0).flatten(), mask[:, None]


def _plain(name: str, module: Any) -> Any:
    """transformers' own attention function. Each architecture defines the eager one in its own module."""
    return AttentionInterface().get(name) or sys.modules[type(module).__module__].eager_attention_forward


def _attention(name: str, module: Any, *states: Any, attention: Any = None, **options: Any) -> tuple[torch.Tensor, Any]:
    if attention is None:
        return _plain(name, module)(module, *states, **options)
    query, key, value, _mask = states
    return attention.attend(module, query, key, value, **options), None


for _name in ("sdpa", "eager"):
    AttentionInterface.register(_OURS + _name, partial(_attention, _name))
    AttentionMaskInterface.register(_OURS + _name, AttentionMaskInterface()[_name])
