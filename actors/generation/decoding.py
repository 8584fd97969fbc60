"""A sampling loop over any causal model of transformers.

`generate` is not used: it applies the model's own sampling defaults, prefills a prompt once for each completion,
keeps finished rows in the batch and draws from one global random stream.
"""

import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from actors.errors import summary
from actors.generation.candidates import candidate_set
from actors.generation.logits import LogitsRules
from actors.kernels.shared_kv_cache import SharedPromptBatch, can_share
from actors.types import Completion, Group, PartialCompletion, Request, Sampling

log = logging.getLogger("grpo")

_HALF_A_CHARACTER = "\ufffd"
_CACHE_TOLERANCE = 1e-2  # of the logits' spread
_CACHE_WORKS: dict[type, bool] = {}  # by the class of a model's config


def decode(
    model: Any,
    requests: Sequence[Request],
    version: int = 0,
    on_step: Callable[[], None] = lambda: None,
    tokenizer: Any = None,
) -> Iterator[Group]:
    """Yield each request's group when its last completion ends. Only stop strings need the `tokenizer`.

    Requests that sample alike form one batch, whatever their limits of length.
    """
    batches = defaultdict(list)
    for request in requests:
        batches[replace(request.sampling, max_tokens=0)].append(request)
    for alike in batches.values():
        yield from _decode_batch(model, alike, version, on_step, tokenizer)


@torch.no_grad()
def _decode_batch(
    model: Any, requests: Sequence[Request], version: int, on_step: Callable[[], None], tokenizer: Any
) -> Iterator[Group]:
    limits = [request.sampling.max_tokens for request in requests]
    sampling = replace(requests[0].sampling, max_tokens=max(limits))
    count, rules = sampling.count, LogitsRules(sampling)
    draws = torch.cat([_draws(request, max(limits)) for request in requests]).to(model.device)  # (rows, max_tokens)
    partials = [PartialCompletion(request.prompt) for request in requests for _ in range(count)]
    done: dict[int, Completion] = {}

    batch = _prefill(model, [request.prompt.ids for request in requests], sampling)
    rows = list(range(len(draws)))
    for step in range(sampling.max_tokens):
        running = [partials[row] for row in rows]
        logprobs = rules.logprobs(batch.logits, [each.prompt.ids for each in running], [each.ids for each in running])
        tokens = pick(logprobs, draws[rows, step] if sampling.temperature else None)
        _record(running, tokens, logprobs, sampling.most_candidates)
        on_step()
        going_on = []
        for index, row in enumerate(rows):
            has_stopped = is_at_stop(partials[row].ids, sampling, tokenizer)
            if not has_stopped and step + 1 < limits[row // count]:
                going_on.append(index)
                continue
            done[row] = partials[row].ended(has_stopped, version, version)
            group = row // count
            its_rows = range(group * count, (group + 1) * count)
            if all(each in done for each in its_rows):
                yield Group(requests[group].id, tuple(done[each] for each in its_rows))
        if not going_on:
            return
        if len(going_on) < len(rows):
            batch.keep(going_on)
            rows, tokens = [rows[index] for index in going_on], tokens[going_on]
        batch.append(tokens)


def _record(rows: list[PartialCompletion], tokens: torch.Tensor, logprobs: torch.Tensor, most_candidates: int) -> None:
    ids = tokens[:, None]
    if most_candidates:
        ids = torch.cat([ids, logprobs.topk(min(most_candidates, logprobs.size(-1))).indices], dim=1)
    for row, its_ids, scores in zip(rows, ids.cpu().numpy(), logprobs.gather(-1, ids).cpu().numpy(), strict=True):
        score = float(scores[0])
        if not math.isfinite(score):
            raise FloatingPointError("the model's output is not finite; lower trl.learning_rate, or use a wider dtype")
        if most_candidates:
            candidates, score = candidate_set(its_ids, scores)
            row.candidates.append(candidates.tolist())
        row.ids.append(int(its_ids[0]))
        row.logprobs.append(score)


def is_at_stop(ids: list[int], sampling: Sampling, tokenizer: Any) -> bool:
    """Whether the last token is a stop token, or completes a stop string."""
    if ids[-1] in sampling.stop_ids:
        return True
    if not sampling.stop_strings or len(ids) <= sampling.min_tokens:
        return False
    # Each token has a byte at least. One more is needed because a decoder may drop the first one's space.
    least = max(len(stop.encode()) for stop in sampling.stop_strings) + 1
    for length in range(least, least + 4):  # half a character can make a decoder garble the next ones too
        text = tokenizer.decode(ids[-length:], clean_up_tokenization_spaces=False)
        if not text.startswith(_HALF_A_CHARACTER):
            break
    known = len(tokenizer.decode(ids[-length:-1], clean_up_tokenization_spaces=False).rstrip(_HALF_A_CHARACTER))
    return any(stop in text[max(0, known - len(stop) + 1) :] for stop in sampling.stop_strings)


def _prefill(model: Any, prompts: list[tuple[int, ...]], sampling: Sampling) -> Any:
    """Run the prompts through the model, in the fastest kind of batch that is exact for its architecture."""
    if can_share(model, max(map(len, prompts)) + sampling.max_tokens):
        return SharedPromptBatch(model, prompts, sampling.count)
    kind = _CachedBatch if _cache_works(model) else _UncachedBatch
    return kind(model, prompts, sampling.count)


def pick(logprobs: torch.Tensor, draws: torch.Tensor | None) -> torch.Tensor:
    """One token per row. It inverts the cumulative distribution at a draw from [0, 1), and without any it is greedy."""
    if draws is None:
        return logprobs.argmax(dim=-1)
    cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)  # (rows, vocabulary)
    tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
    return tokens[:, 0].clamp(max=logprobs.size(-1) - 1)


def _draws(request: Request, width: int) -> torch.Tensor:
    """A group's own random numbers, so that its samples do not depend on what it is batched with."""
    shape = (request.sampling.count, request.sampling.max_tokens)
    draws = torch.from_numpy(np.random.default_rng(request.seed).random(shape))
    return torch.nn.functional.pad(draws, (0, width - draws.size(1)))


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
