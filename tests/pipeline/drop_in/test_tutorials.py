"""Scripts written for TRL and Unsloth, with only their import changed."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

from pipeline.cli import app
from tests.projects import read_lines, weights
from tests.tiny import make_family, make_tokenizer, save_in_4_bits

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.fixture
def run_script(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODEL", str(tiny_model))
    return lambda name: runpy.run_path(str(Path(__file__).parents[2] / "tutorials" / name), run_name="__main__")


def test_a_script_for_older_trl_trains_and_hears_of_each_translation(run_script, in_process, tiny_model, capsys):
    script, run = run_script("maths.py"), Path("outputs/maths")
    notices = capsys.readouterr().err
    for option in ("max_prompt_length", "warmup_ratio", "max_steps=null", "vllm_device", "use_vllm", "bf16"):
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


@torch.no_grad()
def logits(model):
    return model(torch.tensor([[5, 6, 7, 8]])).logits


@pytest.mark.slow
def test_a_4_bit_model_trains_on_a_thinking_reward_that_reads_the_ids(run_script, in_process):
    script, run = run_script("thinking.py"), Path("thinking")
    assert len(script["seen"]) == 16
    for ids, (message,) in script["seen"]:
        assert script["tokenizer"].decode(ids, skip_special_tokens=True) == message["content"]
    assert script["trainer"].model.is_quantized
    assert all(tensor.any() for tensor in weights(run).values())
    torch.testing.assert_close(load_file(run / "adapter_model.safetensors"), weights(run), rtol=0, atol=0)


@pytest.mark.slow
def test_two_trainers_share_a_model_and_a_reward_that_a_callback_adjusts(run_script, in_process, capsys):
    script = run_script("two_stages.py")
    assert capsys.readouterr().err.count("trainer.beta") == 1
    (one, two, _), (three, _) = (script[name].state.log_history for name in ("first", "second"))
    assert [entry["reward"] for entry in (one, two, three)] == [0.5, 1, 3 * 2]

    state = script["reward"].states[1]
    records = read_lines(Path("first/completions/train-000001.jsonl"))
    tokens = sum(record["tokens"] + len(script["tokenizer"](record["prompt"])["input_ids"]) for record in records)
    assert state["num_input_tokens_seen"] == one["num_tokens"] == tokens < two["num_tokens"]
    assert state["log_history"] == [one]
    expected = {"global_step": 1, "max_steps": 2, "epoch": 0.5, "save_steps": 7, "train_batch_size": 8}
    assert state.items() >= expected.items()

    for name, tensor in weights(Path("second")).items():
        assert 0 < (tensor - script["after_first"][name]).abs().max() < 2e-5
    merged = AutoModelForCausalLM.from_pretrained("merged")
    trained = AutoPeftModelForCausalLM.from_pretrained("second/model")
    torch.testing.assert_close(logits(merged), logits(trained), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_unsloth_script_trains_and_exports_a_model_that_was_saved_in_4_bits(
    run_script, in_process, tiny_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MODEL", str(save_in_4_bits(tmp_path / "bnb-4bit", tiny_model)))
    script = run_script("unsloth_maths.py")
    assert "max_seq_length (48)" in capsys.readouterr().err
    assert all(tensor.any() for tensor in weights(Path("outputs")).values())
    torch.testing.assert_close(load_file("saved_lora/adapter_model.safetensors"), weights(Path("outputs")))
    assert script["before"] != script["after"]
    assert "<|im_start|>" in AutoTokenizer.from_pretrained("outputs/model").chat_template

    assert CliRunner().invoke(app, ["export", "outputs", "exported"]).exit_code == 0
    exported, merged = (load_file(f"{name}/model.safetensors") for name in ("exported", "merged"))
    torch.testing.assert_close(merged, {name: tensor.bfloat16() for name, tensor in exported.items()})


@pytest.mark.slow
def test_an_unsloth_script_goes_on_from_its_supervised_warm_up(run_script, in_process, capsys):
    script = run_script("unsloth_warm_up.py")
    assert "max_seq_length" not in capsys.readouterr().err
    for name, tensor in load_file("adapter/adapter_model.safetensors").items():
        assert script["warm"][name].any()
        assert 0 < (tensor - script["warm"][name]).abs().max() < 2e-5
    assert not list(Path("outputs").glob("starting_models/*/model.safetensors")), "the base is as it was"


@pytest.mark.slow
def test_an_unsloth_script_trains_the_text_part_of_a_model_by_running_code(run_script, in_process, monkeypatch):
    make_family("gemma3").save_pretrained("gemma")
    make_tokenizer().save_pretrained("gemma")
    monkeypatch.setenv("MODEL", "gemma")
    logs, _ = run_script("unsloth_game.py")["trainer"].state.log_history
    assert (logs["reward_failures/wins"], logs["reward_std"] > 0) == (0, True)
    for name, tensor in weights(Path("outputs")).items():
        assert re.search(r"language_model.*self_attn", name)
        assert tensor.any()
