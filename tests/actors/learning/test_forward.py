import pytest
import torch
from peft import LoraConfig, get_peft_model
from trl.kernels.chunked_logprob import ChunkedLogProbFunction
from trl.trainer import utils
from trl.trainer.utils import add_fused_lm_head

from actors.kernels.cpu_head import faster_head
from actors.kernels.cpu_linear import fuse_lora, use_onednn
from actors.kernels.prefix_tree import SHAREABLE
from actors.learning.forward import Forward
from actors.learning.micro_batches import deal
from tests.learners import assert_same_gradient, flat_gradient, random_samples, sample_of
from tests.tiny import make_model, nudge, plain_logprobs

SAMPLES = random_samples()
SAMPLES += [SAMPLES[1], sample_of(SAMPLES[0].prompt_ids, SAMPLES[5].completion.ids)]
SAMPLES += [sample_of((*SAMPLES[0].prompt_ids, *SAMPLES[0].completion.ids[:3]), SAMPLES[2].completion.ids)]


def assert_exact(model, rows):
    sum(plain_logprobs(model, s.prompt_ids, s.completion.ids).sum() for s in SAMPLES).backward()
    expected_gradient = flat_gradient(model)
    model.zero_grad()

    add_fused_lm_head(model)
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        logprobs = Forward(model.config)(model, model.base_model, SAMPLES).logprobs
    assert [shape[0] for shape in shapes] == [rows]
    for row, sample in zip(logprobs, SAMPLES, strict=True):
        expected = plain_logprobs(model, sample.prompt_ids, sample.completion.ids)
        torch.testing.assert_close(row[: len(expected)], expected, rtol=1e-4, atol=1e-4)
    logprobs.sum().backward()
    assert_same_gradient(flat_gradient(model), expected_gradient)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", SHAREABLE)
def test_sharing_a_prompt_is_exact(model_type, attention):
    assert_exact(make_model(model_type, attn_implementation=attention), rows=1)


def test_sharing_is_exact_under_gradient_checkpointing():
    model = make_model().train()
    model.gradient_checkpointing_enable()
    assert_exact(model, rows=1)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"sliding_window": 6}),
        ("gpt2", {}),
        ("llama", {"auto_map": {"AutoTokenizer": "own.Tokenizer"}}),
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


def test_samples_within_a_sliding_window_share_and_the_others_do_not():
    limits = Forward(make_model("mistral", sliding_window=18).config).limits(10_000)
    batches = [batch for (batch,) in deal(SAMPLES, 1, limits)]
    fits = [{len(sample.prompt_ids) + len(sample.completion.ids) <= 18 for sample in batch} for batch in batches]
    assert fits == [{False}, {True}]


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
