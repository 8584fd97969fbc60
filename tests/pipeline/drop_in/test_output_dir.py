"""A script's `output_dir` in an object store, and under `ray job submit`."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load
from transformers import AutoModelForCausalLM, TrainerCallback

from actors.runtime.storage import listing, locate
from pipeline import GRPOConfig, GRPOTrainer
from pipeline.config.ray_job import located
from tests.stored_runs import gcs_server
from tests.tiny import nudge


def letters(completions):
    return [sum(map(ord, completion)) % 7 for completion in completions]


@pytest.mark.slow
def test_a_script_trains_resumes_elsewhere_and_starts_again_at_a_uri(tiny_model, tmp_path, in_process, monkeypatch):
    def train(machine, steps, resume=None):
        """The base is changed in memory, so the run needs its copy of that too."""
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / machine))
        model = nudge(AutoModelForCausalLM.from_pretrained(tiny_model))
        args = GRPOConfig(uri, max_steps=steps, max_completion_length=4, logging_steps=1, save_steps=1)
        args.lr_scheduler_type = "constant"
        trainer = GRPOTrainer(model, letters, args, [{"prompt": "one"}], peft_config=LoraConfig(r=2))
        trainer.add_callback(TrainerCallback())
        trainer.save_metrics("train", trainer.train(resume).metrics)
        return trainer

    def adapter(folder):
        return load((folder / "adapter_model.safetensors").read_bytes())

    (tmp_path / "script").mkdir()
    monkeypatch.chdir(tmp_path / "script")
    with gcs_server() as new_uri:
        run = locate(uri := new_uri())
        first = train("one", 1)
        (tmp_path / "one").rename(tmp_path / "gone")
        second = train("other", 2, resume=True)
        assert second.state.log_history[0] == first.state.log_history[0]
        assert second.state.num_input_tokens_seen > first.state.num_input_tokens_seen > 0
        assert "earlier" not in listing(run)
        second.save_model()
        second.create_model_card()
        base = json.loads((run / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        assert base.startswith(str(tmp_path / "other"))
        trained = get_peft_model_state_dict(second.model, save_embedding_layers=False)
        for folder in (run, run / "model", run / "checkpoints/checkpoint-2"):
            torch.testing.assert_close(adapter(folder), trained, rtol=0, atol=0)
        assert json.loads((run / "trainer_state.json").read_bytes())["global_step"] == 2
        assert {"README.md", "train_results.json", "all_results.json"} <= listing(run).keys()

        train("other", 2, resume=str(run / "checkpoint-1"))
        for folder in (run / "model", run / "earlier/1/model"):
            torch.testing.assert_close(adapter(folder), trained, rtol=0, atol=0)
    assert not list((tmp_path / "script").iterdir())


def test_only_what_would_vanish_with_a_job_goes_under_the_output_root(tmp_path, monkeypatch):
    monkeypatch.setenv("GRPO_OUTPUT_ROOT", "s3://bucket/root")
    monkeypatch.chdir(tmp_path)
    assert located("outputs/a") == tmp_path / "outputs/a"
    (job := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(job)
    assert str(located("outputs/a")) == "s3://bucket/root/outputs/a"
    with pytest.raises(ValueError, match=r"output_dir.*s3://"):
        located("ftp://host/a")
