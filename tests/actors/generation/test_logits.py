"""The transformers engine's distribution against that of transformers' `generate`, from TRL's options onwards."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig, TopPLogitsWarper

from actors.generation.logits import LogitsRules
from actors.types import Sampling
from tests.actors.generation.sampling import sampling_for
from tests.tiny import BOS, EOS, VOCABULARY, make_model

PROMPT = [BOS, 5, 6, 7, 5, 6]


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5},
        {"top_k": 10 * VOCABULARY},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
        {"repetition_penalty": 1.5, "top_k": 3},
        {"repetition_penalty": 0.5, "sequence_bias": [[[5], -1.5], [[6, 7], 4.0]]},
        {"suppress_tokens": [5, 9], "begin_suppress_tokens": [10], "bad_words_ids": [[11], [6, 12]]},
        {"min_new_tokens": 3, "eos_token_id": [EOS, 20]},
        {"no_repeat_ngram_size": 2},
        {"typical_p": 0.5},
        {"epsilon_cutoff": 0.003},
        {"eta_cutoff": 0.9},
    ],
    ids=",".join,
)
def test_every_token_has_the_distribution_that_generate_gives_it(tiny_model, options):
    config = GenerationConfig(
        **{"top_k": 0, "eos_token_id": EOS} | options,
        do_sample=True,
        max_new_tokens=8,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    theirs = make_model().generate(torch.tensor([PROMPT]), generation_config=config)
    rules = LogitsRules(sampling_for(tiny_model, generation_kwargs=options))
    completion = theirs.sequences[0, len(PROMPT) :].tolist()
    assert len(completion) > 3
    for step, (logits, scores) in enumerate(zip(theirs.logits, theirs.scores, strict=True)):
        torch.testing.assert_close(rules.logprobs(logits, [PROMPT], [completion[:step]]), scores.log_softmax(-1))


@given(st.integers(0, 2**32), st.floats(0.01, 0.999), st.sampled_from([0.1, 1, 5]))
def test_a_nucleus_of_any_width_is_that_of_transformers(seed, top_p, spread):
    logits = spread * torch.randn((2, 3000), generator=torch.Generator().manual_seed(seed))
    ours = LogitsRules(Sampling(2, 1, 1.0, (), top_p=top_p)).logprobs(logits, [[], []], [[], []]).isfinite()
    theirs = TopPLogitsWarper(top_p)(None, logits).isfinite()
    assert (ours != theirs).sum(-1).max() <= 1  # the two add the probabilities up from opposite ends
    assert ours.any(-1).all()
