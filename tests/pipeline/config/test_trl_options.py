"""TRL's options, as a config file and a script give them."""

import dataclasses
from pathlib import Path

import pytest
import trl

from actors.errors import InputError
from pipeline import GRPOConfig
from pipeline.config import trl_options
from pipeline.config.load import load_config
from pipeline.config.schema import TrlConfig
from pipeline.drop_in.to_config import ScriptInputs

ROWS = [{"prompt": "one"}] * 100
FIELDS = {field.name: field for field in dataclasses.fields(GRPOConfig) if field.name != "overrides"}
TABLES = [getattr(trl_options, name) for name in ("MOVED", "CONVERTED", "NOT_NEEDED", "FOR_SCRIPTS", "REFUSED")]
# Other options get a value from their default.
VALUES = {
    "accelerator_config": {"split_batches": True},
    "dataloader_prefetch_factor": None,  # transformers takes it only together with dataloader_num_workers
    "debug": "underflow_overflow",
    "evaluation_strategy": "steps",
    "hub_strategy": "end",
    "include_for_metrics": ["loss"],
    "logging_strategy": "no",
    "no_cuda": True,
    "resume_from_checkpoint": True,
    "reward_weights": [2.0],
    "vllm_dtype": "float32",
    "vllm_gpu_memory_utilization": 0.5,
    "vllm_importance_sampling_cap": 2.0,
    "vllm_sampling_params": {"temperature": 0.5},
    "warmup_ratio": 0.1,
}


def from_file(overrides=(), **options):
    values = {"model": "a/b", "data": {"train": "c/d", "eval": "c/e"}, "rewards": ["correctness"], "trl": options}
    return load_config(values, overrides)


def from_script(overrides=(), **options):
    script = ScriptInputs(GRPOConfig(**options, overrides=list(overrides)), [{"fn": "correctness"}], ROWS, ROWS)
    return script.config({"model": "a/b", "lora": None, "model_init_kwargs": {}})


either = pytest.mark.parametrize("load", [from_file, from_script])


def other_value(name):
    field = FIELDS[name]
    if name in VALUES:
        return VALUES[name]
    if isinstance(field.default, bool) or (field.default is None and str(field.type).startswith("bool")):
        return not field.default
    if isinstance(field.default, int | float) or "int" in str(field.type):
        return field.default + 8 if isinstance(field.default, int | float) else 16
    return "other"


def test_each_option_of_the_installed_trl_is_in_exactly_one_table():
    """If this fails after an upgrade of TRL, decide what the new option means here."""
    places = {name: sum(name in table for table in (TrlConfig.model_fields, *TABLES)) for name in FIELDS}
    assert {name: count for name, count in places.items() if count != 1} == {}
    assert {name for table in TABLES for name in table} - set(FIELDS) == set()
    assert len([field for field in dataclasses.fields(trl.GRPOConfig) if field.name in trl_options.REFUSED]) <= 10


@pytest.mark.parametrize("name", [name for name in FIELDS if name not in TrlConfig.model_fields])
def test_an_option_that_is_not_honoured_as_it_is_gets_a_notice_or_an_error(name, caplog):
    options = {name: other_value(name)}
    if name in trl_options.REFUSED:
        for load in (from_file,) if name == "hub_token" else (from_file, from_script):
            with pytest.raises(InputError, match=f"trl.{name} is not supported"):
                load(**options)
        return
    from_file(**options)
    notices = list(caplog.messages)
    is_so_anyway = options[name] is None or name in ("disable_dropout", "do_train", "enable_jit_checkpoint")
    assert is_so_anyway or f"trl.{name}" in caplog.text
    caplog.clear()
    from_script(**options)
    by_the_script = {*trl_options.FOR_SCRIPTS, *trl_options.BATCH_SIZE, "output_dir", "reward_weights"}
    if name not in {*by_the_script, "evaluation_strategy", "do_eval", "dataloader_pin_memory"}:
        assert caplog.messages == notices


def test_an_option_that_a_later_trl_adds_is_refused(monkeypatch):
    later = dataclasses.make_dataclass("GRPOConfig", [("dataloader_colour", str, "red")], bases=(trl.GRPOConfig,))
    monkeypatch.setattr(trl, "GRPOConfig", later)
    assert from_file(dataloader_colour="red") == from_file()
    with pytest.raises(InputError, match="dataloader_colour is not supported"):
        from_file(dataloader_colour="blue")


@either
def test_old_and_moved_options_are_translated(load):
    config = load(max_prompt_length=99, warmup_ratio=0.1, vllm_gpu_memory_utilization=0.5, output_dir="/out")
    assert (config.data.max_prompt_tokens, config.trl.warmup_steps, config.output_dir) == (99, 0.1, Path("/out"))
    assert config.generators.gpu_memory_utilization == 0.5


@either
def test_other_spellings_are_translated(load, caplog):
    config = load(loss_type="bnpo", gradient_checkpointing_kwargs={"use_reentrant": True}, top_k=-1).trl
    assert (config.loss_type, config.gradient_checkpointing_kwargs) == ("dapo", {"use_reentrant": False})
    assert len(caplog.messages) == 2


@either
def test_null_is_kept_where_it_has_a_meaning(load, caplog):
    config = load(vllm_importance_sampling_clip_max=None, max_completion_length=None, top_k=None).trl
    assert (config.vllm_importance_sampling_clip_max, config.max_completion_length) == (None, 512)
    assert caplog.messages == ["trl.max_completion_length=null is read as 512."]


@either
@pytest.mark.parametrize(
    ("options", "size", "notice"),
    [
        ({"gradient_accumulation_steps": 6}, 24, None),
        ({"gradient_accumulation_steps": 3}, 16, "rounded up to 16"),
        ({"num_generations": 6}, 6, "rounded up to 6"),
        ({"gradient_accumulation_steps": 2, "steps_per_generation": 12}, 8, "steps_per_generation is not needed"),
        ({"gradient_accumulation_steps": 2, "generation_batch_size": 64}, 8, "generation_batch_size is not needed"),
    ],
)
def test_the_batch_size_is_that_of_one_device(load, options, size, notice, caplog):
    assert load(["learners.count=2"], per_device_train_batch_size=4, **options).completions_per_step == size
    assert notice in caplog.text if notice else "round" not in caplog.text


def test_a_file_has_no_batch_size_but_the_one_that_it_names():
    assert from_file(generation_batch_size=48).completions_per_step == 48
    with pytest.raises(InputError, match=r"make 24 completions a step.*completions_per_step is 32"):
        from_file(["rollout.completions_per_step=32"], per_device_train_batch_size=24)


@either
@pytest.mark.parametrize(
    ("options", "overrides", "strategy"),
    [
        ({"fsdp": "full_shard auto_wrap", "fsdp_config": "fsdp.json"}, [], "fsdp"),
        ({"fsdp": True}, [], "fsdp"),
        ({"fsdp": ["no_shard"]}, [], "ddp"),
        ({"fsdp": ""}, [], "auto"),
        ({"deepspeed": "zero3.json"}, [], "fsdp"),
        ({"deepspeed": "zero2.json", "optim": "paged_adamw_8bit"}, [], "ddp"),
        ({"deepspeed": "zero3.json", "optim": "adamw_torch"}, [], "fsdp"),
        ({"deepspeed": "zero3.json"}, ["learners.strategy=ddp"], "ddp"),
        ({"deepspeed": "zero2.json"}, ["trl.model_init_kwargs.quantization_config.load_in_4bit=true"], "ddp"),
    ],
)
def test_sharding_becomes_the_learners_strategy(load, options, overrides, strategy):
    assert load(overrides, **options).learners.strategy == strategy


@either
def test_use_cpu_keeps_the_run_off_gpus_unless_it_is_given_some(load):
    found = [load(use_cpu=True), load(no_cuda=True), load(use_cpu=False), load(["max_gpus=2"], use_cpu=True)]
    assert [config.max_gpus for config in found] == [0, 0, None, 2]


@either
def test_evaluation_can_be_delayed(load):
    assert load(eval_strategy="steps", eval_delay=20).trl.eval_delay == 20


def test_only_the_values_that_were_set_are_taken_from_vllms_sampling_params():
    kind = dataclasses.make_dataclass("SamplingParams", [("temperature", float, 1.0), ("max_tokens", int, 16)])
    config = from_script(vllm_sampling_params=kind(temperature=0.5), max_completion_length=99).trl
    assert (config.temperature, config.max_completion_length) == (0.5, 99)


@either
def test_the_sampling_params_of_unsloths_tutorials_are_honoured(load, caplog):
    params = {"min_p": 0.1, "top_p": 1.0, "top_k": -1, "seed": 1, "stop": ["</s>"], "include_stop_str_in_output": True}
    config = load(vllm_sampling_params=params, generation_kwargs={"logit_bias": {7: 2}}, top_k=50)
    options = config.trl.generation_kwargs
    assert (config.trl.min_p, config.trl.top_k, options.stop, options.logit_bias) == (0.1, 0, ("</s>",), {7: 2})
    assert "seed is not needed" in caplog.text
    assert TrlConfig(**config.plain()["trl"]) == config.trl


@either
def test_a_repetition_penalty_turns_the_correction_off_unless_that_is_asked_for(load):
    assert not load(repetition_penalty=1.1).trl.vllm_importance_sampling_correction
    asked = load(["trl.vllm_importance_sampling_correction=true"], repetition_penalty=1.1)
    assert asked.trl.vllm_importance_sampling_correction


def test_a_file_cannot_name_the_checkpoint_to_resume_from():
    with pytest.raises(InputError, match="cannot name a checkpoint"):
        from_file(resume_from_checkpoint="out/checkpoint-5")


def test_where_a_model_goes_is_left_to_the_workers(caplog):
    assert from_file(model_init_kwargs={"device_map": "auto"}).plain() == from_file().plain()
    assert "device_map is not needed" in caplog.text
