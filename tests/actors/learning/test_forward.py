import pytest
import torch
from trl.trainer.utils import add_fused_lm_head

from actors.learning.forward import SHAREABLE, Forward
from actors.onednn import use_onednn
from tests.learners import assert_same_gradient, flat_gradient, random_samples
from tests.tiny import make_model, plain_logprobs

SAMPLES = random_samples()


def assert_exact(model, rows):
    sum(plain_logprobs(model, s.prompt_ids, s.completion.ids).sum() for s in SAMPLES).backward()
    expected_gradient = flat_gradient(model)
    model.zero_grad()

    add_fused_lm_head(model)
    forward = Forward(model.config)
    assert len(forward.rows(SAMPLES)) == rows
    logprobs = forward(model, model.base_model, SAMPLES).logprobs
    for row, sample in zip(logprobs, SAMPLES, strict=True):
        expected = plain_logprobs(model, sample.prompt_ids, sample.completion.ids)
        torch.testing.assert_close(row[: len(expected)], expected, rtol=1e-4, atol=1e-4)
    logprobs.sum().backward()
    assert_same_gradient(flat_gradient(model), expected_gradient)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", SHAREABLE)
def test_sharing_a_prompt_is_exact(model_type, attention):
    assert_exact(make_model(model_type, attn_implementation=attention), rows=3)


def test_sharing_is_exact_under_gradient_checkpointing():
    model = make_model().train()
    model.gradient_checkpointing_enable()
    assert_exact(model, rows=3)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"sliding_window": 6}),
        ("gpt2", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_sliding_windows_and_other_architectures_take_the_padded_pass(model_type, options):
    assert_exact(make_model(model_type, **options), rows=len(SAMPLES))


def test_onednn_gives_the_same_values_and_gradients():
    results = []
    for prepare in (lambda model: None, use_onednn):
        model = make_model("qwen2").requires_grad_(False)  # it has biases
        model.model.layers[0].self_attn.q_proj.requires_grad_(True)
        prepare(model)
        logprobs = plain_logprobs(model, SAMPLES[0].prompt_ids, SAMPLES[0].completion.ids)
        logprobs.sum().backward()
        results.append((logprobs, flat_gradient(model)))
    torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-4, atol=1e-4)
    assert_same_gradient(results[1][1], results[0][1])
