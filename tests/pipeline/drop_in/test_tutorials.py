"""Scripts written for TRL, with only their import changed."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.projects import read_lines, weights
from tests.tiny import make_tokenizer

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.fixture
def run_script(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODEL", str(tiny_model))
    return lambda name: runpy.run_path(str(Path(__file__).parents[2] / "tutorials" / name), run_name="__main__")


def test_a_script_for_older_trl_trains_and_hears_of_each_translation(run_script, in_process, tiny_model, capsys):
    script, run = run_script("maths.py"), Path("outputs/maths")
    notices = capsys.readouterr().err
    for option in ("max_prompt_length", "warmup_ratio", "max_steps=None", "vllm_device", "use_vllm", "bf16"):
        assert notices.count(option) == 1, option
    assert "reward_weights" in notices
    assert "rounded up to 8" in notices

    *steps, summary = script["trainer"].state.log_history
    assert [entry["step"] for entry in steps] == [1, 2, 3, 4]  # as in TRL, the ninth prompt fills no batch
    for entry in steps:
        assert entry["reward"] == pytest.approx(entry["rewards/correct/mean"] + entry["rewards/letters/mean"] / 2)
    assert summary["train_loss"] == script["result"].training_loss == pytest.approx(sum(e["loss"] for e in steps) / 4)

    trained = weights(run)
    assert all(tensor.any() for tensor in trained.values())
    torch.testing.assert_close(get_peft_model_state_dict(script["trainer"].model), trained, rtol=0, atol=0)
    torch.testing.assert_close(get_peft_model_state_dict(AutoPeftModelForCausalLM.from_pretrained(run)), trained)
    assert json.loads((run / "adapter_config.json").read_text())["base_model_name_or_path"] == str(tiny_model)
    assert "[assistant]" in AutoTokenizer.from_pretrained(run / "model").chat_template
    assert (
        yaml.safe_load((run / "config.yaml").read_text())["trl"]["model_init_kwargs"]["attn_implementation"] == "eager"
    )


@pytest.mark.slow
def test_a_notebook_trains_its_own_model_object_twice(run_script, capsys):
    """On real actors, which the script's model and tokenizer have to reach."""
    script, notices = run_script("notebook.py"), capsys.readouterr().err
    plain = re.findall(r"Prompts are plain text, as in TRL: (\d+ of \d+), from data\.(\w+)", notices)
    # The second trainer makes one step, so it reads two rows of its stream.
    assert plain == [("4 of 4", "train"), ("2 of 2", "eval"), ("2 of 2", "train")]
    assert "training prompts" not in notices
    assert "eval_on_training_prompts" not in script["scores"]
    assert script["stopper"].heard == [1, 2, 3, "end"]
    assert [entry["step"] for entry in script["first"].state.log_history if "eval_reward" in entry] == [2, 3]
    assert script["scores"]["eval_reward"] == pytest.approx(script["scores"]["eval_rewards/share/mean"])

    first, second = weights(Path("notebook/earlier/1")), weights(Path("notebook"))
    assert 0 < (first["model.norm.weight"] - 0.5).abs().max() < 0.01
    for name, tensor in second.items():
        assert torch.equal(script["after_first"][name], first[name])
        assert torch.equal(script["model"].state_dict()[name], tensor)
        assert 0 < (tensor - first[name]).abs().max() < 2e-5


@pytest.mark.slow
def test_a_recipe_resumes_from_the_checkpoint_that_it_finds(run_script, in_process, tiny_model, tmp_path, monkeypatch):
    AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1).save_pretrained(tmp_path / "taste")
    make_tokenizer().save_pretrained(tmp_path / "taste")
    monkeypatch.setenv("REWARD_MODEL", "taste")
    (before, _) = run_script("recipe.py")["trainer"].state.log_history
    monkeypatch.setenv("STEPS", "4")
    (kept, after, _), run = run_script("recipe.py")["trainer"].state.log_history, Path("runs/recipe")

    lines = read_lines(run / "metrics.jsonl")
    assert kept == before
    assert after["rewards/taste/mean"] == pytest.approx((lines[2]["rewards/taste"] + lines[3]["rewards/taste"]) / 2)
    assert not (run / "earlier").exists()
    assert list(run.glob("runs/*/events.out.tfevents.*"))
    assert "train_loss" in json.loads((run / "train_results.json").read_text())
    assert "tutorial" in (run / "README.md").read_text()


@pytest.mark.slow
def test_a_4_bit_adapter_goes_from_one_trainer_to_the_next(run_script, in_process, tiny_model):
    script = run_script("qlora.py")
    last = script["first"].state.log_history[1]
    assert last[f"rewards/{tiny_model.name}/std"] > 0
    assert script["summary"]["train/reward"] == last["reward"]
    assert script["second"].state.log_history[0]["kl"] == pytest.approx(0, abs=1e-9)

    first, second = weights(Path("first")), weights(Path("second"))
    torch.testing.assert_close(script["after_first"], first, rtol=0, atol=0)
    torch.testing.assert_close(load_file("second/adapter_model.safetensors"), second, rtol=0, atol=0)
    assert all(tensor.any() and 0 < (second[name] - tensor).abs().max() < 2e-5 for name, tensor in first.items())
