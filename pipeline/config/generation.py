"""`trl.generation_kwargs`, which takes the options of transformers' `GenerationConfig` and vLLM's `SamplingParams`."""

import logging
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, StrictInt

from actors.config import Section

log = logging.getLogger("grpo")

# As in TRL, these replace an option of `trl` itself.
_REPLACES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    **dict.fromkeys(("max_new_tokens", "max_tokens"), "max_completion_length"),
}
# Each has the one value that GRPO can have, and the reason why.
_FIXED = {
    "do_sample": (True, "a group of greedy completions would be all alike"),
    "num_beams": (1, "GRPO needs samples, which beam search does not give"),
    **dict.fromkeys(("n", "num_return_sequences"), (1, "trl.num_generations is the number of completions")),
}
_NOT_NEEDED = {
    "seed": "each group's seed follows from trl.seed",
    "max_length": "trl.max_completion_length is the limit",
    **dict.fromkeys(("length_penalty", "early_stopping"), "it is for beam search"),
    **dict.fromkeys(("pad_token_id", "bos_token_id"), "prompts come tokenised, and are not padded"),
    **dict.fromkeys(
        ("skip_special_tokens", "spaces_between_special_tokens", "detokenize", "include_stop_str_in_output"),
        "as in TRL, rewards read the decoded tokens, which include any stop string",
    ),
    **dict.fromkeys(
        ("use_cache", "cache_implementation", "disable_compile", "renormalize_logits", "remove_invalid_values"),
        "the generators have their own sampling loop",
    ),
    **dict.fromkeys(
        ("logprobs", "prompt_logprobs", "output_scores", "output_logits", "return_dict_in_generate"),
        "the generators return what the learners need",
    ),
}

_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
TokenId = Annotated[StrictInt, Field(ge=0)]
TokenIds = Annotated[tuple[TokenId, ...], _AS_LIST]
Phrase = Annotated[tuple[TokenId, ...], Field(min_length=1)]
Texts = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _AS_LIST]


class GenerationKwargs(Section):
    """Where two keys are spellings of one option, transformers' comes first. If both are given, both hold."""

    stop_strings: Texts = ()
    stop: Texts = ()
    eos_token_id: TokenIds = ()
    stop_token_ids: TokenIds = ()
    ignore_eos: bool = False
    min_new_tokens: NonNegativeInt = 0
    min_tokens: NonNegativeInt = 0

    suppress_tokens: TokenIds = ()
    begin_suppress_tokens: TokenIds = ()
    allowed_token_ids: TokenIds = ()
    bad_words_ids: tuple[Phrase, ...] = ()
    bad_words: Texts = ()
    sequence_bias: tuple[tuple[Phrase, float], ...] = ()
    logit_bias: dict[NonNegativeInt, float] = Field(default_factory=dict)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    no_repeat_ngram_size: NonNegativeInt = 0

    typical_p: float = Field(default=1.0, gt=0, le=1)
    epsilon_cutoff: float = Field(default=0.0, ge=0, lt=1)
    eta_cutoff: float = Field(default=0.0, ge=0, lt=1)

    @property
    def all_stop_strings(self) -> tuple[str, ...]:
        return (*self.stop_strings, *self.stop)

    @property
    def truncates(self) -> bool:
        """Whether it leaves few tokens to sample from."""
        return bool(self.allowed_token_ids or self.typical_p < 1 or self.epsilon_cutoff or self.eta_cutoff)

    @property
    def bans_tokens(self) -> bool:
        lists = (self.suppress_tokens, self.begin_suppress_tokens, self.bad_words_ids, self.bad_words)
        return any((*lists, self.min_new_tokens, self.min_tokens, self.no_repeat_ngram_size))

    @property
    def shifts_logits(self) -> bool:
        return any((self.sequence_bias, self.logit_bias, self.presence_penalty, self.frequency_penalty))


def sort_out_generation_kwargs(trl: dict[str, Any]) -> dict[str, Any]:
    """Returns the `trl` section with only the keys of `GenerationKwargs` left in it, and any that are unknown."""
    given = trl.get("generation_kwargs") or {}
    if not isinstance(given, dict):
        return trl
    kept, replaced = {}, {}
    for key, value in given.items():
        if value is None or (key == "include_stop_str_in_output" and value is True):
            continue
        if key in _REPLACES:
            replaced[_REPLACES[key]] = 0 if (key, value) == ("top_k", -1) else value
            log.warning("trl.generation_kwargs.%s is read as trl.%s, and replaces it.", key, _REPLACES[key])
        elif key in _NOT_NEEDED:
            log.warning("trl.generation_kwargs.%s is not needed: %s.", key, _NOT_NEEDED[key])
        elif key in _FIXED:
            if value != _FIXED[key][0]:
                raise ValueError(f"generation_kwargs.{key} cannot be {value}: {_FIXED[key][1]}. Remove it")
        elif key == "sequence_bias" and isinstance(value, dict):  # transformers takes this form too
            kept[key] = list(value.items())
        else:
            kept[key] = value
    return trl | replaced | {"generation_kwargs": kept}
