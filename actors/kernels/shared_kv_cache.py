"""Decoding with one copy of each prompt's keys and values.

transformers' own cache holds a copy for each completion, and copies all of them again for every token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from actors.kernels.paths import why_unshareable
from actors.kernels.prefix_tree import PrefixTree, attend_with, in_common, plain_attention

_BLOCK = 64  # tokens by which a completion's cache grows
_SHORT_PROMPT = 512  # tokens up to which a tree's mask costs less than a pass for each prompt


def can_share(model: Any, longest: int) -> bool:
    """Whether this cache is exact for the model. `longest` is the length of a prompt with its completion."""
    # Some eager functions cap their scores, and in half precision sdpa keeps them in float32. This does neither.
    config = model.config.get_text_config()
    scores_alike = plain_attention(config) == "sdpa" and model.dtype == torch.float32
    window = getattr(config, "sliding_window", None) or longest
    return scores_alike and longest <= window and not why_unshareable(model.config)


def _trees(prompts: Sequence[tuple[int, ...]]) -> list[list[int]]:
    """Which prompts to compute together. Long ones must have at least half of their tokens in common."""
    trees: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt, before = prompts[index], prompts[trees[-1][-1]] if trees else ()
        if not trees or max(len(prompt), len(before)) > max(_SHORT_PROMPT, 2 * in_common(prompt, before)):
            trees.append([])
        trees[-1].append(index)
    return trees


@dataclass
class _Layer:
    prompt_keys: torch.Tensor  # (prompts, key heads, longest prompt, head size)
    prompt_values: torch.Tensor
    keys: torch.Tensor  # (rows, key heads, room, head size)
    values: torch.Tensor


class SharedPromptBatch:
    """Decodes `count` completions per prompt, one per row, and holds the logits of each row's next token."""

    logits: torch.Tensor  # (rows, vocabulary)

    def __init__(self, model: Any, prompts: Sequence[tuple[int, ...]], count: int) -> None:
        self._model, self._count = model, count
        self._made = 0  # tokens in each completion so far
        self._layers: dict[int, _Layer] = {}
        self._rows = torch.arange(len(prompts) * count, device=model.device)  # the rows that have not ended
        self._lengths = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
        self._longest = max(map(len, prompts))
        self._is_padding = (torch.arange(self._longest, device=model.device) >= self._lengths[:, None])[:, None, None]
        logits: dict[int, torch.Tensor] = {}
        for members in _trees(prompts):
            tree = PrefixTree([prompts[index] for index in members], model.device)
            self._tree, self._members = tree, members
            last = torch.stack([path[-1] for path in tree.paths])
            logits.update(zip(members, self._forward(tree.ids, tree.positions, logits_to_keep=last)[0], strict=True))
        self.logits = torch.stack([logits[index] for index in range(len(prompts))]).repeat_interleave(count, dim=0)

    def keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._rows.device)
        self._rows = self._rows[index]
        for layer in self._layers.values():
            layer.keys, layer.values = layer.keys[index], layer.values[index]

    def append(self, tokens: torch.Tensor) -> None:
        self._owners, self._places = self._rows // self._count, self._rows % self._count
        self._made += 1
        self.logits = self._forward(tokens[:, None], self._lengths[self._owners, None] + self._made - 1)[:, -1]

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """Attention, from (rows, heads, tokens, head size) to (rows, tokens, heads, head size)."""
        if self._made:
            return self._attend_from_completions(self._layers[module.layer_idx], query * options["scaling"], key, value)
        if module.layer_idx not in self._layers:
            keys, values = key.new_zeros((2, len(self._lengths), key.size(1), self._longest, key.size(3)))
            empty = key.new_empty((len(self._rows), key.size(1), 0, key.size(3)))
            self._layers[module.layer_idx] = _Layer(keys, values, empty, empty)
        layer = self._layers[module.layer_idx]
        for index, path in zip(self._members, self._tree.paths, strict=True):
            layer.prompt_keys[index, :, : len(path)] = key[0][:, path]
            layer.prompt_values[index, :, : len(path)] = value[0][:, path]
        if len(self._tree.branches) == 1:  # causal attention needs no mask
            return sdpa_attention_forward(module, query, key, value, None, **options)[0]
        return self._tree.attend(module, query, key, value, **options)

    def _attend_from_completions(
        self, layer: _Layer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        rows, key_heads, _, size = key.shape
        if self._made > layer.keys.size(2):
            layer.keys, layer.values = (pad(each, (0, 0, 0, _BLOCK)) for each in (layer.keys, layer.values))
        layer.keys[:, :, self._made - 1], layer.values[:, :, self._made - 1] = key[:, :, 0], value[:, :, 0]
        keys, values = layer.keys[:, :, : self._made], layer.values[:, :, : self._made]

        query = query.reshape(rows, key_heads, -1, size)  # the heads that share a key stand side by side
        on_prompt = (self._by_prompt(query) @ layer.prompt_keys.mT).masked_fill_(self._is_padding, -torch.inf)
        scores = torch.cat([self._by_row(on_prompt), query @ keys.mT], dim=-1)
        of_prompt, of_own = scores.softmax(-1).split([on_prompt.size(-1), self._made], dim=-1)
        attended = self._by_row(self._by_prompt(of_prompt) @ layer.prompt_values) + of_own @ values
        return attended.reshape(rows, 1, -1, size)

    def _by_prompt(self, by_row: torch.Tensor) -> torch.Tensor:
        """From (rows, key heads, n, m) to (prompts, key heads, count x n, m). Rows that have ended are zeros."""
        _, key_heads, n, m = by_row.shape
        whole = by_row.new_zeros((len(self._lengths), key_heads, self._count, n, m))
        whole[self._owners, :, self._places] = by_row
        return whole.flatten(2, 3)

    def _by_row(self, by_prompt: torch.Tensor) -> torch.Tensor:
        return by_prompt.unflatten(2, (self._count, -1))[self._owners, :, self._places]

    def _forward(self, ids: torch.Tensor, positions: torch.Tensor, **options: Any) -> torch.Tensor:
        options |= attend_with(self, self._model.config)
        return self._model(input_ids=ids, position_ids=positions, use_cache=False, **options).logits
