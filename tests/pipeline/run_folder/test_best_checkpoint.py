"""The best checkpoint is kept and becomes the model, whatever happens to the run on the way."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import pipeline
from actors.errors import InputError
from actors.runtime.storage import locate
from pipeline.commands.trained_run import open_run
from pipeline.config.best import BestRule, best_rule
from pipeline.config.load import load_config
from pipeline.events import Evaluated
from pipeline.run import prepare_to_resume, run_prepared
from pipeline.run_folder.best import read_choice
from pipeline.run_folder.checkpoint_files import step_of
from pipeline.run_folder.folder import RunFolder
from tests import commands
from tests.projects import snapshot, weights
from tests.recordings import config_for
from tests.stored_runs import WEIGHTS, record_steps, step_in

BEST = ["trl.load_best_model_at_end=true", "trl.eval_steps=1"]
SCORES = {1: 0.2, 2: 0.7, 3: 0.5, 4: 0.7}
PEAKS_AT_STEP_2 = """
def letters(completion_ids, trainer_state):
    return [ids[0] % 2 - 10 * abs(trainer_state.global_step - 2) for ids in completion_ids]
"""


def steps(folder):
    return [step_of(checkpoint.name) for checkpoint in folder.checkpoints()]


def opened(folder):
    with open_run(getattr(folder.path, "uri", str(folder.path))) as run:
        return step_in(run.weights), run.cursor.step


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        *((name, "eval/reward") for name in (None, "reward", "eval_reward", "eval/reward", "loss")),
        *((name, "eval/rewards/audit") for name in ("rewards/audit", "eval_rewards/audit/mean", "eval/rewards/audit")),
        ("eval_logged/hits", "eval/logged/hits"),
    ],
)
def test_the_metric_can_be_spelled_as_here_or_as_in_trl(name, metric):
    config = config_for(trl={"load_best_model_at_end": True, "metric_for_best_model": name})
    assert best_rule(config) == BestRule(metric, greater_is_better=True)


@pytest.mark.parametrize("name", ["eval/dev/rewards/audit", "eval_dev_rewards/audit/mean", "dev/rewards/audit"])
def test_the_metric_of_a_named_set_still_counts_when_another_set_changes(name):
    data = {"train": "train.jsonl", "eval": [{"path": "dev.jsonl"}, {"path": "test.jsonl"}]}
    rule = best_rule(config_for(data=data, trl={"metric_for_best_model": name}))
    lines = [{"eval/dev/rewards/audit": -n, "eval/dev/prompts_id": 7, "eval/prompts_id": n} for n in (1, 2)]
    assert rule.ranked(lines) == lines


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("trl.metric_for_best_model=rewards/leters", "'rewards/letters'"),
        ("trl.metric_for_best_model=kl", "'kl'"),
        ("trl.metric_for_best_model=reward_std", "'reward_std'"),
        ("data.eval=null", "data.eval"),
        ("trl.eval_strategy=no", "trl.eval_strategy"),
        ("trl.save_strategy=no", "trl.save_strategy"),
    ],
)
def test_options_that_could_find_no_best_are_refused_before_training(project, override, named):
    with pytest.raises(InputError, match=named):
        pipeline.train("config.yaml", [*BEST, override])
    assert not (project / "run").exists()


@given(st.lists(st.tuples(st.none() | st.integers(0, 3), st.integers(0, 1))), st.booleans())
def test_the_earliest_best_value_on_the_latest_prompts_wins(results, greater):
    lines = [{"step": n, "eval/reward": value, "eval/prompts_id": ids} for n, (value, ids) in enumerate(results)]
    known = [line for line in lines if line["eval/reward"] is not None]
    expected = []
    for line in (line for line in known if line["eval/prompts_id"] == known[-1]["eval/prompts_id"]):
        if not expected or (line["eval/reward"] - expected[0]["eval/reward"]) * (1 if greater else -1) > 0:
            expected = [line]
    assert BestRule("eval/reward", greater).ranked(lines)[:1] == expected


@pytest.mark.parametrize(
    ("limit", "interim", "kept"),
    [(1, (), [2, 5]), (2, (), [2, 5]), (3, (), [2, 4, 5]), ("null", (1, 2, 4), [2, 3, 5])],
)
def test_pruning_spares_the_best_and_the_last(project, limit, interim, kept):
    options = [*BEST, f"trl.save_total_limit={limit}", "trl.max_steps=5"]
    assert steps(record_steps(range(1, 6), *options, scores=SCORES, interim=interim)) == kept


def test_the_model_is_the_best_until_further_training_beats_it(output_dir):
    options = [output_dir, *BEST, "trl.save_total_limit=1"]
    folder = record_steps(SCORES, *options, scores=SCORES)
    record = json.loads((folder.model / "best_checkpoint.json").read_bytes())
    assert record.items() >= {"step": 2, "last_step": 4, "metric": "eval/reward", "value": 0.7}.items()
    assert (steps(folder), step_in(folder.model), opened(folder)) == ([2, 4], {2}, ({2}, 2))

    assert opened(record_steps([5], *options, "trl.max_steps=6", scores={5: 0.1}, export=False)) == ({5}, 5)
    assert opened(record_steps([6], *options, "trl.max_steps=6", scores={6: 0.1})) == ({2}, 2)
    folder = record_steps([7], *options, "trl.max_steps=7", scores={7: 0.8})
    assert (steps(folder), step_in(folder.model), opened(folder)) == ([7], {7}, ({7}, 7))


def test_a_finished_run_chooses_again_without_training(project):
    folder = record_steps(SCORES, scores=SCORES)
    for options, step in [(BEST, 2), ([*BEST, "trl.greater_is_better=false"], 1), ([], 4)]:
        pipeline.train("config.yaml", options)
        assert (opened(folder), bool(read_choice(folder.path))) == (({step}, step), bool(options))
        before = snapshot(folder.path)
        pipeline.train("config.yaml", options)
        assert snapshot(folder.path) == before


def test_choosing_again_deletes_nothing_so_that_it_can_be_undone(project):
    options, scores = [*BEST, "trl.save_total_limit=1"], SCORES | {4: 0.1}
    folder = record_steps(scores, *options, scores=scores)
    for greater, step in [("false", 4), ("true", 2)]:
        pipeline.train("config.yaml", [*options, f"trl.greater_is_better={greater}"])
        assert (steps(folder), opened(folder)) == ([2, 4], ({step}, step))


def test_a_run_that_was_killed_after_its_last_evaluation_is_pruned_when_it_is_run_again(project):
    options, scores = [*BEST, "trl.save_total_limit=1"], SCORES | {4: 0.9}
    folder = record_steps(scores, *options, scores=scores, export=False)
    assert steps(folder) == [2, 4]
    pipeline.train("config.yaml", options)
    assert (steps(folder), opened(folder)) == ([4], ({4}, 4))


def test_a_callback_may_be_the_only_one_to_ask_for_the_evaluations_that_decide_what_is_saved(project, caplog):
    prepare_to_resume(load_config("config.yaml", ["trl.save_strategy=best", "trl.eval_strategy=no"]))
    assert "unless a script's callback evaluates" in caplog.text


def test_a_best_that_only_the_model_still_holds_is_not_replaced_by_a_worse_one(project):
    folder = record_steps(SCORES, *BEST, scores=SCORES | {4: 0.6})
    shutil.rmtree(folder.path / "checkpoints/checkpoint-2")
    assert opened(record_steps([5], *BEST, "trl.max_steps=5", scores={5: 0.1})) == ({2}, 2)


def test_a_damaged_best_gives_way_to_the_next_with_a_warning(project, caplog):
    folder = record_steps(SCORES, *BEST, scores=SCORES | {4: 0.1}, export=False)
    (folder.path / "checkpoints/checkpoint-2" / WEIGHTS).write_bytes(b"torn")
    assert opened(record_steps([], *BEST, scores=SCORES)) == ({3}, 3)
    assert "Step 2, which has no sound checkpoint" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("staleness", "strategy"),
    [(0, "steps"), (1, "steps"), *(pytest.param(staleness, "best", marks=pytest.mark.long) for staleness in (0, 1))],
)
def test_a_run_that_crashes_at_its_best_step_still_ends_with_that_model(project, in_process, staleness, strategy):
    (project / "mine.py").write_text(PEAKS_AT_STEP_2)
    options = [*BEST, "trl.save_total_limit=1", f"trl.save_strategy={strategy}", f"rollout.max_staleness={staleness}"]
    run = project / "run"

    def crash(event):
        if isinstance(event, Evaluated) and event.step == 2:
            raise MemoryError

    with pytest.raises(MemoryError):
        run_prepared(prepare_to_resume(load_config("config.yaml", options)), crash)
    pipeline.train("config.yaml", options)
    assert steps(RunFolder(run)) == [2, 4]
    best, last = (load_file(run / f"checkpoints/checkpoint-{step}" / WEIGHTS) for step in (2, 4))
    torch.testing.assert_close(weights(run), best, rtol=0, atol=0)
    assert any(not torch.equal(best[name], last[name]) for name in best)


@pytest.mark.long
def test_a_run_in_a_bucket_that_is_killed_after_its_best_step_still_ends_with_that_model(project, new_uri):
    (project / "mine.py").write_text(PEAKS_AT_STEP_2)
    uri = new_uri()
    run = locate(uri)
    options = ["config.yaml", *BEST, "trl.max_steps=6", "reward_pool.max_workers=1", f"output_dir={uri}"]
    has_passed_the_best = (run / "checkpoints/checkpoint-3/cursor.json").is_file
    assert commands.train(project, *options, once=(has_passed_the_best, lambda process: process.kill())).code == -9
    resumed = commands.train(project, *options)
    assert (resumed.code, "Resuming from step" in resumed.stderr) == (0, True), resumed.stderr
    assert (run / "model" / WEIGHTS).read_bytes() == (run / "checkpoints/checkpoint-2" / WEIGHTS).read_bytes()
