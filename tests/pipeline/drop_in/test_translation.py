"""What a trainer makes of a script, before anything trains."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl.trainer.utils import RepeatSampler

from pipeline import GRPOConfig, GRPOTrainer
from pipeline.drop_in.arguments import run_length
from pipeline.drop_in.output_dir import find_checkpoint, prepare_output_dir
from pipeline.drop_in.to_config import ScriptInputs
from pipeline.drop_in.user_model import UserModel
from tests.tiny import make_model, make_tokenizer, nudge

ROWS = [{"prompt": "one"}] * 10


def length(completions):
    return [len(completion) for completion in completions]


def config_of(args, model, peft_config=None, quantization_config=None):
    user_model = UserModel(model, args, peft_config, quantization_config)
    return ScriptInputs(args, [{"fn": length}], ROWS, ROWS).config(user_model.sections())


def for_workers(model, folder, tokenizer=None, peft_config=None):
    user_model = UserModel(model, GRPOConfig(), peft_config, None)
    return user_model.for_workers(tokenizer or make_tokenizer(), folder)["model"]


def logits(model):
    return model.eval()(torch.tensor([[5, 6, 7]])).logits


def test_importing_the_package_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, pipeline; assert 'torch' not in sys.modules"], check=True)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(2, 4), st.integers(1, 3), st.integers(12, 40))
def test_an_epoch_has_as_many_steps_as_in_trl(groups, accumulation, generations, iterations, prompts):
    args = GRPOConfig(num_train_epochs=2, num_generations=generations, num_iterations=iterations)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = groups * generations, accumulation
    sampler = RepeatSampler(range(prompts), generations, groups * accumulation, iterations)
    found = run_length(args, prompts)
    assert found.completions_per_step == groups * generations * accumulation
    assert found.max_steps * found.completions_per_step == 2 * len(list(sampler))


def test_the_defaults_are_those_of_trl_whichever_class_holds_them(tiny_model):
    for args in (GRPOConfig("out"), dataclasses.replace(GRPOConfig("out")), trl.GRPOConfig("out", use_cpu=True)):
        config = config_of(args, tiny_model)
        assert (config.completions_per_step, config.trl.max_steps, config.trl.logging_steps) == (8, 30, 10)
        assert (config.trl.eval_strategy, config.trl.num_generations_eval) == ("no", 8)


def test_options_reach_the_config(tiny_model):
    args = GRPOConfig(evaluation_strategy="epoch", warmup_ratio=0.1, top_k=None, overrides=["learners.count=2"])
    args.beta, args.per_device_train_batch_size = 0.5, 16
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    lora = LoraConfig(r=2, target_modules=["q_proj"], use_rslora=True)
    config = config_of(args, tiny_model, peft_config=lora, quantization_config=four_bits).plain()
    assert config["trl"].items() >= {"beta": 0.5, "warmup_steps": 0.1, "eval_steps": 5, "max_steps": 15}.items()
    assert config["lora"].items() >= {"r": 2, "target_modules": ["q_proj"], "use_rslora": True}.items()
    assert config["trl"]["model_init_kwargs"]["quantization_config"]["bnb_4bit_quant_type"] == "nf4"
    assert config["learners"]["count"] == 2


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"neftune_noise_alpha": 5}, {}, "neftune_noise_alpha"),
        ({"reward_weights": [1, 2]}, {}, "reward_weights has 2"),
        ({"reward_weights": [1]}, {"reward_weights": [2]}, "reward_weights.*GRPOTrainer"),
        ({"report_to": ["nowhere"]}, {}, "report_to 'nowhere'"),
        ({"model_init_kwargs": {"colour": "red"}}, {}, "colour"),
        ({}, {"rollout_func": length}, "rollout_func"),
        ({}, {"peft_config": PromptTuningConfig(num_virtual_tokens=2)}, "PromptTuningConfig"),
        ({}, {"train_dataset": Dataset.from_list(ROWS).to_iterable_dataset()}, "max_steps"),
        ({}, {"train_dataset": Dataset.from_dict({"prompt": ["a"], "image": ["b"]})}, "'image'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny_model, options, arguments, message):
    with pytest.raises(ValueError, match=message):
        GRPOTrainer(tiny_model, length, GRPOConfig(**options), **{"train_dataset": ROWS} | arguments)


def test_an_override_that_would_never_run_is_refused(tiny_model):
    class Mine(GRPOTrainer):
        def compute_loss(self, *args): ...

    with pytest.raises(ValueError, match=r"Mine\.compute_loss"):
        Mine(tiny_model, length)


def test_a_model_that_unsloth_patched_is_refused_but_not_one_that_it_uploaded(tmp_path):
    model = make_model(unsloth_version="2025.3")
    model.save_pretrained(tmp_path)
    uploaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    GRPOTrainer(uploaded, length, processing_class=make_tokenizer())
    attention = uploaded.model.layers[0].self_attn
    attention.__class__ = type("Attention", (type(attention),), {"__module__": "unsloth.models.llama"})
    for patched in (model, uploaded):
        with pytest.raises(ValueError, match=r"Unsloth.*QLoRA"):
            GRPOTrainer(patched, length)


def test_an_unchanged_model_is_not_copied(tiny_model, tmp_path):
    assert for_workers(tiny_model, tmp_path) == str(tiny_model)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16)
    assert for_workers(model, tmp_path) == str(tiny_model)
    adapter = Path(for_workers(model, tmp_path, peft_config=LoraConfig()))
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(tiny_model)


def test_workers_get_what_was_changed_in_memory(tiny_model, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "mine"
    assert AutoTokenizer.from_pretrained(for_workers(tiny_model, tmp_path, tokenizer)).chat_template == "mine"

    base = nudge(AutoModelForCausalLM.from_pretrained(tiny_model))
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(for_workers(base, tmp_path))), logits(base))
    expected = logits(adapted := nudge(get_peft_model(base, LoraConfig(), adapter_name="mine")))
    for model in (adapted, base):  # by now, the base holds the adapter's layers too
        assert torch.equal(logits(AutoPeftModelForCausalLM.from_pretrained(for_workers(model, tmp_path))), expected)


def test_a_fresh_start_keeps_the_earlier_run_and_the_scripts_files(tmp_path):
    for number in "12":
        (tmp_path / "config.yaml").write_text("run: {format_version: 1}")
        for name in ("metrics.jsonl", "warnings.jsonl", "report.html", "evaluation.json", "judge.sqlite"):
            (tmp_path / name).write_text(number)
        (tmp_path / "notes.txt").touch()
        prepare_output_dir(tmp_path, None)
    assert [path.read_text() for path in sorted(tmp_path.rglob("metrics.jsonl"))] == ["1", "2"]
    assert {path.name for path in tmp_path.iterdir()} == {"earlier", "notes.txt"}
    with pytest.raises(ValueError, match="holds no checkpoint"):
        find_checkpoint(tmp_path, True)


@pytest.mark.parametrize("wanted", [None, True, False])
def test_completions_are_for_upload_only_if_the_script_says_so(tiny_model, wanted):
    args = GRPOConfig(report_to="wandb", **{} if wanted is None else {"log_completions": wanted})
    assert config_of(args, tiny_model).trl.log_completions is wanted
