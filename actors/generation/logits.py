"""What the transformers engine does to a model's logits before it draws a token, in the order of `generate`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers import (
    EpsilonLogitsWarper,
    EtaLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TypicalLogitsWarper,
)

from actors.types import Sampling

_USUAL_NUCLEUS = 1024  # tokens; only a wider one needs the whole vocabulary sorted


class LogitsRules:
    """Applies one `Sampling`. With its defaults, only the temperature has any effect or cost."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._processors: list[Any] = []  # each reads the prompt and the completion so far
        if sampling.biases:
            self._processors.append(SequenceBiasLogitsProcessor(dict(sampling.biases)))
        if sampling.repetition_penalty != 1:
            self._processors.append(RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
        if sampling.no_repeat_ngram_size:
            self._processors.append(NoRepeatNGramLogitsProcessor(sampling.no_repeat_ngram_size))
        self._reads_history = bool(self._processors or sampling.presence_penalty or sampling.frequency_penalty)

    def logprobs(
        self, logits: torch.Tensor, prompts: Sequence[Sequence[int]], completions: Sequence[Sequence[int]]
    ) -> torch.Tensor:
        """The distribution of each row's next token, as (rows, vocabulary). The completions are equally long."""
        sampling, logits = self._sampling, logits.float()
        if self._reads_history:
            logits = torch.stack([self._penalised(*row) for row in zip(logits, prompts, completions, strict=True)])
        if sampling.choices:
            allowed = torch.full_like(logits, -torch.inf)
            allowed[:, list(sampling.choices)] = logits[:, list(sampling.choices)]
            logits = allowed
        if len(completions[0]) < sampling.min_tokens:
            logits = _without(logits, sampling.stop_ids)
        if not completions[0]:
            logits = _without(logits, sampling.begin_suppress_tokens)
        if sampling.temperature:
            logits = self._truncated(logits / sampling.temperature)
        return torch.log_softmax(logits, dim=-1)

    def _penalised(self, logits: torch.Tensor, prompt: Sequence[int], completion: Sequence[int]) -> torch.Tensor:
        """One row at a time, so that no padding counts as a token."""
        ids = torch.tensor([*prompt, *completion], device=logits.device)
        for processor in self._processors:
            logits = processor(ids[None], logits[None])[0]
        counts = ids[len(prompt) :].bincount(minlength=len(logits))
        return logits - self._sampling.frequency_penalty * counts - self._sampling.presence_penalty * (counts > 0)

    def _truncated(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        if sampling.top_k:
            logits = _at_least(logits, logits.topk(min(sampling.top_k, logits.size(-1))).values[:, -1:])
        if sampling.top_p < 1:
            logits = _at_least(logits, _edge_of_nucleus(logits, sampling.top_p))
        if sampling.min_p:
            logits = _at_least(logits, logits.amax(-1, keepdim=True) + math.log(sampling.min_p))
        if sampling.typical_p < 1:
            logits = TypicalLogitsWarper(sampling.typical_p)(None, logits)
        if sampling.epsilon_cutoff:
            logits = EpsilonLogitsWarper(sampling.epsilon_cutoff)(None, logits)
        if sampling.eta_cutoff:
            logits = EtaLogitsWarper(sampling.eta_cutoff, device=logits.device)(None, logits)
        return logits


def _without(logits: torch.Tensor, ids: Sequence[int]) -> torch.Tensor:
    known = [token for token in ids if token < logits.size(-1)]  # a tokenizer may have more tokens than its model
    return logits.index_fill(-1, torch.tensor(known, device=logits.device), -torch.inf) if known else logits


def _at_least(logits: torch.Tensor, least: torch.Tensor) -> torch.Tensor:
    return logits.masked_fill(logits < least, -torch.inf)


def _edge_of_nucleus(logits: torch.Tensor, top_p: float) -> torch.Tensor:
    """The lowest logit among each row's likeliest tokens that together reach `top_p`, as (rows, 1)."""
    total = logits.logsumexp(-1, keepdim=True)
    top = logits.topk(min(_USUAL_NUCLEUS, logits.size(-1))).values
    if ((top - total).exp().sum(-1) < top_p).any():
        top = logits.sort(descending=True).values
    before_the_edge = ((top - total).exp().cumsum(-1) < top_p).sum(-1, keepdim=True)
    return top.gather(-1, before_the_edge.clamp(max=top.size(-1) - 1))
