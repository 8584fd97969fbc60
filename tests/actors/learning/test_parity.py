"""The learner against stock `GRPOTrainer`, on the same rollouts and from the rewards onwards."""

from contextlib import contextmanager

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


def stock_trl(model, folder, lora, device, options, samples):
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
        max_steps=STEPS,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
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
    with on_the_cpu(trainer.model, device) as policy:
        nudge(policy)
    trainer.train()
    return trainer.state.log_history[:STEPS], gradients.steps


def compare(model, folder, lora, device="cpu", samples=SAMPLES, sampler_gap=0.0, **options):
    """`make gpu-check` gives a device, and `bf16`."""
    rtol, atol = (0.05, 2e-3) if options.get("bf16") else (1e-4, 1e-6)
    options["num_iterations"] = STEPS
    logs, gradients = stock_trl(model, folder, lora, device, options, samples)

    section = TrlConfig(**options)
    for_learner = {key: getattr(section, key) for key in section.model_fields_set & LearnerOptions.model_fields.keys()}
    ours = Harness(model, folder, lora, steps=STEPS, on_gpu=device != "cpu", **for_learner)
    assert ours.learner.accelerator.mixed_precision == ("bf16" if options.get("bf16") else "no")
    with on_the_cpu(ours.model, device) as policy:
        samples = as_sampled_by(nudge(policy), samples, options.get("temperature", 1.0), sampler_gap)
    batch = scored_batch(TABLE, samples, WEIGHTS, **options)
    ours.run(Batch.of(batch.samples(), steps=STEPS))

    assert len(ours.metrics) == len(logs) == STEPS
    for step in range(STEPS):
        torch.testing.assert_close(ours.metrics[step]["loss"], logs[step]["loss"], rtol=rtol, atol=atol)
        assert_same_gradient(ours.gradients[step], gradients[step], rtol)
    assert batch.metrics()["reward"] == pytest.approx(logs[0]["reward"])
    return logs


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


def test_metrics_do_not_depend_on_the_micro_batches(tiny_model, tmp_path):
    samples = random_samples()
    runs = []
    for tokens in (10_000, 40, 1):
        harness = Harness(tiny_model, tmp_path / str(tokens), LORA, steps=2, tokens=tokens, beta=0.1)
        runs.append(harness.run(Batch.of(as_sampled_by(nudge(harness.model), samples, noise=0.3), steps=2)))
    for run in runs[1:]:
        assert run.metrics[1] == pytest.approx(runs[0].metrics[1], rel=1e-3)
        assert_same_gradient(run.gradients[1], runs[0].gradients[1])
