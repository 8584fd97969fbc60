"""`pipeline.train`, on a Ray that the caller has started."""

import asyncio
import shutil
import statistics

import pytest
import ray
import torch
import yaml
from datasets import Dataset
from safetensors.torch import load_file

import pipeline
from tests.projects import assert_same_run, read_lines, untimed, weights

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.mark.slow
def test_two_learners_and_two_generators_match_one_of_each(project, tiny_model):
    # Three groups do not divide between two learners, and their micro-batches come out unequal.
    same = ["lora=null", "rollout.completions_per_step=12", "learners.micro_batch_tokens=60", "generators.chunk_size=4"]
    same += [
        "trl={num_generations: 4, max_completion_length: 8, max_steps: 4, num_iterations: 2, beta: 0.1, optim: sgd}"
    ]
    same += ["trl.learning_rate=0.05", "trl.loss_type=grpo", "rewards.0.fn=picky.py:letters"]
    (project / "picky.py").write_text(
        "import mine\ndef letters(completions, completion_ids):\n"
        "    assert all(ids[0] % 4 for ids in completion_ids)\n    return mine.letters(completions)"
    )
    one = pipeline.train("config.yaml", [*same, "output_dir=one"])
    two = pipeline.train("config.yaml", [*same, "output_dir=two", "learners.count=2", "generators.count=2"])

    lines = read_lines(one / "metrics.jsonl")
    assert all(line["reward_failures/letters"] for line in lines[1:])
    assert lines[2]["clip_ratio/region_mean"] > 0
    for ours, expected in zip(read_lines(two / "metrics.jsonl"), lines, strict=True):
        assert untimed(ours) == pytest.approx(untimed(expected), rel=1e-3, abs=1e-4)
    start = load_file(tiny_model / "model.safetensors")
    moved_one, moved_two = (
        torch.cat([(w[name] - start[name]).flatten() for name in start]) for w in map(weights, (one, two))
    )
    assert (moved_two - moved_one).norm() < 1e-4 * moved_one.norm()

    every_cpu = ray.remote(num_cpus=ray.cluster_resources()["CPU"])(lambda: "free")
    assert ray.get(every_cpu.remote(), timeout=30) == "free"


def test_sampling_and_loss_options_work_together_and_resume_exactly(project, tiny_model):
    options = ["lora=null", "freeze=[model.layers.0]", "trl.learning_rate=1e-3", "trl.save_steps=2", "trl.beta=0.1"]
    options += ["trl.top_p=0.9", "trl.min_p=0.05", "trl.generation_kwargs={stop: [e, s], suppress_tokens: [9]}"]
    options += ["trl.use_adaptive_entropy=true", "trl.entropy_target=9", "trl.top_entropy_quantile=0.5"]
    options += ["trl.sync_ref_model=true", "trl.ref_model_sync_steps=1", "trl.mask_truncated_completions=true"]
    run = pipeline.train("config.yaml", options)
    for line in read_lines(run / "metrics.jsonl")[1:]:
        assert line["sampling/sampling_logp_difference/max"] < 1e-3
        assert line["entropy_coef"] == pytest.approx(0.005 * line["step"])
        assert 0 < line["completions/clipped_ratio"] < 1
    start, trained = load_file(tiny_model / "model.safetensors"), weights(run)
    assert all(torch.equal(start[name], trained[name]) == (".layers.0." in name) for name in start)
    assert not list((run / "model").glob("*.pt")) + list((run / "model").glob("entropy*"))

    again = shutil.copytree(run, project / "again", ignore=shutil.ignore_patterns("model", "checkpoint-4"))
    assert_same_run(pipeline.train("config.yaml", [*options, "output_dir=again"]), run, but="time")
    assert (again / "checkpoints/checkpoint-4/reference.pt").exists()


def test_it_learns_from_callables_and_a_dataset_while_the_stages_overlap(tmp_path, tiny_model):
    wanted = set(range(100, 200))
    config = {
        "model": tiny_model,
        "output_dir": tmp_path / "run",
        "data": {"train": Dataset.from_dict({"prompt": ["one", "two", "three"]}), "eval": [{"prompt": "four"}]},
        "rewards": [lambda completion_ids: [statistics.mean(i in wanted for i in ids) for ids in completion_ids]],
        "trl": {"max_completion_length": 6, "max_steps": 24, "learning_rate": 2e-3, "save_strategy": "no"},
        "rollout": {"max_staleness": 2},
    }

    async def as_in_a_notebook():
        return pipeline.train(config)

    run = asyncio.run(as_in_a_notebook())
    lines = read_lines(run / "metrics.jsonl")[1:]
    assert [line["staleness"] for line in lines] == [0, 1] + [2] * 22
    assert lines[0]["sampling/sampling_logp_difference/max"] < 1e-3 < lines[2]["sampling/sampling_logp_difference/mean"]
    assert lines[0]["reward"] < 0.45
    assert lines[-1]["reward"] > 0.7
    assert not any((run / "checkpoints").iterdir())
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["train"]["path"] == "<Dataset>"
    assert pipeline.train(config) == run  # finished, so it returns at once
