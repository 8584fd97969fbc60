"""Stages, resampling and QLoRA, as far as they go without Ray."""

from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import InputError
from actors.scoring.calls import Failure
from actors.scoring.config import RewardConfig
from pipeline.config.load import load_config
from pipeline.config.schema import TrlConfig
from pipeline.inputs.prepare import prepare
from pipeline.inputs.reward_files import files_to_keep
from pipeline.inputs.schedule import Schedule, StageSpan, TrainingPosition
from pipeline.rollout.batch import ScoredRounds, is_flat, with_advantages
from pipeline.run_folder.folder import RunFolder
from pipeline.run_folder.resume import find_start
from tests.projects import write_lines
from tests.scored import scored_batch

IN_4_BITS = "trl.model_init_kwargs.quantization_config"


def staged(stages, *overrides):
    return load_config("config.yaml", [f"stages={stages}", *overrides])


def trained_on(config):
    return [{reward.name: reward.weight for reward in stage.trains_on(config.rewards)} for stage in config.stages]


def test_each_stage_starts_from_the_top_level(project):
    config = staged("[{steps: 1, rewards: [letters, integer]}, {steps: 1, weights: {correctness: 5}}, {}]")
    expected = [{"letters": 1, "integer": 1}, {"letters": 1, "correctness": 5}, {"letters": 1, "correctness": 2}]
    assert trained_on(config) == expected
    assert [reward.name for reward in config.all_rewards] == ["letters", "correctness", "integer"]


def test_other_args_make_another_reward_and_the_saved_config_means_the_same(project):
    short, long = ("{fn: length, args: {max_tokens: N}}".replace("N", n) for n in "48")
    config = staged(
        f"[{{steps: 1, rewards: [{short}]}}, {{steps: 1, rewards: [{long}, {{fn: integer, only_if: length}}], "
        f"weights: {{length: 3}}}}, {{rewards: [{short}], data: eval.jsonl}}]"
    )
    assert trained_on(config) == [{"length": 1}, {"length_2": 3, "integer": 1}, {"length": 1}]
    assert config.stages[1].rewards[1].only_if == "length_2"
    assert load_config(yaml.safe_load(yaml.safe_dump(config.plain()))).plain() == config.plain()


def test_paths_are_relative_to_the_config_and_a_moved_run_uses_its_copies(project, monkeypatch):
    (project / "more.py").write_text("def one(completions): return [1] * len(completions)")
    values = yaml.safe_load((project / "config.yaml").read_text())
    values["stages"] = [{"rewards": ["more.py:one"], "data": "eval.jsonl"}]
    (project / "config.yaml").write_text(yaml.safe_dump(values))
    (project / "elsewhere").mkdir()
    monkeypatch.chdir(project / "elsewhere")
    prepared = prepare(load_config("../config.yaml", ["stages.0.rewards.0.weight=2"]))
    assert len(prepared.stages[0].train) == 3

    folder, files = RunFolder(project / "run"), files_to_keep(prepared.rewards, prepared.config.search_path)
    record = prepared.config.plain() | {"run": find_start(folder, prepared).record()}
    with folder.locked(), folder.attempt(record, TrainingPosition(), files):
        (project / "more.py").unlink()
    assert load_config(project / "run").stages[0].rewards[0].fn == f"{project}/run/reward_files/more.py:one"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stages=[{}, {}]"], "stages.0, only the last stage"),
        (["stages=[{steps: 3}, {}]", "trl.num_iterations=2"], "multiple of trl.num_iterations"),
        (["stages=[{weights: {leters: 1}}]"], "'leters'.*letters"),
        (["stages=[{weights: {letters: 0, correctness: 0}}]"], "every weight is 0"),
        (["stages=[{rewards: [{fn: integer, name: letters}]}]"], "Rename"),
        (["stages=[{rewards: [{fn: integer, only_if: letters}]}]"], "only_if names 'letters'"),
        (["stages=[{rewards: [{fn: integer, eval_only: true}]}]"], "eval_only"),
        (["stages=[{learning_rate: 1}]"], "stages.0.learning_rate: unknown key"),
        (["stages=[{steps: 2}, {rewards: [gone.py:f]}]"], "stages.1: reward .*gone.py"),
        (["stages=[{steps: 2}, {data: gone.jsonl}]"], "stages.1.data: .*gone.jsonl"),
        (["stages=[{steps: 2}, {data: bare.jsonl}]"], "stages.1: reward 'correctness'.*answer"),
        ([f"{IN_4_BITS}.load_in_4bit=true", "lora=null"], "Add a lora section"),
        ([f"{IN_4_BITS}.load_in_4bit=true", "learners.strategy=fsdp"], "cannot shard weights in 4 bits"),
        ([f"{IN_4_BITS}.load_in_8bit=true"], "only 4 bits"),
        ([f"{IN_4_BITS}.bnb_4bit_quant_type=nf4"], "needs load_in_4bit"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(project, overrides, message):
    write_lines(project / "bare.jsonl", [{"question": "one?"}])
    with pytest.raises(InputError, match=message):
        prepare(load_config("config.yaml", overrides))


def test_without_bitsandbytes_the_optimiser_is_translated_and_4_bits_are_refused(project, monkeypatch, caplog):
    for module in ("pipeline.config.schema", "actors.learning.checks"):
        monkeypatch.setattr(f"{module}.find_spec", lambda _: None)
    assert load_config("config.yaml", ["trl.optim=paged_adamw_8bit"]).trl.optim == "adamw_torch_fused"
    assert "bitsandbytes is not installed" in caplog.text
    with pytest.raises(InputError, match="extra 'qlora'"):
        prepare(load_config("config.yaml", [f"{IN_4_BITS}.load_in_4bit=true"]))


def test_a_resume_may_change_only_what_has_not_begun(project):
    def start(*overrides):
        prepared = prepare(staged("[{steps: 1}, {steps: 2, data: second.jsonl}, {}]", *overrides))
        return prepared, find_start(folder, prepared)

    write_lines(project / "second.jsonl", [{"question": "one?", "answer": "1"}])
    folder = RunFolder(project / "run")
    prepared, first = start()
    with folder.locked(), folder.attempt(prepared.config.plain() | {"run": first.record()}, TrainingPosition()):
        (folder.scratch / "checkpoint-2").mkdir()
        for name in ("model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json"):
            (folder.scratch / "checkpoint-2" / name).write_text("never read")
        folder.commit_checkpoint(TrainingPosition(2, 2, 8), keep=None)

    assert start("stages.1.steps=1", "stages.2={rewards: [integer], data: eval.jsonl}")[1].cursor.step == 2
    for change in ("stages.0.steps=2", "stages.1.weights.letters=2", "stages.0.rewards=[letters]"):
        with pytest.raises(InputError, match=f"differs in: {change.partition('=')[0]}"):
            start(change)
    write_lines(project / "second.jsonl", [{"question": "two?", "answer": "2"}])
    with pytest.raises(InputError, match=r"the prompts in stages\.1\.data"):
        start()


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 1)), min_size=1, max_size=5), st.integers(1, 3))
def test_stages_with_the_same_data_go_on_through_one_order(stages, iterations):
    trl, sizes = TrlConfig(num_generations=2, num_iterations=iterations), (5, 7)
    schedule = Schedule(trl, 5, 6, [StageSpan(batches * iterations, sizes[data], data) for batches, data in stages])
    plans, rows = schedule.batches(TrainingPosition()), ([], [])
    expected = [index for index, (batches, _) in enumerate(stages) for _ in range(batches)]
    assert [schedule.stage(batch.start.position) for batch in plans] == expected
    for position in range(plans[-1].end.position):
        data = stages[schedule.stage(position)][1]
        rows[data].append(schedule.row(position))
        assert schedule.redraw(position, 0)[0] < sizes[data]
    for size, seen in zip(sizes, rows, strict=True):
        assert seen == [Schedule(trl, size, 6).row(n) for n in range(len(seen))]
    assert schedule.epoch(plans[-1].end.position) == pytest.approx(len(rows[0]) / 5 + len(rows[1]) / 7)


@pytest.mark.parametrize(("last", "max_steps", "steps"), [(4, -1, 7), (None, -1, 3 + 15), (None, 9, 9), (4, 2, 2)])
def test_the_length_of_a_run(last, max_steps, steps):
    trl = TrlConfig(num_generations=2, max_steps=max_steps)
    assert Schedule(trl, 99, 4, [StageSpan(3, 99), StageSpan(last, 10, 1)]).max_steps == steps


def test_resampling_changes_what_is_trained_on_and_not_the_rewards_reported():
    rewards, trl = [RewardConfig(fn="length", name="r0")], TrlConfig()
    first = scored_batch([[[1.0, 1.0]], [[0.0, 0.0]], [[0.0, 2.0]]])
    second = scored_batch([[[5.0, 5.0]], [[8.0, 9.0]]]).groups
    third = [replace(second[0], results=scored_batch([[[7.0, 7.0]]]).groups[0].results)]
    batch = with_advantages(ScoredRounds([first.groups, second, third], rewards, {}, {}), trl)
    assert [record["reward"] for record in batch.records()] == [1, 1, 8, 9, 0, 2]
    counts = {"resample/groups": 3, "resample/replaced": 1, "resample/frac_zero_std": 1 / 3}
    assert batch.metrics() == first.metrics() | counts
    assert not is_flat(scored_batch([[[1.0, Failure("down")]]]).groups[0], rewards, trl)
