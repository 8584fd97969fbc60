"""The learner's check of a GPU's attention kernel, with kernels that are right, wrong and absent."""

import random

import pytest
import torch
from torch.nn.attention import varlen
from trl.trainer.utils import add_fused_lm_head

from actors.kernels.varlen import fault_of_varlen
from actors.learning.forward import Forward
from actors.types import Batch
from tests.actors.kernels import plain_varlen
from tests.actors.kernels.plain_varlen import varlen_on_the_cpu
from tests.learners import LORA, Harness, as_sampled_by, assert_same_gradient, flat_gradient, random_samples, sample_of
from tests.tiny import VOCABULARY, make_family, nudge

REAL = varlen.varlen_attn
MOST_EXCESS = 1.5


def fault(dtype=torch.bfloat16):
    return fault_of_varlen(4, 2, 64, dtype, torch.device("cpu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_no_fault(dtype):
    with varlen_on_the_cpu():
        assert fault(dtype) is None


def with_a_wider_window(*states, window_size, **options):
    return REAL(*states, window_size=(window_size[0] + (window_size[0] > 0), 0), **options)


def not_causal(*states, window_size, **options):
    return REAL(*states, window_size=(window_size[0], -1), **options)


def with_the_usual_scale(query, *states, scale, **options):
    return REAL(query, *states, scale=query.size(-1) ** -0.5, **options)


def with_a_wrong_gradient(query, key, *states, **options):
    return REAL(query, key.detach() + 0 * key, *states, **options)


def not_finite(*states, **options):
    return REAL(*states, **options) * torch.nan


def without_grouped_heads(*states, scale, window_size):
    """The signature in torch 2.11."""


@pytest.mark.parametrize(
    "kernel", [with_a_wider_window, not_causal, with_the_usual_scale, with_a_wrong_gradient, not_finite]
)
def test_a_wrong_kernel_is_found_out(kernel, monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    with varlen_on_the_cpu():
        assert "differs" in fault()


def test_a_device_without_the_kernel_is_a_fault_and_not_an_error():
    assert "_flash_attention_forward" in fault()


@pytest.mark.parametrize(("model_type", "lora"), [("qwen3_moe", LORA), ("gemma3", LORA), ("gemma4", None)])
def test_a_learner_gets_the_same_gradient_with_the_kernel_and_after_falling_back(
    tmp_path, monkeypatch, capsys, model_type, lora
):
    make_family(model_type, sliding_window=6).save_pretrained(tmp_path / "model")

    def gradient(name):
        harness = Harness(tmp_path / "model", tmp_path / name, lora, beta=0.1, gradient_checkpointing=True)
        return harness.run(Batch.of(as_sampled_by(nudge(harness.model), random_samples()))).gradients[0]

    expected, calls, backward = gradient("masked"), [], plain_varlen._backward
    monkeypatch.setattr(plain_varlen, "_backward", lambda *inputs: calls.append(1) or backward(*inputs))
    with varlen_on_the_cpu():
        assert_same_gradient(gradient("varlen"), expected, 1e-3)  # Gemma 4 does not scale its scores, so it rounds more
        assert len(calls) > 2, "only the check used the kernel"
        assert "warning" not in capsys.readouterr().out
        monkeypatch.setattr(varlen, "varlen_attn", without_grouped_heads)
        assert torch.equal(gradient("fallback"), expected)
    assert "enable_gqa" in capsys.readouterr().out


ON_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and --gpu")


@ON_A_GPU
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_the_real_kernel_passes_the_check(head_size):
    assert fault_of_varlen(32, 8, head_size, torch.bfloat16, torch.device("cuda")) is None


def excess_error(model_type, device):
    """How many times as far from float32 the tree is as padded rows, both in bfloat16: in values or in the gradient."""
    window = {"sliding_window": 70, "use_sliding_window": True, "max_window_layers": 1, "max_position_embeddings": 512}
    model, rng = make_family(model_type, **window).to(device).train(), random.Random(0)
    model.gradient_checkpointing_enable()
    add_fused_lm_head(model)

    def tokens(count):
        return tuple(rng.choices(range(3, VOCABULARY), k=count))

    samples = [sample_of(prompt, tokens(n)) for prompt in (tokens(20), tokens(150)) for n in (1, 2, 40, 170)]

    def results(kind, exact=False):
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=not exact):
            logprobs = Forward(model.config, kind, fused_head=not exact)(model, model.base_model, samples).logprobs
        logprobs.sum().backward()
        return logprobs.detach(), flat_gradient(model)

    triples = zip(results("varlen"), results("padded"), results("padded", exact=True), strict=True)
    return max(((tree - exact).norm() / (padded - exact).norm()).item() for tree, padded, exact in triples)


def test_a_window_one_key_too_wide_shows_above_a_models_rounding(monkeypatch):
    with varlen_on_the_cpu():
        assert excess_error("gemma3_text", "cpu") < MOST_EXCESS
        monkeypatch.setattr(varlen, "varlen_attn", with_a_wider_window)
        assert excess_error("gemma3_text", "cpu") > MOST_EXCESS


@ON_A_GPU
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "olmo3"])
def test_the_real_kernel_leaves_a_model_as_exact_as_padding_does(model_type):
    assert excess_error(model_type, "cuda") < MOST_EXCESS
