"""A sampling loop over any causal model of transformers.

`generate` is not used: it applies the model's own sampling defaults, prefills a prompt once for each completion,
keeps finished rows in the batch and draws from one global random stream.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from actors.errors import summary
from actors.kernels.shared_kv_cache import SharedPromptBatch, can_share
from actors.types import Completion, Group, Request, Sampling

log = logging.getLogger("grpo")

_CACHE_TOLERANCE = 1e-2  # of the logits' spread
_CACHE_WORKS: dict[type, bool] = {}  # by the class of a model's config


def decode(
    model: Any, requests: Sequence[Request], version: int = 0, on_step: Callable[[], None] = lambda: None
) -> Iterator[Group]:
    """Yield each request's group when its last completion ends. Requests that sample alike form one batch."""
    for sampling in dict.fromkeys(request.sampling for request in requests):
        alike = [request for request in requests if request.sampling == sampling]
        yield from _decode_batch(model, alike, sampling, version, on_step)


@torch.no_grad()
def _decode_batch(
    model: Any, requests: Sequence[Request], sampling: Sampling, version: int, on_step: Callable[[], None]
) -> Iterator[Group]:
    count = sampling.count
    draws = torch.cat([_draws(request) for request in requests]).to(model.device)  # (rows, max_tokens)
    ids: list[list[int]] = [[] for _ in draws]
    logprobs: list[list[float]] = [[] for _ in draws]
    unfinished = [count] * len(requests)

    batch = _prefill(model, [request.prompt.ids for request in requests], sampling)
    rows = list(range(len(draws)))
    for step in range(sampling.max_tokens):
        tokens, scores = pick(_among(batch.logits, sampling.choices), draws[rows, step], sampling.temperature)
        on_step()
        going_on = []
        for index, (row, token, score) in enumerate(zip(rows, tokens.tolist(), scores.tolist(), strict=True)):
            ids[row].append(token)
            logprobs[row].append(score)
            if token not in sampling.stop_ids and step + 1 < sampling.max_tokens:
                going_on.append(index)
                continue
            group = row // count
            unfinished[group] -= 1
            if not unfinished[group]:
                request, its_rows = requests[group], range(group * count, (group + 1) * count)
                completions = [Completion.sampled(request, ids[n], logprobs[n], version) for n in its_rows]
                yield Group(request.id, tuple(completions))
        if not going_on:
            return
        if len(going_on) < len(rows):
            batch.keep(going_on)
            rows, tokens = [rows[index] for index in going_on], tokens[going_on]
        batch.append(tokens)


def _prefill(model: Any, prompts: list[tuple[int, ...]], sampling: Sampling) -> Any:
    """Run the prompts through the model, in the fastest kind of batch that is exact for its architecture."""
    if can_share(model, max(map(len, prompts)) + sampling.max_tokens):
        return SharedPromptBatch(model, prompts, sampling.count)
    kind = _CachedBatch if _cache_works(model) else _UncachedBatch
    return kind(model, prompts, sampling.count)


def pick(logits: torch.Tensor, draws: torch.Tensor, temperature: float) -> tuple[torch.Tensor, torch.Tensor]:
    """One token per row, and its log-probability. It inverts the cumulative distribution at a draw from [0, 1)."""
    logprobs = torch.log_softmax(logits.float() / (temperature or 1.0), dim=-1)  # (rows, vocabulary)
    if temperature:
        cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.size(-1) - 1)
    else:
        tokens = logprobs.argmax(dim=-1, keepdim=True)
    chosen = logprobs.gather(-1, tokens)[:, 0]
    if not chosen.isfinite().all():
        raise FloatingPointError("the model's output is not finite; lower trl.learning_rate, or use a wider dtype")
    return tokens[:, 0], chosen


def _among(logits: torch.Tensor, choices: tuple[int, ...]) -> torch.Tensor:
    if not choices:
        return logits
    allowed = torch.full_like(logits, -torch.inf)
    allowed[:, list(choices)] = logits[:, list(choices)]
    return allowed


def _draws(request: Request) -> torch.Tensor:
    """A group's own random numbers, so that its samples do not depend on what it is batched with."""
    shape = (request.sampling.count, request.sampling.max_tokens)
    return torch.from_numpy(np.random.default_rng(request.seed).random(shape))


def _cache_works(model: Any) -> bool:
    """Some architectures keep a state beside transformers' cache, or count padding as positions, without saying so."""
    kind = type(model.config)
    if kind not in _CACHE_WORKS:
        problem = _try_cache(model)
        if problem:
            message = "The cache of %s cannot be batched (%s), so sampling goes without it, which is slow."
            log.warning(message, model.config.model_type, problem)
        _CACHE_WORKS[kind] = not problem
    return _CACHE_WORKS[kind]


def _try_cache(model: Any) -> str | None:
    def logits_of(kind: type[_CachedBatch | _UncachedBatch]) -> torch.Tensor:
        batch = kind(model, [(5, 6), (7, 8, 9, 10, 11)], count=2)
        batch.keep([0, 1, 3])
        batch.append(torch.tensor([12, 13, 14], device=model.device))
        return batch.logits

    try:
        cached = logits_of(_CachedBatch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return summary(error)
    # In lower precision, rounding would look like a fault. The learner's check of the first batch covers that case.
    is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    if is_exact and (cached - logits_of(_UncachedBatch)).abs().mean() > _CACHE_TOLERANCE * cached.std():
        return "it changes the result"
    return None


class _UncachedBatch:
    """Computes each row alone and from its start for every token, so that padding cannot affect a hidden state."""

    logits: torch.Tensor  # (rows, vocabulary)

    def __init__(self, model: Any, prompts: list[tuple[int, ...]], count: int) -> None:
        self._model, self._rows = model, prompts
        self._forward()
        self.keep([row // count for row in range(len(prompts) * count)])

    def keep(self, rows: list[int]) -> None:
        self._rows, self.logits = [self._rows[row] for row in rows], self.logits[rows]

    def append(self, tokens: torch.Tensor) -> None:
        self._rows = [(*row, token) for row, token in zip(self._rows, tokens.tolist(), strict=True)]
        self._forward()

    def _forward(self) -> None:
        rows = (torch.tensor([row], device=self._model.device) for row in self._rows)
        self.logits = torch.stack([self._model(input_ids=row, use_cache=False).logits[0, -1].clone() for row in rows])


class _CachedBatch:
    """Left-padded rows, the model's cache for them, and the logits of each row's next token."""

    logits: torch.Tensor  # (rows, vocabulary)

    def __init__(self, model: Any, prompts: list[tuple[int, ...]], count: int) -> None:
        width = max(map(len, prompts))
        ids = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
        self._model = model
        self._mask = (torch.arange(width, device=model.device) >= width - lengths[:, None]).long()  # (rows, seen)
        self._cache: Any = None
        bare = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._is_recurrent = "cache_params" in inspect.signature(bare.forward).parameters
        self._forward(ids)
        self.keep([row // count for row in range(len(prompts) * count)])  # each prompt is computed once, then copied

    def keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._mask.device)
        self._cache.reorder_cache(index)
        self._mask, self.logits = self._mask[index], self.logits[index]

    def append(self, tokens: torch.Tensor) -> None:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._forward(tokens[:, None])

    def _forward(self, ids: torch.Tensor) -> None:
        if self._is_recurrent:  # its state has no positions, and its mask covers the new tokens alone
            inputs = {"cache_params": self._cache, "attention_mask": self._mask[:, -ids.size(1) :]}
        else:
            positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.size(1) :]
            inputs = {"past_key_values": self._cache, "attention_mask": self._mask, "position_ids": positions}
        output = self._model(input_ids=ids, use_cache=True, logits_to_keep=1, **inputs)
        self._cache = output.cache_params if self._is_recurrent else output.past_key_values
        self.logits = output.logits[:, -1]
