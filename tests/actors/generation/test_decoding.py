from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.generation.decoding import decode, is_at_stop, pick
from actors.kernels.paths import MULTIMODAL, SHAREABLE
from actors.kernels.shared_kv_cache import can_share
from actors.types import Prompt, Request, Sampling
from tests.tiny import BOS, VOCABULARY, make_family, make_model, make_tokenizer, nudge, plain_logprobs

TOKENIZER = make_tokenizer()
SAMPLING = Sampling(3, 12, 0.8, tuple(range(3, VOCABULARY, 8)))
REQUESTS = [Request(n, Prompt((BOS, *range(5, 5 + length))), SAMPLING, seed=n) for n, length in enumerate([2, 14, 7])]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((model_type, {}) for model_type in SHAREABLE + MULTIMODAL),
        ("qwen2", {"attn_implementation": "eager"}),
        ("gpt2", {}),  # learned positions
        ("gemma2", {"sliding_window": 5}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),  # recurrent state
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
        ("mamba", {}),  # no attention at all
    ],
)
def test_padding_copying_and_dropping_rows_keep_logprobs_exact(model_type, options):
    model = make_family(model_type, **options)
    groups = [group.completions for group in decode(model, REQUESTS)]
    assert len({len(c.ids) for completions in groups for c in completions}) > 1, "no row left the batch early"
    for completions in groups:
        for completion in completions:
            expected = plain_logprobs(model, completion.prompt.ids, completion.ids, SAMPLING.temperature)
            torch.testing.assert_close(torch.tensor(completion.logprobs), expected.detach(), rtol=1e-3, atol=1e-3)


def test_long_prompts_are_computed_together_only_if_they_have_much_in_common():
    model, passes = make_model(max_position_embeddings=1024), []
    prompts = [(BOS, 9, *[5] * 600), (BOS, 6, 7), (BOS, 8, *[5] * 700), (BOS, 9, *[5] * 590, 6, 6), (BOS, 6, 8)]
    requests = [Request(n, Prompt(prompt), Sampling(2, 3, 1.0, ()), seed=n) for n, prompt in enumerate(prompts)]
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape)):
        completions = [completion for group in decode(model, requests) for completion in group.completions]
    assert passes == [(1, 4), (1, 702), (1, 604), (10, 1), (10, 1)]
    for completion in completions:
        expected = plain_logprobs(model, completion.prompt.ids, completion.ids).detach()
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=1e-3, atol=1e-3)


def test_a_group_is_yielded_as_soon_as_it_ends():
    model, passes = make_model(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    requests = [replace(request, sampling=Sampling(2, 50, 1.0, SAMPLING.stop_ids)) for request in REQUESTS]
    seen = [(len(passes), max(len(c.ids) for c in group.completions)) for group in decode(model, requests)]
    assert all(done == longest for done, longest in seen)
    assert seen[0] < seen[-1]


@given(st.lists(st.floats(-20, 20) | st.just(float("-inf")), min_size=1, max_size=8), st.floats(0.2, 2))
def test_even_draws_give_the_softmax(logits, temperature):
    logits = torch.tensor([0.0, *logits])
    draws = torch.arange(2000, dtype=torch.float64) / 2000
    expected = torch.softmax(logits / temperature, dim=-1)
    tokens = pick(expected.log().expand(2000, -1), draws)
    torch.testing.assert_close(torch.bincount(tokens, minlength=len(logits)) / 2000, expected, rtol=0, atol=1e-3)
    assert expected[tokens].all()


def test_a_model_that_has_diverged_is_an_error_and_not_a_sample():
    model = nudge(make_model(), scale=float("nan"))
    for sampling in (SAMPLING, replace(SAMPLING, top_k=5, top_p=0.5, most_candidates=5)):
        with pytest.raises(FloatingPointError, match="learning_rate"):
            next(decode(model, [replace(REQUESTS[0], sampling=sampling)]))


@given(st.text("one tw€", min_size=1, max_size=12), st.text("one tw€", min_size=1, max_size=3))
def test_a_completion_stops_with_the_token_that_completes_a_stop_string(text, stop):
    ids = TOKENIZER.encode(text + stop + text, add_special_tokens=False)
    sampling = replace(SAMPLING, stop_ids=(), stop_strings=("never", stop))
    lengths = range(1, len(ids) + 1)
    expected = next(length for length in lengths if stop in TOKENIZER.decode(ids[:length]))
    assert next(length for length in lengths if is_at_stop(ids[:length], sampling, TOKENIZER)) == expected


def test_what_prompts_begin_with_is_computed_once_and_long_completions_stay_exact():
    model, widths = make_model(), []
    requests = [
        Request(n, Prompt((BOS, *range(5, 105), 200 + n % 2)), Sampling(2, 70, 1.0, ()), seed=n) for n in range(3)
    ]
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].numel())):
        groups = list(decode(model, requests))
    assert widths[0] == 101 + 2
    for completion in (group.completions[0] for group in groups):
        expected = plain_logprobs(model, completion.prompt.ids, completion.ids).detach()
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=1e-3, atol=1e-3)


def test_half_precision_keeps_the_models_own_attention():
    assert can_share(make_model(), 20)
    assert not can_share(make_model().bfloat16(), 20)
