"""What users write in a sweep's config, and change before they resume it."""

import pytest

from actors.errors import InputError
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from tests.projects import write_lines, write_project
from tune.definition.checks import read_sweep_spec, warn_unused_keys
from tune.results.leaderboard import Leaderboard
from tune.results.outcome import Outcome
from tune.results.report import write_results
from tune.results.state import SweepState
from tune.results.sweep_file import TrialRecord


def spec(*overrides):
    return read_sweep_spec("config.yaml", overrides)


def best_yaml(sweep, point):
    outcome = Outcome(used=16, held_out={16: 0.5}, by_prompt={16: {0: 0.0, 1: 1.0}})
    board = Leaderboard.of([(TrialRecord("trial-001", point, status="completed"), outcome)], sweep.tune.metric, 1)
    write_results(sweep, SweepState(sweep), board)
    return sweep.folder / "best.yaml"


def test_the_command_line_replaces_a_dotted_key_of_the_space(project, tiny_model):
    write_project(project, tiny_model, tune={"space": {"lora.r": [2, 4], "lora.lora_alpha": [8], "beta": [0]}})
    space = spec("tune.space.lora.r=[16]", "tune.space.beta=[0.1]").space
    assert space.plain() == {"lora.r": [16], "lora.lora_alpha": [8], "beta": [0.1]}


def test_trls_own_output_dir_names_the_sweep_folder(project):
    config = project / "config.yaml"
    config.write_text(config.read_text().replace("output_dir: run\n", ""))
    assert spec().folder == project / "runs/config"
    sweep = spec("trl.output_dir=there", "tune.space.beta=[0]")
    assert sweep.prepared({"beta": 0}, "trial").config.output_dir == project / "there/trial"
    assert load_config(best_yaml(sweep, {"beta": 0})).output_dir == project / "there/best"


@pytest.mark.parametrize("sizes", ["[2, 8]", "[8, 2]"])
def test_without_max_steps_trials_sample_as_much_as_the_unswept_config(project, sizes):
    sweep = spec(f"tune.space.num_generations={sizes}", "trl.max_steps=-1")
    assert sweep.budget.total == 3 * 8 * 4  # epochs, prompts, and the file's num_generations


def test_the_shared_generators_have_room_for_the_rank_of_any_swept_pattern(project):
    assert spec("tune.space.lora.rank_pattern=[{q_proj: 2}, {q_proj: 32}]").widest.model.lora_rank == 32


def test_the_usual_space_can_be_searched_as_a_grid(project):
    assert spec("tune.search=grid").space.plain()["learning_rate"] == [1e-5, 1e-4, 1e-3]


@pytest.mark.parametrize(
    ("overrides", "notice"),
    [
        (["trl.learning_rate=1e-4"], "trl.learning_rate is swept"),
        (["tune.space.lora.lora_dropout=[0.0, 0.1]"], "all train alike"),
        (["trl.eval_steps=50", "tune.early_stopping=asha"], "No trial can be stopped early"),
        (["tune.early_stopping=off", "tune.reduction_factor=3"], "tune.reduction_factor does not apply"),
        (["tune.leaders=3", "tune.early_stopping=none"], "tune.leaders does not apply"),
        (["trl.save_strategy=no"], "the trials save"),
        (["tune.leaders=3", "tune.seeds=2", "trl.eval_steps=2", "tune.reduction_factor=3"], None),
    ],
)
def test_a_key_without_effect_is_pointed_out(project, caplog, overrides, notice):
    sweep = spec(*overrides)
    caplog.clear()
    warn_unused_keys(sweep, overrides)
    assert [notice in message for message in caplog.messages] == ([True] if notice else [])


def test_best_yaml_finds_a_reward_module_that_is_beside_the_sweeps_config(project, tiny_model, monkeypatch):
    write_project(project, tiny_model, rewards=["mine.letters", "correctness"])
    best = best_yaml(spec("tune.space.beta=[0]"), {"beta": 0})
    assert "{}" not in best.read_text()
    (project / "elsewhere").mkdir()
    monkeypatch.chdir(project / "elsewhere")
    assert [reward.name for reward in prepare(load_config(best)).rewards] == ["letters", "correctness"]


def test_trials_that_never_began_are_planned_anew(project):
    sweep = spec("tune.space.beta=[0, 1, 2]")
    state = SweepState(sweep)
    for beta, status in enumerate(["completed", "pending", "pending"]):
        state.get_or_add({"beta": beta}).status = status
    state.write()
    resumed = SweepState(sweep)
    assert [resumed.get_or_add({"beta": beta}).name for beta in (2, 0.0)] == ["trial-002", "trial-001"]
    assert len(resumed.trials) == 2


def test_another_sweep_never_inherits_evaluations_that_have_no_checkpoint(project):
    sweep = spec("tune.space.beta=[0]")
    state = SweepState(sweep)
    state.get_or_add({"beta": 0}).status = "running"
    state.write()
    trial = project / "run/trial-001"
    trial.mkdir()
    (trial / "config.yaml").write_text("{trl: {num_iterations: 1}, rollout: {completions_per_step: 16}}")
    write_lines(trial / "metrics.jsonl", [{"step": 0, "eval/reward": 0.1}])
    assert SweepState(spec("tune.space.beta=[1]")).trials == []
    write_lines(trial / "metrics.jsonl", [{"step": 0, "eval/reward": 0.1}, {"step": 1, "eval/reward": 0.9}])
    with pytest.raises(InputError, match="holds a sweep that differs"):
        SweepState(spec("tune.space.beta=[1]"))
