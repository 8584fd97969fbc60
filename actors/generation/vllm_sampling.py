"""A `Sampling` in vLLM's terms, and the candidates of each token that vLLM samples."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from actors.errors import InputError
from actors.generation.candidates import candidate_set
from actors.types import Sampling

_REPORT_EVERY = 32  # tokens of a completion
_TRANSFORMERS_ONLY = ("no_repeat_ngram_size", "begin_suppress_tokens", "typical_p", "epsilon_cutoff", "eta_cutoff")


def check_sampling(sampling: Sampling) -> None:
    """Refuse what vLLM lacks, and lists that outgrow its buffers on a GPU, which would end the engine."""
    fix = "or set generators.engine=transformers."
    for name in _TRANSFORMERS_ONLY:
        if getattr(sampling, name) != getattr(Sampling, name):
            raise InputError(f"trl.generation_kwargs.{name}: vLLM has no such option. Remove it, {fix}")
    phrases = {ids: bias for ids, bias in sampling.biases if len(ids) > 1}
    if any(map(math.isfinite, phrases.values())):
        raise InputError(f"trl.generation_kwargs.sequence_bias: vLLM biases only single tokens. Remove the rest, {fix}")
    for what, count, most in (
        ("allowed tokens", len(sampling.choices), 1024),
        ("suppressed or biased tokens", len(sampling.biases) - len(phrases), 1024),
        ("bad words of several tokens", len(phrases), 128),
        ("tokens in bad words", sum(map(len, phrases)), 1024),
        ("stop tokens beside min_tokens", len(sampling.stop_ids) if sampling.min_tokens else 0, 128),
    ):
        if count > most:
            raise InputError(f"trl.generation_kwargs: vLLM takes {most} {what}, not {count}. Give fewer, {fix}")


def sampling_params(sampling: Sampling, seed: int, vocabulary: int) -> Any:
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    return SamplingParams(
        n=sampling.count if sampling.temperature else 1,  # vLLM refuses several greedy completions
        seed=seed,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        allowed_token_ids=list(sampling.choices) or None,
        logit_bias={ids[0]: bias for ids, bias in sampling.biases if len(ids) == 1} or None,
        _bad_words_token_ids=[list(ids) for ids, _ in sampling.biases if len(ids) > 1] or None,
        max_tokens=sampling.max_tokens,
        min_tokens=min(sampling.min_tokens, sampling.max_tokens),
        stop_token_ids=list(sampling.stop_ids),
        ignore_eos=True,  # the stop ids above are the only ones
        stop=list(sampling.stop_strings),
        detokenize=bool(sampling.stop_strings),
        skip_special_tokens=False,  # a stop string may be one
        logprobs=min(sampling.most_candidates, vocabulary),
        flat_logprobs=True,
        output_kind=RequestOutputKind.DELTA,
        stream_interval=_REPORT_EVERY,
    )


def keep_prompts_from_stop_strings(processor: Any) -> None:
    """Have vLLM's `OutputProcessor` decode each completion without its prompt, as the transformers engine does.

    If a prompt ends in U+FFFD, the decoder takes that for half a character, and gives the whole prompt as new text.
    """
    add = processor.add_request

    def without_prompt(request: Any, *arguments: Any, **keywords: Any) -> None:
        add(request, *arguments, **keywords)
        detokenizer = processor.request_states[request.request_id].detokenizer
        if hasattr(detokenizer, "stream"):  # only with stop strings and a fast tokenizer
            detokenizer.stream = DecodeStream(skip_special_tokens=False)

    processor.add_request = without_prompt


def report_candidates(processor: Any) -> None:
    """Have vLLM's `OutputProcessor` turn the top log-probabilities that a request asks for into its `sampling_mask`.

    It would keep several Python objects for each of them until the request ends. vLLM's own `return_sampling_mask`
    does not serve: it holds for a whole engine, which then refuses greedy requests and any without `top_k`.
    """
    process = processor.process_outputs

    def with_candidates(outputs: Sequence[Any], *arguments: Any, **keywords: Any) -> Any:
        for output in outputs:
            state = processor.request_states.get(output.request_id)
            if state and output.new_logprobs is not None and state.logprobs_processor.num_logprobs:
                _move_to_mask(output, 1 + state.logprobs_processor.num_logprobs)
        return process(outputs, *arguments, **keywords)

    processor.process_outputs = with_candidates


def _move_to_mask(output: Any, columns: int) -> None:
    """The first column is the sampled token's. Another request in the batch may have asked for more `columns`."""
    from vllm.v1.outputs import SamplingMaskLists

    top = output.new_logprobs
    ids = top.logprob_token_ids[:, :columns]  # (new tokens, columns)
    sets, logprobs = zip(*map(candidate_set, ids, top.logprobs[:, :columns]), strict=True)
    output.new_sampling_mask = SamplingMaskLists(np.concatenate(sets), np.cumsum([0, *map(len, sets)]))
    output.new_logprobs = top._replace(logprob_token_ids=ids[:, :1], logprobs=np.array(logprobs)[:, None])
