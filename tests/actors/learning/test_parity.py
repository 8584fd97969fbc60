"""The learner against stock `GRPOTrainer`, on the same rollouts and from the rewards onwards."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from actors.learning.config import LearnerOptions
from actors.types import Batch
from pipeline.config.schema import TrlConfig
from tests.learners import (
    LORA,
    OPTIONS,
    Gradients,
    Harness,
    as_sampled_by,
    assert_same_gradient,
    candidate_lists,
    random_samples,
    with_candidates,
)
from tests.scored import scored_batch
from tests.tiny import nudge

SAMPLES = random_samples()
TABLE = [
    [[0.0, 1.0, 0.5, 2.0], [1.0, None, 0.0, 0.0]],
    [[1.0, 1.0, 1.0, 1.0], [0.5, 0.5, 0.5, 0.5]],  # zero advantages, which stay in the denominator
    [[3.0, None, -1.0, 0.0], [0.0, None, 1.0, 0.2]],  # no reward applies to the second
]
WEIGHTS = [1.0, 0.5]
STEPS = 2  # the second is off-policy


@contextmanager
def on_the_cpu(model, device):
    """For the helpers, which make their tensors there."""
    assert model.device.type == device
    yield model.cpu()
    model.to(device)


def stock_trl(model, folder, lora, device, options, samples, accumulation, frozen):
    class WithCandidates(GRPOTrainer):
        def _generate(self, prompts):
            """As TRL's own vLLM would return them. A `rollout_func` cannot."""
            generated = list(super()._generate(prompts))
            generated[5] = [candidate_lists(sample.completion) for sample in samples]
            return generated

    def rollouts(prompts, trainer):
        ids = [list(sample.completion.ids) for sample in SAMPLES]
        return {"prompt_ids": [list(s.prompt_ids) for s in SAMPLES], "completion_ids": ids, "logprobs": None}

    def reward(index):
        return lambda **_: [score for group in TABLE for score in group[index]]

    args = GRPOConfig(
        **OPTIONS | {"gradient_checkpointing": False, "bf16": False} | options,
        output_dir=str(folder),
        per_device_train_batch_size=len(SAMPLES) // accumulation,
        gradient_accumulation_steps=accumulation,
        reward_weights=WEIGHTS,
        use_cpu=device == "cpu",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    gradients = Gradients()
    trainer = (WithCandidates if samples[0].completion.candidates else GRPOTrainer)(
        str(model),
        [reward(0), reward(1)],
        args,
        Dataset.from_dict({"prompt": ["a", "b", "c"]}),
        peft_config=lora and LoraConfig(task_type="CAUSAL_LM", **lora),
        rollout_func=rollouts,
        callbacks=[gradients],
    )
    for name, weight in trainer.model.named_parameters():
        if any(part in name for part in frozen):
            weight.requires_grad_(False)
    with on_the_cpu(trainer.model, device) as policy:
        nudge(policy)
    trainer.train()
    return trainer.state.log_history[: args.max_steps], gradients.steps


def compare(model, folder, lora, device="cpu", samples=SAMPLES, sampler_gap=0.0, accumulation=3, frozen=(), **options):
    """`make gpu-check` gives a device, and `bf16`."""
    rtol, atol = (0.05, 2e-3) if options.get("bf16") else (1e-4, 1e-6)
    batches, iterations = options.pop("batches", 1), options.setdefault("num_iterations", STEPS)
    steps = options["max_steps"] = batches * iterations
    logs, gradients = stock_trl(model, folder, lora, device, options, samples, accumulation, frozen)

    section = TrlConfig(**options)
    for_learner = {key: getattr(section, key) for key in section.model_fields_set & LearnerOptions.model_fields.keys()}
    patterns = [f"*{part}" for part in frozen]
    ours = Harness(model, folder, lora, steps=steps, freeze=patterns, on_gpu=device != "cpu", **for_learner)
    assert ours.learner.accelerator.mixed_precision == ("bf16" if options.get("bf16") else "no")
    with on_the_cpu(ours.model, device) as policy:
        samples = as_sampled_by(nudge(policy), samples, options.get("temperature", 1.0), sampler_gap)
    batch = scored_batch(TABLE, samples, WEIGHTS, **options)
    ours.run(*[Batch.of(batch.samples(), steps=iterations)] * batches)

    assert len(ours.metrics) == len(logs) == steps
    for step in range(steps):
        if "entropy_coef" in logs[step]:
            for name in ("entropy_coef", "policy_loss", "entropy"):
                assert ours.metrics[step][name] == pytest.approx(logs[step][name], rel=rtol, abs=1e-5), name
        torch.testing.assert_close(ours.metrics[step]["loss"], logs[step]["loss"], rtol=rtol, atol=atol)
        assert_same_gradient(ours.gradients[step], gradients[step], rtol)
    assert batch.metrics()["reward"] == pytest.approx(logs[0]["reward"])
    return logs


def batches_of(count):
    """The same rollouts serve for every batch, so the sampler's log-probabilities must not count."""
    return {"batches": count, "num_iterations": 1, "vllm_importance_sampling_correction": False}


@pytest.fixture(autouse=True)
def _silence_experimental(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
@pytest.mark.parametrize("beta", [0.0, 0.2])
@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"])
def test_loss_and_gradients_match_trl(tiny_model, tmp_path, loss_type, beta, lora):
    rate = (0.5 if lora else 0.05) / (10 if loss_type == "luspo" else 1)  # luspo sums over tokens
    theirs = compare(tiny_model, tmp_path, lora, loss_type=loss_type, beta=beta, learning_rate=rate)
    if loss_type in ("grpo", "dapo", "dr_grpo", "luspo"):
        assert 0 < theirs[1]["clip_ratio/region_mean"] < 1, "the case is too tame to test clipping"
    if beta:
        assert theirs[0]["kl"] > 0.01, "the case is too tame to test KL"


@pytest.mark.parametrize(
    "options",
    [
        {"scale_rewards": "none"},
        {"scale_rewards": "batch"},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"mask_truncated_completions": True, "loss_type": "grpo", "beta": 0.1},
        {"mask_truncated_completions": True, "loss_type": "dapo"},
        {"mask_truncated_completions": True, "loss_type": "dr_grpo"},
        {"epsilon": 0.05, "epsilon_high": 0.28, "delta": 1.5},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "beta": 0.1},
        {"off_policy_mask_threshold": 0.05, "learning_rate": 0.1},
        {"temperature": 0.7, "beta": 0.1, "use_bias_correction_kl": False},
        {"gradient_checkpointing": True, "beta": 0.1},
    ],
    ids=lambda options: ",".join(f"{key}={value}" for key, value in options.items()),
)
def test_other_options_match_trl(tiny_model, tmp_path, options):
    compare(tiny_model, tmp_path, LORA, **{"learning_rate": 0.5} | options)


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_candidates_are_replayed_as_in_trl_for_the_policy_and_the_reference(tiny_model, tmp_path, lora):
    options = {"top_k": 10, "top_p": 0.9, "min_p": 0.01, "temperature": 0.7, "beta": 0.2}
    compare(tiny_model, tmp_path, lora, samples=with_candidates(SAMPLES), **options)


def test_a_repetition_penalty_is_not_corrected_for_as_in_trl(tiny_model, tmp_path):
    compare(tiny_model, tmp_path, LORA, sampler_gap=0.3, repetition_penalty=1.3, learning_rate=0.5)


@pytest.mark.parametrize(
    "kwargs",
    [{"stop_strings": ["a"]}, {"suppress_tokens": [0], "min_new_tokens": 1}, {"no_repeat_ngram_size": 4}],
    ids=",".join,
)
def test_stop_strings_and_bans_give_the_loss_of_trl(tiny_model, tmp_path, kwargs):
    """The completions without an end token count as ended by a stop string."""
    samples = [replace(sample, completion=replace(sample.completion, finish_reason="stop")) for sample in SAMPLES]
    compare(tiny_model, tmp_path, LORA, samples=samples, generation_kwargs=kwargs, beta=0.1, learning_rate=0.5)


@pytest.mark.parametrize(
    ("lora", "options"),
    [
        (LORA, {"entropy_coef": 0.5}),
        (None, {"entropy_coef": 0.5, "loss_type": "grpo", "mask_truncated_completions": True}),
        (LORA, {"entropy_coef": -0.5, "loss_type": "dr_grpo", "samples": with_candidates(SAMPLES)}),
        (LORA, {"top_entropy_quantile": 0.4}),
        (None, {"top_entropy_quantile": 0.2, "entropy_coef": 0.5, "loss_type": "grpo", "beta": 0.1}),
    ],
    ids=lambda value: ",".join(value or ["full"]),
)
def test_entropy_options_match_trl_with_the_whole_step_in_one_micro_batch(tiny_model, tmp_path, lora, options):
    compare(tiny_model, tmp_path, lora, accumulation=1, **options)


def test_the_adaptive_entropy_bonus_matches_trl_on_both_sides_of_its_target(tiny_model, tmp_path):
    options = {"entropy_target": 5.12, "entropy_coef": 1.0, "entropy_coef_delta": 0.5, "entropy_coef_max": 1.8}
    logs = compare(tiny_model, tmp_path, None, accumulation=1, use_adaptive_entropy=True, **options | batches_of(5))
    coefficients = [step["entropy_coef"] for step in logs]
    assert coefficients[-1] < max(coefficients) == 1.8, [step["entropy"] for step in logs]


@pytest.mark.parametrize(
    ("lora", "frozen"), [(None, ("embed_tokens", "layers.0")), (None, ("mlp",)), (LORA, ("lora_A",))], ids=str
)
def test_a_partly_frozen_model_matches_trl(tiny_model, tmp_path, lora, frozen):
    compare(tiny_model, tmp_path, lora, frozen=frozen, beta=0.0 if lora else 0.1, gradient_checkpointing=True)


def test_a_moving_reference_matches_trl(tiny_model, tmp_path):
    options = {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.7}
    logs = compare(tiny_model, tmp_path, None, **options | batches_of(3))
    assert logs[2]["kl"] < logs[1]["kl"] / 2


@pytest.mark.parametrize("options", [{}, {"entropy_coef": 0.5, "top_entropy_quantile": 0.3}], ids=["plain", "entropy"])
def test_metrics_do_not_depend_on_the_micro_batches(tiny_model, tmp_path, options):
    samples = with_candidates(SAMPLES) if options else SAMPLES
    runs = []
    for tokens in (10_000, 40, 1):
        harness = Harness(tiny_model, tmp_path / str(tokens), LORA, steps=2, tokens=tokens, beta=0.1, **options)
        runs.append(harness.run(Batch.of(as_sampled_by(nudge(harness.model), samples, noise=0.3), steps=2)))
    for run in runs[1:]:
        assert run.metrics[1] == pytest.approx(runs[0].metrics[1], rel=1e-3)
        assert_same_gradient(run.gradients[1], runs[0].gradients[1])
