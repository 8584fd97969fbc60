import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers.testing_utils import CaptureLogger
from trl.kernels.chunked_logprob import ChunkedLogProbFunction
from trl.trainer import utils
from trl.trainer.utils import add_fused_lm_head

from actors.errors import InputError
from actors.kernels.cpu_head import faster_head
from actors.kernels.cpu_linear import fuse_lora, use_onednn
from actors.kernels.paths import MULTIMODAL, SHAREABLE, forward_path
from actors.learning.checks import check_learner
from actors.learning.config import LearnerOptions, LearnerSpec
from actors.learning.forward import Forward, start_forward
from actors.model.loading import ModelSource, quieten_libraries
from tests.actors.kernels.plain_varlen import varlen_on_the_cpu
from tests.learners import (
    assert_same_gradient,
    flat_gradient,
    plain_logprobs_among_candidates,
    random_samples,
    sample_of,
    with_candidates,
)
from tests.tiny import make_family, make_model, nudge, plain_logprobs

SAMPLES = random_samples()
SAMPLES += [SAMPLES[1], sample_of(SAMPLES[0].prompt_ids, SAMPLES[5].completion.ids)]
SAMPLES += [sample_of((*SAMPLES[0].prompt_ids, *SAMPLES[0].completion.ids[:3]), SAMPLES[2].completion.ids)]
WINDOW = {"sliding_window": 6, "use_sliding_window": True, "max_window_layers": 1}  # for every family that has one


def assert_exact(model, kind):
    expected = [plain_logprobs(model, sample.prompt_ids, sample.completion.ids) for sample in SAMPLES]
    torch.cat(expected).sum().backward()
    expected_gradient = flat_gradient(model)
    model.zero_grad()

    add_fused_lm_head(model)
    shapes, embeddings = [], model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)), varlen_on_the_cpu():
        logprobs = Forward(model.config, kind)(model, model.base_model, SAMPLES).logprobs
        logprobs.sum().backward()
    assert [shape[0] for shape in shapes] == [len(SAMPLES) if kind == "padded" else 1]
    torch.testing.assert_close(logprobs, pad_sequence(expected, batch_first=True), rtol=1e-4, atol=1e-4)
    assert_same_gradient(flat_gradient(model), expected_gradient)


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("model_type", SHAREABLE + MULTIMODAL)
def test_sharing_a_prompt_through_a_mask_is_exact(model_type, attention):
    assert_exact(make_family(model_type, attn_implementation=attention, **WINDOW), "masked")


@pytest.mark.parametrize("model_type", SHAREABLE + MULTIMODAL)
def test_a_gpus_path_is_exact_under_gradient_checkpointing(model_type):
    model = make_family(model_type, **WINDOW).train()
    model.gradient_checkpointing_enable()
    assert_exact(model, forward_path(model.config, "bfloat16", None, on_gpu=True).kind)


@pytest.mark.parametrize(
    ("model_type", "options"), [("gpt2", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})]
)
def test_the_padded_pass_is_exact_for_other_architectures(model_type, options):
    assert_exact(make_model(model_type, **options), "padded")


@pytest.mark.parametrize("head", ["fused", "frozen", "its own"])
def test_equal_tokens_are_each_normalised_over_their_own_candidates(head):
    model, samples = make_model(), with_candidates(SAMPLES)
    model.lm_head.requires_grad_(head != "frozen")
    expected = [plain_logprobs_among_candidates(model, sample.completion) for sample in samples]
    torch.cat(expected).sum().backward()
    expected_gradient = flat_gradient(model)
    model.zero_grad()

    add_fused_lm_head(model)
    logprobs = Forward(model.config, "masked", fused_head=head != "its own")(model, model.base_model, samples).logprobs
    logprobs.sum().backward()
    torch.testing.assert_close(logprobs, pad_sequence(expected, batch_first=True), rtol=1e-4, atol=1e-4)
    assert_same_gradient(flat_gradient(model), expected_gradient)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_sharing_does_not_change_the_router_loss(model_type):
    add_fused_lm_head(model := make_family(model_type))
    results = []
    for kind in ("padded", "masked"):
        loss = Forward(model.config, kind)(model, model.base_model, SAMPLES, with_aux_loss=True).aux_loss
        model.zero_grad()
        loss.backward()
        results.append((loss, flat_gradient(model)))
    torch.testing.assert_close(results[1][0], results[0][0])
    assert_same_gradient(results[1][1], results[0][1])


def test_under_autocast_the_kernel_gets_one_16_bit_type():
    add_fused_lm_head(model := make_model("qwen3"))  # its queries and keys come out of a norm in float32
    with torch.autocast("cpu", torch.bfloat16), varlen_on_the_cpu():
        ours, plain = (Forward(model.config, kind)(model, model.base_model, SAMPLES) for kind in ("varlen", "padded"))
    assert (ours.logprobs - plain.logprobs).abs().mean() < 0.03


def test_on_a_gpu_cudnn_attention_is_off_and_a_missing_fast_kernel_is_named():
    model = make_model("qwen3_5_text", layer_types=["linear_attention", "full_attention"], linear_num_value_heads=16)
    args = SimpleNamespace(device=torch.device("cuda"), bf16=True, fp16=False, temperature=1.0)
    torch.backends.cuda.enable_cudnn_sdp(True)
    logging.Logger.warning_once.cache_clear()
    quieten_libraries()
    assert start_forward(model, args).kind == "padded"
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    with CaptureLogger(logging.getLogger("transformers")) as log:
        plain_logprobs(model, (5, 6), (7,))
    assert "flash-linear-attention" in log.out


@pytest.mark.parametrize(
    ("name", "named"), [("flash_attention_2", "flash_attn"), ("some/kernel", "kernels"), ("flash", "refuses flash")]
)
def test_attention_that_cannot_load_is_refused_before_the_weights(tiny_model, tmp_path, monkeypatch, name, named):
    monkeypatch.setattr("actors.learning.checks.find_spec", lambda _: None)
    spec = LearnerSpec(ModelSource(str(tiny_model), attn_implementation="eager"), None, LearnerOptions(), 1, tmp_path)
    check_learner(spec, None)
    with pytest.raises(InputError, match=f"attn_implementation.*{named}"):
        check_learner(replace(spec, source=replace(spec.source, attn_implementation=name)), None)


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


def test_fused_lora_gives_the_same_values_and_gradients():
    results = []
    for prepare in (lambda model: None, fuse_lora):
        config = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", use_rslora=True)
        prepare(model := nudge(get_peft_model(nudge(make_model("qwen2")), config)))
        logprobs = plain_logprobs(model, SAMPLES[0].prompt_ids, SAMPLES[0].completion.ids)
        logprobs.sum().backward()
        results.append((logprobs, flat_gradient(model), {type(module) for module in model.modules()}))
    torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-4, atol=1e-4)
    assert_same_gradient(results[1][1], results[0][1])
    assert results[1][2] != results[0][2]


@pytest.mark.parametrize("spread", [0.01, 1, 30], ids=["unsure", "usual", "sure"])
def test_the_frozen_head_matches_double_precision_over_many_tiles(spread):
    torch.manual_seed(0)
    weight, hidden = torch.randn(1300, 8), (spread * torch.randn(4100, 8)).requires_grad_()
    exact = torch.log_softmax(hidden.double() @ weight.double().t() * 0.5 / 0.7, dim=-1)
    targets = torch.where(torch.rand(4100) < 0.5, exact.argmax(-1), torch.randint(1300, (4100,)))
    expected = exact[range(4100), targets]
    with faster_head():
        logprobs, entropy, *_ = utils._ChunkedLogProbFunction.apply(hidden, weight, None, targets, 0.7, 64, None, 0.5)
    assert utils._ChunkedLogProbFunction is ChunkedLogProbFunction
    torch.testing.assert_close(logprobs, expected.float(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(entropy, -(exact.exp() * exact).sum(-1).float(), rtol=1e-3, atol=1e-3)
    gradients = [torch.autograd.grad(each.sum(), hidden)[0] for each in (logprobs, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
