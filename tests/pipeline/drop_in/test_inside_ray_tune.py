"""A trainer in a trial of the user's own Ray Tune."""

from functools import partial
from pathlib import Path

import pytest
import ray
from ray import tune

from pipeline.cluster.connect import ray_cluster

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.mark.long
def test_a_trial_that_holds_every_cpu_trains_and_reports(tiny_model, tmp_path):
    def trial(config):
        from transformers import TrainerCallback

        from pipeline import GRPOConfig, GRPOTrainer
        from rewards import length

        class Report(TrainerCallback):
            def on_log(self, args, state, control, logs, **kwargs):
                if "reward" in logs:
                    tune.report(logs)

        args = GRPOConfig(tmp_path / "run", max_steps=2, max_completion_length=4, logging_steps=1, **config)
        rewards = [lambda completions: [n % 2 for n in range(len(completions))], partial(length, max_tokens=2)]
        GRPOTrainer(tiny_model, rewards, args, [{"prompt": "one"}], callbacks=[Report()]).train()

    (result,) = tune.Tuner(
        tune.with_resources(trial, {"cpu": ray.cluster_resources()["CPU"]}),
        param_space={"learning_rate": tune.grid_search([1e-4])},
        run_config=tune.RunConfig(storage_path=str(tmp_path / "trials"), verbose=0),
    ).fit()
    assert result.error is None
    assert (result.metrics["training_iteration"], result.metrics["rewards/<lambda>/mean"]) == (2, 0.5)
    assert Path(tmp_path, "run/model/model.safetensors").is_file()
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_a_trial_that_reserves_gpus_is_refused(monkeypatch):
    monkeypatch.setattr("pipeline.cluster.connect._is_in_worker", lambda: True)
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [0])
    with pytest.raises(ValueError, match=r"max_gpus.*grpo-tune"), ray_cluster():
        pass
