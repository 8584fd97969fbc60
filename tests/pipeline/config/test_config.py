import dataclasses
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from trl import GRPOConfig

from actors.errors import InputError
from pipeline.config import yaml_text
from pipeline.config.load import load_config
from pipeline.config.schema import TrlConfig

MINIMAL = {"model": "a/b", "data": {"train": "c/d"}, "rewards": ["correctness"]}
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.just("1e3")
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3)
)


def load(*overrides, **sections):
    return load_config(MINIMAL | sections, overrides)


def test_three_keys_are_enough():
    config = load()
    assert (config.lora, config.completions_per_step, config.rewards[0].name) == (None, 32, "correctness")
    assert load("trl.num_generations=6").completions_per_step == 36


@pytest.mark.parametrize("section", ["trl", "rollout", "generators", "learners", "coordinator", "health"])
def test_a_section_that_is_left_empty_has_its_defaults(section):
    assert load(**{section: None}).plain() == load().plain()


def test_paths_are_relative_to_the_file_but_the_command_line_and_output_dir_to_the_working_folder(
    tmp_path, monkeypatch
):
    (tmp_path / "project/local-model").mkdir(parents=True)
    text = "model: local-model\noutput_dir: out\ndata: {train: a.csv, eval: b.csv}\nrewards: ['rewards:f', 'r.py:g']"
    (tmp_path / "project/rewards.py").touch()
    (tmp_path / "project/config.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    config = load_config("project/config.yaml", ["data.eval=c.csv", "rewards.1.fn=s.py:g"])
    found = [config.model, config.output_dir, config.data.train.path, config.data.eval.path]
    found += [reward.fn for reward in config.rewards]
    expected = ["project/local-model", "out", "project/a.csv", "c.csv", "project/rewards.py:f", "s.py:g"]
    assert list(map(Path, found)) == [tmp_path / path for path in expected]


def test_the_paths_among_a_built_ins_options_are_relative_to_the_file(tmp_path):
    (tmp_path / "local").mkdir()
    panel = [{"model": "local"}, {"model": "a/b"}, {"model": "/served/there", "base_url": "http://localhost"}]
    rewards = [
        {
            "fn": "adaptive",
            "args": {"reward": "judge", "args": {"rubric_file": "r.txt", "cache": False, "judges": panel}},
        },
        {"fn": "adaptive", "args": {"reward": "mine.py:f", "args": {"schema": "as typed"}}},
        {"fn": "reward_model", "args": {"model": ["local", "a/b"]}},
        {"fn": "json_format", "args": {"schema": "s.json"}},
    ]
    (tmp_path / "config.yaml").write_text(yaml_text.dump(MINIMAL | {"rewards": rewards}))
    judge, mine, models, schema = (reward.args for reward in load_config(tmp_path / "config.yaml").rewards)
    assert judge["args"] == {
        "rubric_file": f"{tmp_path}/r.txt",
        "cache": False,
        "judges": [{"model": f"{tmp_path}/local"}, *panel[1:]],
    }
    assert mine == {"reward": f"{tmp_path}/mine.py:f", "args": {"schema": "as typed"}}
    assert (models["model"], schema["schema"]) == ([f"{tmp_path}/local", "a/b"], f"{tmp_path}/s.json")


def test_overrides_read_numbers_lists_and_plain_text():
    config = load(
        "trl.learning_rate=2e-4",
        "lora.target_modules=[q_proj, v_proj]",
        "rewards.0.weight=-1",
        "data.train.split=dev",
        "data.system_prompt=Format: #### x=1",
        "trl.save_strategy=no",
    )
    assert (config.trl.learning_rate, config.lora.target_modules) == (2e-4, ["q_proj", "v_proj"])
    assert (config.rewards[0].weight, config.data.train.path, config.data.train.split) == (-1, "c/d", "dev")
    assert (config.data.system_prompt, config.trl.save_strategy) == ("Format: #### x=1", "no")
    assert load("lora=null", lora={"r": 4}).lora is None


def test_the_callers_mapping_is_not_changed():
    values = MINIMAL | {"trl": {"warmup_ratio": 0.1}}
    load_config(values, ["data.prompt_column=q"])
    assert values == {
        "model": "a/b",
        "data": {"train": "c/d"},
        "rewards": ["correctness"],
        "trl": {"warmup_ratio": 0.1},
    }


def test_the_resolved_config_loads_as_itself():
    config = load("lora.r=4", "lora.use_rslora=true", "trl.report_to=[wandb]", "data.system_prompt='1e3'")
    assert load_config(yaml_text.parse(yaml_text.dump(config.plain()), "")).plain() == config.plain()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("modle=x", "modle: unknown key. Did you mean 'model'"),
        ("trl.learning_rat=1", "trl.learning_rat: unknown key. Did you mean 'learning_rate'"),
        ("rollout.max_stalenes=1", "rollout.max_stalenes: unknown key. Did you mean 'max_staleness'"),
        ("rewards.0.wieght=1", "rewards.0.wieght: unknown key. Did you mean 'weight'"),
        ("trl.beta=high", "trl.beta: should be a valid number.*'high'"),
        ("trl.beta=true", "trl.beta: cannot be true"),
        ("trl.beta=.nan", "trl.beta: should be a finite number"),
        ("trl.max_steps=0", "trl.max_steps: should be 1 or more"),
        ("trl.temperature=0", "trl.temperature: should be greater than 0"),
        ("trl.num_generations=1", "trl.num_generations: should be greater than or equal to 2"),
        ("trl.report_to=[wandb, mlflo]", "trl.report_to: 'mlflo' is not a tracker. Did you mean 'mlflow'"),
        ("trl=5", "trl: should be a section"),
        ("generators.engine=sglang", "generators.engine: should be 'auto', 'vllm' or 'transformers'"),
        ("generators.vllm_args.logprobs_mode=raw", "logprobs_mode cannot be changed"),
        ("rewards.0.only_if=corectness", "only_if names 'corectness', which is no reward here. Did you mean"),
        ("rewards=[{fn: length, only_if: regex}, {fn: regex, only_if: length}]", "wait for itself"),
        ("rewards=[{fn: length, only_if: regex}, {fn: regex, eval_only: true}]", "its only_if cannot be eval_only"),
        ("rewards.0={fn: regex, eval_only: true, weight: 2}", "has no weight"),
        ("rewards=[length, {fn: regex, only_if: length, weight: -1}]", "highest score. Give that in clip"),
        ("rewards.0={fn: adaptive, stateful: true}", "cannot wrap a stateful reward"),
        ("rewards.0.clip=1", "rewards.0.clip: should be .lowest, highest."),
        ("rewards.0.clip=[1, 0]", "the lowest below the highest"),
        ("reward_pool.cpus_per_worker=1.5", "a fraction of one CPU, or a whole number"),
        ("rewards=[]", "rewards: List should have at least 1 item"),
        ("rewards.3.weight=1", "rewards is a list of 1"),
        ("data.train=null", "data.train"),
        ("output_dir=ftp://host/run", "or a URI such as s3://"),
        ("rollout.completions_per_step=30", "Set it to 24 or 32"),
        ("reward_pool={min_workers: 3, max_workers: 2}", "min_workers is above max_workers"),
        ("trl.model_init_kwargs.rope_theta=1", "trl.model_init_kwargs.rope_theta: unknown key"),
        ("trl.beta", "section.key=value"),
    ],
)
def test_bad_keys_and_values_are_named(override, message):
    with pytest.raises(InputError, match=message):
        load(override)


def test_trls_reward_weights_become_the_rewards_own():
    assert load(trl={"reward_weights": [3]}).rewards[0].weight == 3


def test_defaults_are_trls_except_those_in_the_docs():
    theirs = {field.name: field.default for field in dataclasses.fields(GRPOConfig)}
    different = {name for name, field in TrlConfig.model_fields.items() if field.default != theirs.get(name)}
    assert different == {
        *("vllm_importance_sampling_mode", "eval_strategy", "eval_on_start", "logging_steps", "log_completions"),
        *("model_init_kwargs", "generation_kwargs", "disable_tqdm", "project"),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nmodel: b", "line 2: 'model' is given twice"),
        ("a: [1", "line 1"),
        ("", "no keys"),
        ("- a", "no keys"),
    ],
)
def test_broken_yaml_is_named(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "config.yaml")


@given(VALUES)
def test_yaml_round_trips(value):
    assert yaml_text.parse(yaml_text.dump(value), "") == value


@given(
    st.sampled_from(
        [*MINIMAL, "lora", "trl", "output_dir", "data.train", "data.eval.path", "rewards.0", "rewards.0.args", "lora.r"]
        + [f"trl.{key}" for key in ("report_to", "model_init_kwargs", "reward_weights", "warmup_ratio", "vllm_dtype")]
    ),
    VALUES.map(lambda value: yaml_text.dump([value]).removeprefix("- ").strip()) | st.text(),
)
def test_any_override_loads_or_is_refused_in_words(key, text):
    try:
        assert load(f"{key}={text}").rewards
    except InputError as error:
        assert str(error).endswith((".", "?", "0"))


@pytest.mark.parametrize("name", ["quickstart", "gsm8k"])
def test_the_examples_load_without_notices(name, caplog):
    assert load_config(Path(__file__).parents[3] / f"examples/{name}.yaml").rewards[0].name == "correctness"
    assert not caplog.text
