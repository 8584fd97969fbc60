"""A finished sweep that is given more values, trials or steps, up to the point where it would start Ray."""

import json
import logging
import shutil

import pytest

import tune.sweep
from actors.errors import InputError
from pipeline.inputs.schedule import TrainingPosition
from tests.projects import write_project
from tests.sweeps import trials
from tests.tune.test_resuming import SPACE, again, finished
from tune.definition.checks import read_sweep_spec
from tune.results.outcome import Outcome
from tune.results.report import rewrite_report
from tune.results.state import SweepState
from tune.trials.scheduler import Scheduler

CONSTANT = "trl.lr_scheduler_type=constant"
NONE = "tune.early_stopping=none"


class WouldTrainError(Exception):
    pass


@pytest.fixture
def jobs(project, tiny_model, monkeypatch, caplog):
    """Returns a function that gives the jobs which a command would begin with, and keeps what it would write."""
    write_project(project, tiny_model, tune=SPACE)
    caplog.set_level(logging.INFO, "grpo")

    def run_trials(spec, state, scheduler, *_):
        found = {}
        while job := scheduler.take(found):
            found[job.record.name] = (*job.record.values.values(), job.until)
        state.write()
        raise WouldTrainError(found)

    def first_jobs(*overrides):
        with pytest.raises(WouldTrainError) as stopped:
            again(*overrides)
        return stopped.value.args[0]

    monkeypatch.setattr(tune.sweep, "_run_trials", run_trials)
    return first_jobs


def with_checkpoints(*overrides):
    folder = finished([1, 0, 0], [1, 1, 0], overrides=overrides)
    again(*overrides)
    for trial in folder.glob("trial-*"):
        (trial / "checkpoints/checkpoint-4").mkdir(parents=True)
        (trial / "checkpoints/checkpoint-4/optimizer.pt").touch()
    return folder


def test_a_new_value_trains_only_the_new_trial(jobs):
    with_checkpoints()
    assert jobs("tune.space.beta=[0.2, 0, 0.1]") == {"trial-003": (0.2, 16)}


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_a_list_may_become_a_range_that_holds_it(jobs, search):
    with_checkpoints()
    found = jobs("tune.space.beta={uniform: [0, 1]}", "tune.trials=4", f"tune.search={search}")
    assert list(found) == ["trial-003", "trial-004"]


def test_a_new_key_keeps_the_trials_at_the_value_that_they_had(jobs, caplog):
    with_checkpoints(NONE)
    assert jobs("tune.space.lora.r=[2, 4]") == {"trial-003": (0, 2, 64), "trial-004": (0.1, 2, 64)}
    assert "trained with lora.r=4" in caplog.text
    assert len(jobs("tune.space.lora.r=[2, 4]", "tune.space.epsilon=[0.1, 0.3]")) == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("tune.space.beta=[0, 0.2]", r"tune.space.beta, which may grow but has to keep \[0, 0.1\]"),
        ("tune.space={epsilon: [0.1]}", "has lost beta"),
        ("tune.space.lora.use_rslora=[true]", "is not on record"),
        ("trl.max_steps=2", "Set trl.max_steps to 4 or more"),
    ],
)
def test_a_sweep_does_not_shrink(jobs, change, message):
    before = (with_checkpoints(CONSTANT) / "sweep.json").read_bytes()
    with pytest.raises(InputError, match=message):
        again(CONSTANT, change)
    assert read_sweep_spec("config.yaml", []).folder.joinpath("sweep.json").read_bytes() == before


@pytest.mark.parametrize(("keys", "expected"), [((), {"trial-002"}), (("tune.leaders=2",), {"trial-001", "trial-002"})])
def test_more_steps_take_the_leaders_further_at_a_constant_rate(jobs, keys, expected):
    with_checkpoints(CONSTANT)
    found = jobs(CONSTANT, "trl.max_steps=8", *keys)
    assert {name for name, (_, until) in found.items() if until == 128} == found.keys() == expected


@pytest.mark.parametrize("status", ["completed", "running"])
def test_a_leader_whose_checkpoint_is_gone_is_trained_anew(jobs, caplog, status):
    folder = with_checkpoints(CONSTANT)
    saved = json.loads((folder / "sweep.json").read_text())
    saved["trials"][1]["status"] = status
    (folder / "sweep.json").write_text(json.dumps(saved))
    (folder / "trial-002/model").mkdir()
    shutil.rmtree(folder / "trial-002/checkpoints")
    assert jobs(CONSTANT, "trl.max_steps=8") == {"trial-003": (0.1, 16)}
    assert "trial-002 has no checkpoint" in caplog.text


@pytest.mark.parametrize("keys", [(), (CONSTANT, "trl.warmup_steps=0.25")])
def test_more_steps_outdate_trials_whose_schedule_depends_on_the_length_until_that_is_undone(jobs, caplog, keys):
    folder = with_checkpoints(*keys)
    before = trials(folder)
    assert list(jobs(*keys, "trl.max_steps=8")) == ["trial-003", "trial-004"]
    assert "not the start of runs of 8 steps: trial-001, trial-002" in caplog.text
    assert "a schedule for 4 steps" in rewrite_report(folder).read_text()
    again(*keys)
    assert trials(folder) == before


def test_outdated_trials_leave_no_rungs_behind(jobs):
    def rungs(steps):
        return read_sweep_spec("config.yaml", [f"trl.max_steps={steps}"]).rungs

    fresh = {steps: rungs(steps) for steps in (4, 30)}
    with_checkpoints()
    assert rungs(30) == fresh[30]
    jobs("trl.max_steps=30")
    assert rungs(4) == fresh[4]


def test_new_values_that_no_trial_is_left_for_are_not_passed_over_in_silence(jobs, caplog):
    with_checkpoints()
    again("tune.space.beta=[0.1, 0]", "tune.trials=2")
    assert "has grown" not in caplog.text
    again("tune.space.beta={uniform: [0, 1]}", "tune.trials=2")
    assert "until tune.trials is above 2" in caplog.text


@pytest.mark.parametrize(
    "keys",
    [("tune.space.warmup_steps=[0, 8]",), ("trl.warmup_steps=4", "tune.space.rollout.completions_per_step=[16, 32]")],
)
def test_the_first_rung_lies_after_the_longest_warm_up(jobs, keys):
    assert read_sweep_spec("config.yaml", ["trl.max_steps=16", *keys]).rungs[0].at > 8 * 16


def test_the_learners_of_the_next_rung_are_kept_while_the_last_trial_of_this_one_trains(jobs):
    spec = read_sweep_spec("config.yaml", ["tune.space.beta={uniform: [0, 1]}", "tune.trials=16", "trl.max_steps=16"])
    state = SweepState(spec)
    records = [state.get_or_add({"beta": n / 16}) for n in range(16)]
    scheduler = Scheduler(spec, state)
    for record in records[1:]:
        scheduler.update(record, Outcome(held_out={spec.rungs[0].at: 0.5}))
    assert scheduler.work_left() == spec.rungs[1].places > 1


def test_no_batch_is_sampled_ahead_of_a_pause(jobs):
    spec = read_sweep_spec("config.yaml", ["trl.max_steps=6"])
    schedule = spec.prepared({"beta": 0}, "trial", until=spec.rungs[0].at).schedule
    assert [schedule.oldest_version(plan, 2) for plan in schedule.batches(TrainingPosition())] == [-2, -1, 2, 2, 2, 3]


def test_a_sweep_from_before_halving_goes_on_with_asha(jobs):
    file = with_checkpoints() / "sweep.json"
    assert read_sweep_spec("config.yaml", []).tune.early_stopping == "halving"
    saved = json.loads(file.read_text())
    del saved["early_stopping"], saved["rungs"]
    file.write_text(json.dumps(saved))
    assert read_sweep_spec("config.yaml", []).tune.early_stopping == "asha"
    assert read_sweep_spec("config.yaml", ["tune.early_stopping=halving"]).tune.early_stopping == "halving"


def test_the_report_is_written_again_from_the_folder_alone(jobs, project):
    folder = with_checkpoints()
    before = (folder / "report.html").read_text()
    for name in ("config.yaml", "mine.py", "eval.jsonl", "run/report.html"):
        (project / name).unlink()
    assert rewrite_report(folder).read_text() == before
    assert all(words in before for words in ("Which keys mattered", "upper edge", "In whole runs"))
