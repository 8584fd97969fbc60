from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from actors.types import Batch
from tests.learners import LORA, Harness, as_sampled_by, assert_same_gradient, flat_gradient, random_samples, sample_of
from tests.tiny import BOS, EOS, make_model, make_tokenizer, nudge, plain_logprobs, save_model

BOTH = pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])


def expected_gradient(model, samples, correction=torch.ones_like):
    """The gradient of the dapo loss on a batch's first step, written out."""
    tokens = sum(len(sample.completion.ids) for sample in samples)
    for sample in samples:
        logprobs = plain_logprobs(model, sample.prompt_ids, sample.completion.ids)
        weight = correction(logprobs.detach() - torch.tensor(sample.completion.logprobs))
        (-(weight * sample.advantage * logprobs).sum() / tokens).backward()
    gradient = flat_gradient(model)
    model.zero_grad()
    return gradient


def saved_weights(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


CORRECTIONS = {
    "default": ({}, lambda gap: gap.exp().clamp(max=3.0)),
    "token_mask": ({"vllm_importance_sampling_mode": "token_mask"}, lambda gap: gap.exp() * (gap.exp() <= 3)),
    "sequence": ({"vllm_importance_sampling_mode": "sequence_truncate"}, lambda gap: gap.sum().exp().clamp(max=3.0)),
    "off": ({"vllm_importance_sampling_correction": False}, torch.ones_like),
}


@pytest.mark.parametrize("name", CORRECTIONS)
def test_the_samplers_logprobs_are_corrected_for(tiny_model, tmp_path, name):
    options, correction = CORRECTIONS[name]
    harness = Harness(tiny_model, tmp_path, **options)
    samples = as_sampled_by(harness.model, random_samples(), noise=0.8)
    expected = expected_gradient(harness.model, samples, correction)
    harness.run(Batch.of(samples))
    assert harness.metrics[0]["sampling/importance_sampling_ratio/max"] > 3, "nothing was truncated"
    assert harness.metrics[0]["clip_ratio/region_mean"] == 0, "the old policy is the learner, not the sampler"
    assert_same_gradient(harness.gradients[0], expected)


def test_it_trains_on_sampled_ids_that_would_encode_differently(tiny_model, tmp_path):
    tokenizer = make_tokenizer()
    ids = tuple(tokenizer.convert_tokens_to_ids(list("what")))
    assert tuple(tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False)) != ids
    harness = Harness(tiny_model, tmp_path)
    samples = as_sampled_by(harness.model, [sample_of((BOS, 9), ids)])
    expected = expected_gradient(harness.model, samples)
    assert_same_gradient(harness.run(Batch.of(samples)).gradients[0], expected)


def test_the_final_eos_is_trained_on_though_it_is_also_the_padding(tiny_model, tmp_path):
    assert make_tokenizer().pad_token_id == EOS
    harness = Harness(tiny_model, tmp_path, learning_rate=0.001)
    samples = as_sampled_by(harness.model, [sample_of((BOS, 9), (EOS,))])
    harness.run(Batch.of(samples))
    assert plain_logprobs(harness.model, (BOS, 9), (EOS,)).item() > samples[0].completion.logprobs[0] + 0.01


def test_kl_starts_at_zero_from_an_existing_adapter_and_resumes_with_it(tiny_model, tmp_path):
    nudge(get_peft_model(make_model(), LoraConfig(**LORA)), scale=0.1).save_pretrained(tmp_path / "adapter")
    options = {"adapter": tmp_path / "adapter", "steps": 2, "beta": 0.1, "save": True}
    whole = Harness(tiny_model, tmp_path / "whole", **options)
    batch = Batch.of(as_sampled_by(whole.model, random_samples()))
    whole.run(batch, batch)
    assert whole.metrics[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert whole.metrics[1]["kl"] > 1e-3
    assert all(0 < step["time/reference"] < step["time/learner"] for step in whole.seconds)
    torch.testing.assert_close(saved_weights(whole.published[0]), saved_weights(tmp_path / "adapter"))

    resumed = Harness(tiny_model, tmp_path / "resumed", resume_from=tmp_path / "whole/checkpoint-1", **options)
    assert resumed.run(batch).metrics == whole.metrics[1:]


@BOTH
def test_resuming_gives_the_same_bits_and_publishes_the_checkpoint_first(tiny_model, tmp_path, lora):
    options = {
        "steps": 3,
        "save": True,
        "beta": 0.1,
        "optim": "adamw_torch_fused",
        "lr_scheduler_type": "cosine",
        "learning_rate": 1e-3,
    }
    whole = Harness(tiny_model, tmp_path / "whole", lora, **options)
    batches = [Batch.of(as_sampled_by(whole.model, random_samples(seed=seed))) for seed in range(3)]
    whole.run(*batches)
    resumed = Harness(tiny_model, tmp_path / "resumed", lora, resume_from=tmp_path / "whole/checkpoint-1", **options)
    resumed.run(*batches[1:])
    for ours, theirs in zip(resumed.published, whole.published[1:], strict=True):
        torch.testing.assert_close(saved_weights(ours), saved_weights(theirs), rtol=0, atol=0)


@pytest.mark.parametrize("optim", ["adafactor", "adamw_8bit"])
def test_an_optimiser_whose_state_has_other_shapes_and_types_resumes(tiny_model, tmp_path, optim):
    if "8bit" in optim:
        pytest.importorskip("bitsandbytes")
    options = {"steps": 2, "save": True, "optim": optim, "learning_rate": 1e-3}
    whole = Harness(tiny_model, tmp_path / "whole", **options)
    batch = Batch.of(as_sampled_by(whole.model, random_samples()))
    whole.run(batch, batch)
    resumed = Harness(tiny_model, tmp_path / "resumed", resume_from=tmp_path / "whole/checkpoint-1", **options).run(
        batch
    )
    torch.testing.assert_close(*(saved_weights(run.published[-1]) for run in (resumed, whole)), rtol=0, atol=0)


def test_more_steps_and_a_new_rate_apply_from_the_first_resumed_step(tiny_model, tmp_path):
    first = Harness(tiny_model, tmp_path / "first", LORA, lr_scheduler_type="linear", save=True)
    batch = Batch.of(as_sampled_by(first.model, random_samples()))
    first.run(batch)
    options = {"steps": 4, "learning_rate": 0.02, "lr_scheduler_type": "linear"}
    more = Harness(tiny_model, tmp_path / "more", LORA, resume_from=tmp_path / "first/checkpoint-1", **options)
    rates = [step["learning_rate"] for step in more.run(batch, batch, batch).metrics]
    assert rates == pytest.approx([0.015, 0.010, 0.005])


def test_every_kind_of_dropout_is_off(tmp_path):
    model = save_model(tmp_path / "model", attention_dropout=0.5)
    harness = Harness(model, tmp_path, LORA | {"lora_dropout": 0.5})
    samples = as_sampled_by(nudge(harness.model).eval(), random_samples())
    assert harness.run(Batch.of(samples)).metrics[0]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("samples", [[], [replace(s, advantage=0.0) for s in random_samples()]], ids=["none", "zero"])
def test_a_batch_with_nothing_to_learn_is_a_step_that_changes_nothing(tiny_model, tmp_path, samples):
    harness = Harness(tiny_model, tmp_path).run(Batch.of(samples))
    assert (harness.metrics[0]["loss"], harness.metrics[0]["grad_norm"]) == (0, 0)
    torch.testing.assert_close(*map(saved_weights, harness.published), rtol=0, atol=0)


def test_a_gradient_that_is_not_finite_skips_the_step(tiny_model, tmp_path):
    samples = [replace(sample, advantage=float("inf")) for sample in random_samples()]
    harness = Harness(tiny_model, tmp_path, optim="adamw_torch_fused", max_grad_norm=1.0).run(Batch.of(samples))
    assert harness.metrics[0]["skipped"] == 1
    torch.testing.assert_close(*map(saved_weights, harness.published), rtol=0, atol=0)


def test_a_mixture_of_experts_trains_its_router_and_resumes(tmp_path):
    model = save_model(tmp_path / "model", "mixtral", num_local_experts=4, router_aux_loss_coef=0.1)
    batch = Batch.of([replace(sample, advantage=0.0) for sample in random_samples()])
    whole = Harness(model, tmp_path / "whole", steps=2, save=True).run(batch, batch)
    assert whole.metrics[0]["loss"] == pytest.approx(0.1 * whole.metrics[0]["aux_loss"])
    assert whole.metrics[0]["grad_norm"] > 0
    resumed = Harness(model, tmp_path / "resumed", steps=2, resume_from=tmp_path / "whole/checkpoint-1").run(batch)
    assert resumed.metrics == whole.metrics[1:]
