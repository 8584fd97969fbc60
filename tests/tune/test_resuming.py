"""A sweep folder that is opened again: how its trials are ranked, what it refuses, and what it leaves alone."""

import json
import shutil

import pytest

from actors.errors import InputError
from pipeline.config import yaml_text
from pipeline.config.load import load_config
from tests.projects import read_lines, write_lines, write_project
from tests.sweeps import trials
from tune.definition.checks import read_sweep_spec
from tune.results.state import SweepState
from tune.sweep import sweep

SPACE = {"space": {"beta": [0, 0.1]}, "metric": "eval/rewards/letters"}
FAILS = object()


@pytest.fixture(autouse=True)
def two_trials(project, tiny_model):
    write_project(project, tiny_model, tune=SPACE)


def finished(*scores, base=(0, 0, 0), overrides=(), more=None):
    """A sweep whose trials ended with these scores by prompt. Only their run folders hold them, failures as null."""
    spec = read_sweep_spec("config.yaml", overrides)
    state = SweepState(spec)
    for number, (point, last) in enumerate(zip(spec.space.grid(), scores, strict=True)):
        trial_record = state.get_or_add(point)
        trial_record.status, folder, lines = "completed", spec.folder / trial_record.name, []
        (folder / "completions").mkdir(parents=True)
        config = spec.prepared(point, trial_record.name).config.plain()
        (folder / "config.yaml").write_text(yaml_text.dump(config | {"run": {"format_version": 1}}))
        for step, each in ((0, base), (4, last)):
            write_lines(folder / f"completions/eval-{step:06d}.jsonl", [record(*pair) for pair in enumerate(each)])
            known = [score for score in each if score not in (FAILS, None)]
            mean = sum(known) / len(known) if known else None
            lines.append({"step": step, "eval/reward": mean, "eval/rewards/letters": mean})
        lines[-1] |= more[number] if more else {}
        write_lines(folder / "metrics.jsonl", lines)
    state.write()
    return spec.folder


def record(position, score):
    failures = {"letters": "it raised"} if score is FAILS else {}
    rewards = {"letters": None if failures else score, "correctness": 0.0}
    return {"position": position, "row": f"eval.jsonl line {position + 1}", "rewards": rewards, "failures": failures}


def again(*overrides):
    printed = []
    sweep("config.yaml", overrides, printed.append)
    return printed[0]


def ranking(folder):
    return {row["trial"]: round(float(row["metric"]), 2) for row in trials(folder)}


@pytest.mark.parametrize(
    ("first", "second", "overrides", "expected"),
    [
        ([1, FAILS, FAILS], [1, 1, 0], [], [0.33, 0.67]),
        ([1, FAILS, FAILS], [1, 1, 0], ["tune.metric=eval/reward", "rewards.0.weight=3"], [1, 2]),
        ([1, None, None], [1, 1, 0], [], [0.33, 0.67]),
        ([FAILS, FAILS, FAILS], [-1, -2, -3], [], [-3, -2]),
        ([1, FAILS, FAILS], [1, 1, 4], ["tune.mode=min"], [3, 2]),
    ],
)
def test_no_trial_gains_by_the_prompts_that_it_leaves_unscored(first, second, overrides, expected):
    folder = finished(first, second, overrides=overrides)
    again(*overrides)
    assert list(ranking(folder).items()) == [("trial-002", expected[1]), ("trial-001", expected[0])]


def test_an_adaptive_weight_in_stored_scores_is_taken_out(project, tiny_model):
    adaptive = {"fn": "adaptive", "name": "letters", "args": {"reward": "correctness"}}
    write_project(project, tiny_model, tune=SPACE, rewards=[adaptive])
    weights = [{"eval/logged/letters/weight": weight} for weight in (4, 0.25)]
    folder = finished([4, 0, 0], [0.25] * 3, more=weights)
    again()
    assert list(ranking(folder).items()) == [("trial-002", 1), ("trial-001", 0.33)]


def test_training_rows_in_stored_scores_are_left_out(project):
    write_lines(project / "eval.jsonl", read_lines(project / "train.jsonl")[:2] + read_lines(project / "eval.jsonl"))
    folder = finished([1, 1, 1, 0, 0], [0, 0, 1, 1, 0], base=[0] * 5)
    again()
    assert list(ranking(folder).items()) == [("trial-002", 0.67), ("trial-001", 0.33)]


def test_a_sweep_on_training_prompts_says_so():
    folder = finished([1] * 8, [0] * 8, base=[0] * 8, overrides=["data.eval=train.jsonl"])
    assert "these figures are on training prompts" in again("data.eval=train.jsonl")
    assert "Held out" not in (folder / "report.html").read_text()


@pytest.mark.parametrize("pattern", ["trial-*/completions", "trial-*"])
def test_the_ranking_outlives_the_trials_files(pattern):
    folder = finished([1, 0, 0], [1, 1, 0])
    before = again(), trials(folder), (folder / "best.yaml").read_text()
    for each in folder.glob(pattern):
        shutil.rmtree(each)
    assert (again(), trials(folder), (folder / "best.yaml").read_text()) == before
    with pytest.raises(InputError, match=r"differs in: tune\.space"):
        again("tune.space.beta=[1]")


def test_trials_whose_scores_by_prompt_are_gone_rank_by_their_mean():
    folder = finished([1, 0, 0], [1, 1, 0])
    for each in folder.glob("trial-*/completions"):
        shutil.rmtree(each)
    again()
    assert list(ranking(folder).items()) == [("trial-002", 0.67), ("trial-001", 0.33)]
    assert load_config(folder / "best.yaml").trl.beta == 0.1


def test_there_is_no_best_yaml_if_all_ended_below_the_base_model():
    folder = finished([0, 0, 0], [1, 0, 0], base=[1, 1, 1])
    assert "No trial beat the base model" in again()
    assert not (folder / "best.yaml").exists()


@pytest.mark.parametrize("name", ["mine.py", "helper.py", "rubric.txt"])
def test_an_edit_to_a_rewards_file_is_refused_until_it_is_undone(project, tiny_model, name):
    judge = {"fn": "judge", "args": {"model": "m", "base_url": "http://127.0.0.1:1/v1", "rubric_file": "rubric.txt"}}
    write_project(project, tiny_model, tune=SPACE, rewards=["mine.py:letters", judge])
    (project / "helper.py").write_text("SCALE = 10\n")
    (project / "rubric.txt").write_text("Is it good?\n")
    (project / "mine.py").write_text("import helper\n" + (project / "mine.py").read_text())
    finished([1, 0, 0], [1, 1, 0])
    text = (project / name).read_text()
    (project / name).write_text(text + "SCALE = 5\n")
    with pytest.raises(InputError, match=f"file {name}, which was edited"):
        again()
    (project / name).write_text(text)
    assert "trial-002 leads" in again()


def test_a_sweep_without_digests_goes_by_its_trials_copies(project):
    folder = finished([1, 0, 0], [1, 1, 0])
    saved = json.loads((folder / "sweep.json").read_text())
    del saved["reward_digests"], saved["model_identity"]
    (folder / "sweep.json").write_text(json.dumps(saved))
    config = yaml_text.read(folder / "trial-001/config.yaml")
    config["run"]["files"] = {str(project / "mine.py"): "reward_files/mine.py"}
    (folder / "trial-001/config.yaml").write_text(yaml_text.dump(config))
    (folder / "trial-001/reward_files").mkdir()
    (folder / "trial-001/reward_files/mine.py").write_text("def letters(completions): ...")
    with pytest.raises(InputError, match=r"mine\.py, which was edited"):
        again()
    shutil.copy(project / "mine.py", folder / "trial-001/reward_files")
    assert "trial-002 leads" in again()


def test_other_held_out_answers_or_other_weights_are_refused(project, tiny_model):
    from transformers import AutoModelForCausalLM

    from tests.tiny import nudge

    model = shutil.copytree(tiny_model, project / "base")
    write_project(project, model, tune=SPACE)
    finished([1, 0, 0], [1, 1, 0])
    write_lines(project / "eval.jsonl", [row | {"answer": "0"} for row in read_lines(project / "eval.jsonl")])
    nudge(AutoModelForCausalLM.from_pretrained(tiny_model), 0.05).save_pretrained(model)
    with pytest.raises(InputError, match=r"the held-out prompts or their columns; the weights in \S*base"):
        again()


def test_what_the_user_made_in_the_folder_is_kept():
    folder = finished([1, 0, 0], [1, 1, 0])
    again()
    again()
    assert not list(folder.glob("best-edited-*"))
    edited = (folder / "best.yaml").read_text().replace("max_steps: 4", "max_steps: 400")
    (folder / "best.yaml").write_text(edited)
    again()
    assert [file.read_text() for file in folder.glob("best-edited-*")] == [edited]

    shutil.copytree(folder / "trial-001", folder / "trial-003")
    assert SweepState(read_sweep_spec("config.yaml", [])).get_or_add({"beta": 0}, 7, "trial-001").name == "trial-004"


def test_secrets_are_masked_in_all_its_files_and_it_still_resumes(project, tiny_model):
    space = {"rewards.keyed.args.password": ["quince-4471", "medlar-9902"]}
    keyed = {"fn": "mine.py:letters", "name": "keyed", "args": {"api_key": "damson-3318"}}
    rewards = [keyed, {"fn": "mine.py:letters", "name": "letters"}]
    write_project(project, tiny_model, tune=SPACE | {"space": space}, rewards=rewards)
    folder = finished([1, 0, 0], [1, 1, 0])
    texts = [again(), *(file.read_text() for file in folder.rglob("*") if file.is_file())]
    assert not any(word in text for word in ("quince", "medlar", "damson") for text in texts)
    trials = SweepState(read_sweep_spec("config.yaml", [])).trials
    assert [[*trial_record.values.values()] for trial_record in trials] == [["quince-4471"], ["medlar-9902"]]

    with pytest.raises(InputError, match=r"rewards\.0\.args\.api_key and rewards\.0\.args\.password"):
        load_config(folder / "best.yaml")
    given = ["rewards.0.args.api_key=damson-3318", "rewards.0.args.password=medlar-9902"]
    assert load_config(folder / "best.yaml", given).trl.max_steps == 4
