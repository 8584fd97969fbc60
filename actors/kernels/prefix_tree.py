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

# In these architectures, tokens interact only through transformers' attention interface and `position_ids`.
SHAREABLE = ("gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")

_OURS = "prefix_tree_over_"
_BLOCK_ON_CPU, _BLOCK_ON_GPU = 64, 256


def longest_shareable(config: Any) -> float:
    """The longest sequence that this model computes exactly as part of a tree."""
    has_own_code = bool(getattr(config, "auto_map", None))  # then its model_type says nothing about its attention
    if config.model_type not in SHAREABLE or has_own_code or plain_attention(config) not in ("sdpa", "eager"):
        return 0
    return getattr(config, "sliding_window", None) or float("inf")


def plain_attention(config: Any) -> str:
    """The attention implementation that the model had before `attend_with` wrapped it."""
    return str(config._attn_implementation).removeprefix(_OURS)


def in_common(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the prefix that two sequences share."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def attend_with(attention: Any, config: Any) -> dict[str, Any]:
    """Keywords that make a forward pass call `attention.attend`. Passes without them stay as they were.

    The config is not changed back, because gradient checkpointing runs the layers again later.
    """
    config._attn_implementation = _OURS + plain_attention(config)
    return {
        "attention": attention,
        "attention_mask": torch.empty(0, 0, 0, 0),
    }  # given a 4D mask, transformers builds none


class PrefixTree:
    """A trie of tokens. Its nodes are in depth-first order, so a node's descendants directly follow it."""

    def __init__(self, sequences: Sequence[tuple[int, ...]], device: torch.device) -> None:
        ids: list[int] = []
        before: tuple[int, ...] = ()
        paths, path = {}, np.empty(0, dtype=np.int64)
        depths, ends = np.zeros((2, sum(map(len, sequences))), dtype=np.int64)
        for sequence in sorted(set(sequences)):
            common = in_common(before, sequence)
            path = np.concatenate([path[:common], len(ids) + np.arange(len(sequence) - common)])
            ids += sequence[common:]
            depths[path], ends[path] = np.arange(len(path)), len(ids)
            paths[sequence], before = torch.from_numpy(path).to(device), sequence

        self.paths = [paths[sequence] for sequence in sequences]  # the node of each token
        self.ids = torch.tensor([ids], device=device)  # (1, nodes)
        self.positions = torch.from_numpy(depths[None, : len(ids)]).to(device)
        # Every block holds a copy of its ancestors' keys, so deep trees get larger blocks.
        least = _BLOCK_ON_CPU if device.type == "cpu" else _BLOCK_ON_GPU
        self._keys, self._mask = _blocks(torch.from_numpy(ends[: len(ids)]).to(device), max(least, depths.max() // 4))

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """Attend each node to its ancestors, from (1, heads, nodes, head size) to (1, nodes, heads, head size)."""
        nodes, (blocks, _, block, _) = query.size(2), self._mask.shape

        def in_blocks(states: torch.Tensor) -> torch.Tensor:
            return states.unflatten(0, (blocks, -1)).transpose(1, 2)  # (blocks, heads, tokens, head size)

        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        query = in_blocks(pad(query, (0, 0, 0, 0, 0, blocks * block - nodes)))
        key, value = (in_blocks(states.index_select(0, self._keys)) for states in (key, value))
        self._mask = mask = self._mask.to(query.dtype)
        if query.is_cpu and plain_attention(module.config) == "sdpa":  # only there do grouped heads accept a mask
            attended = scaled_dot_product_attention(query, key, value, mask, scale=options["scaling"], enable_gqa=True)
            attended = attended.transpose(1, 2)
        else:
            attended, _ = _plain(plain_attention(module.config), module)(module, query, key, value, mask, **options)
        return attended.flatten(0, 1)[None, :nodes]


def _blocks(ends: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Cuts the nodes into equal blocks of queries. A block's keys are itself, and the ancestors of its first node.

    `ends` is where each node's descendants end. Returns the keys (blocks x keys) and a mask (blocks, 1, block, keys).
    """
    nodes = torch.arange(len(ends), device=ends.device)
    count = -(-len(ends) // int(most))
    block = -(-len(ends) // count)
    wanted = [nodes[(nodes < start + block) & (ends > start)] for start in range(0, count * block, block)]
    keys = pad_sequence(wanted, batch_first=True, padding_value=-1)[:, None]  # (blocks, 1, keys)
    queries = torch.arange(count * block, device=ends.device).clamp(max=len(ends) - 1).view(count, block, 1)
    visible = (keys >= 0) & (keys <= queries) & (queries < ends[keys])
    return keys.clamp(min=0).flatten(), torch.where(visible, 0.0, -torch.inf)[:, None]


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
