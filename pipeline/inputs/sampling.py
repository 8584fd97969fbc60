"""From TRL's options to what the generators are asked for."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from actors.errors import InputError
from actors.types import Sampling
from pipeline.config.generation import GenerationKwargs
from pipeline.config.schema import TrlConfig
from pipeline.inputs.model import StartingModel

# A token's candidates travel with it, and top_p alone may leave most of the vocabulary. Only top_k lifts this limit.
_MOST_CANDIDATES = 1024
_TIES = 32  # top_k also keeps the tokens that tie with its last, which in 16 bits is common


def for_training(trl: TrlConfig, model: StartingModel, chat: bool) -> Sampling:
    options = trl.generation_kwargs
    stop_ids = {*options.eos_token_id, *options.stop_token_ids}
    biases = _biases(options, model.tokenizer)
    _validate_ids({*stop_ids, *options.allowed_token_ids, *options.begin_suppress_tokens}.union(*biases), model)
    if options.allowed_token_ids and all(biases.get((token,)) == -math.inf for token in options.allowed_token_ids):
        raise InputError("trl.generation_kwargs: every token of allowed_token_ids is also suppressed. Allow one.")
    most_candidates = trl.top_k + _TIES if trl.top_k else _MOST_CANDIDATES
    return Sampling(
        trl.num_generations,
        trl.max_completion_length,
        trl.temperature,
        stop_ids=tuple(sorted(stop_ids.union(() if options.ignore_eos else model.stop_ids(chat)))),
        stop_strings=options.all_stop_strings,
        min_tokens=max(options.min_new_tokens, options.min_tokens),
        choices=tuple(sorted(set(options.allowed_token_ids))),
        biases=tuple(biases.items()),
        repetition_penalty=trl.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        top_k=trl.top_k,
        top_p=trl.top_p,
        min_p=trl.min_p or 0.0,
        most_candidates=most_candidates if trl.replays_candidates else 0,
        no_repeat_ngram_size=options.no_repeat_ngram_size,
        begin_suppress_tokens=options.begin_suppress_tokens,
        typical_p=options.typical_p,
        epsilon_cutoff=options.epsilon_cutoff,
        eta_cutoff=options.eta_cutoff,
    )


def for_evaluation(trl: TrlConfig, training: Sampling) -> Sampling:
    temperature = trl.temperature if trl.num_generations_eval else 0.0
    return replace(training, count=trl.num_generations_eval or 1, temperature=temperature, most_candidates=0)


def _biases(options: GenerationKwargs, tokenizer: Any) -> dict[tuple[int, ...], float]:
    biases: defaultdict[tuple[int, ...], float] = defaultdict(float)
    for ids, bias in (*options.sequence_bias, *(((token,), bias) for token, bias in options.logit_bias.items())):
        biases[ids] += bias
    words = [ids for word in options.bad_words for ids in _spellings(word, tokenizer)]
    banned = (*([token] for token in options.suppress_tokens), *options.bad_words_ids, *words)
    return dict(biases) | dict.fromkeys(map(tuple, banned), -math.inf)


def _spellings(word: str, tokenizer: Any) -> Iterator[list[int]]:
    """As in vLLM, a word is also banned after a space, if that takes no more tokens."""
    bare, spaced = (tokenizer.encode(space + word.lstrip(), add_special_tokens=False) for space in ("", " "))
    if not bare:
        raise InputError(f"trl.generation_kwargs.bad_words: {word!r} has no tokens. Give its ids in bad_words_ids.")
    yield bare
    if len(spaced) == len(bare):
        yield spaced


def _validate_ids(ids: set[int], model: StartingModel) -> None:
    if ids and model.embedding_rows and max(ids) >= model.embedding_rows:
        raise InputError(
            f"trl.generation_kwargs has the token id {max(ids)}, but the model has only {model.embedding_rows} tokens. "
            "Use the ids of this model's tokenizer."
        )
