"""`grpo eval` of several runs, sweep folders as arguments, and what the model card calls a test."""

import json
import shutil
import statistics
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from actors.runtime.storage import copy_files, locate
from pipeline.driver import evaluate as evaluation
from pipeline.rollout.batch import ScoredBatch
from pipeline.run_folder.evaluations import Result, read_results
from tests.answers import greedy_answer
from tests.projects import read_lines, write_lines
from tests.scored import scored_batch
from tests.stored_runs import gcs_server
from tests.tiny import nudge

RELEASED = Path(__file__).parents[2] / "formats/v1"


def rows(*numbers):
    return [{"question": f"what is {n} plus {n * 3}?", "answer": str(n * 4)} for n in numbers]


@pytest.fixture
def answer_as_score(monkeypatch):
    """In place of Ray, every model gets a row's answer as its score. Gives the prepared runs of the last command."""
    seen = []

    def batch_for(prepared):
        rewards, held_out = prepared.config.rewards, list(prepared.held_out)
        made = scored_batch([[[float(row.columns["answer"])]] * len(rewards) for row in held_out], evaluation=True)
        groups = [
            replace(scored, call=replace(scored.call, prompt=row.content), set_name=row.set_name)
            for scored, row in zip(made.groups, held_out, strict=True)
        ]
        return ScoredBatch(groups, rewards, prepared.config.trl)

    @contextmanager
    def evaluating(models, *_):
        seen[:] = [prepared for prepared, _ in models]
        yield list(map(batch_for, seen))

    monkeypatch.setattr(evaluation, "evaluating", evaluating)
    return seen


def card(grpo, run):
    shutil.rmtree("out", ignore_errors=True)
    grpo("export", run, "out")
    return Path("out/README.md").read_text().replace("\\", "")


def record_evaluation(run, questions):
    record = {"completion": "", "rewards": {}}
    records = [record | row | {"position": n, "prompt": row["question"]} for n, row in enumerate(questions)]
    (run / "completions").mkdir()
    write_lines(run / "completions/eval-000004.jsonl", records)


def make_best(run, metric="eval/reward"):
    choice = {"step": 4, "last_step": 4, "metric": metric, "greater_is_better": True, "value": 0.5}
    (run / "model/best_checkpoint.json").write_text(json.dumps(choice))


def test_runs_are_paired_on_the_rows_that_all_hold_out_with_the_first_ones_rewards(
    grpo, make_run, project, answer_as_score
):
    write_lines(project / "more.jsonl", rows(*range(1, 10)))  # with the first held-out row
    make_run("output_dir=a")
    own = ["data.train=more.jsonl", "data.system_prompt=Be brief.", "trl.max_completion_length=9"]
    make_run("output_dir=b", "rewards=[correctness]", *own)
    shown = grpo("eval", "a", "b", "rewards.1.weight=3", "--json")
    result = json.loads(shown.stdout)
    assert (result["prompts"], result["not_shared"], [each["name"] for each in result["models"]]) == (2, 1, ["a", "b"])
    reward = result["measures"]["reward"]
    assert ([each["mean"] for each in reward["means"]], reward["differences"][1]["high"]) == ([42 * 4] * 2, 0)
    assert [each.config.data.system_prompt for each in answer_as_score] == [None, "Be brief."]
    assert [each.eval_sampling.max_tokens for each in answer_as_score] == [9, 9]
    assert "b was trained on other rewards" in shown.stderr
    for run, roles in {"a": ["user"], "b": ["system", "user"]}.items():
        (file,) = project.glob(f"{run}/evaluations/eval.jsonl-*/*.jsonl")
        assert [[message["role"] for message in record["prompt"]] for record in read_lines(file)] == [roles] * 2


def test_runs_on_different_prompts_are_refused_until_they_are_given_the_same(grpo, make_run, project, answer_as_score):
    write_lines(project / "other.jsonl", rows(11, 12))
    write_lines(project / "copy.jsonl", rows(11, 10, 9))
    make_run("output_dir=a")
    make_run("output_dir=copied", "data.eval=copy.jsonl")
    make_run("output_dir=other", "data.eval=other.jsonl")
    make_run("output_dir=leaked", "data.train=eval.jsonl")
    make_run("output_dir=part", "data.eval=null", "data.eval_fraction=0.25")
    for other in ("other", "part", "leaked"):
        refusal = grpo("eval", "a", other, code=2).stderr
        assert other in refusal.splitlines()[-1] and "data.eval=FILE" in refusal
    assert "no run folder" in grpo("eval", "a", "missing", code=2).stderr

    copied = json.loads(grpo("eval", "a", "copied", "--json").stdout)
    assert copied["measures"]["reward"]["differences"][1] == {"mean": 0, "low": 0, "high": 0}
    shown = " ".join(grpo("eval", "a", "data.eval=other.jsonl", "other", "part").stdout.split())
    assert all(text in shown for text in ("difference from a", "part", "2 held-out prompts"))
    assert answer_as_score[0] is answer_as_score[1], "runs that differ only in their weights share their generators"


def test_every_result_is_kept_and_only_new_prompts_count_as_a_test(grpo, make_run, project, answer_as_score):
    run, _ = make_run()
    make_best(run)
    record_evaluation(run, rows(9, 10, 11))
    assert "not a test" in grpo("eval", run).stderr
    assert "- No test was recorded." in card(grpo, run)

    (project / "new").mkdir()
    files = {"renamed.jsonl": rows(9, 10), "mixed.jsonl": rows(11, 12), "new/eval.jsonl": rows(13, 14)}
    for name, content in files.items():
        grpo("eval", run, f"data.eval={write_lines(project / name, content)}")
    grpo("eval", run, "data.eval=train.jsonl")
    assert "not a test" not in grpo("eval", run, "data.eval=new/eval.jsonl").stderr  # which replaces its own result
    assert json.loads((run / "evaluation.json").read_text())["measures"]["rewards/letters"]["base"]["mean"] == 54
    assert (len(read_results(run)), len(list(run.glob("evaluations/*/*.jsonl")))) == (5, 10)

    text = card(grpo, run)
    assert [line.partition(", because")[0] for line in text.splitlines() if line.startswith("### ")] == [
        "### eval.jsonl: a test",
        "### eval.jsonl: not a test",
        "### renamed.jsonl: not a test",
        "### mixed.jsonl: not a clean test",
        "### train.jsonl: not a test",
    ]
    assert "Chosen on eval.jsonl: the model is the checkpoint of step 4" in text
    assert "on 8 training prompts" in text
    report = (run / "report.html").read_text()
    assert all(text in report for text in ("Chosen on eval.jsonl", "mixed.jsonl", "renamed.jsonl", "what is 13 plus"))


def test_an_evaluation_with_other_sampling_options_or_edited_rewards_replaces_no_result(
    grpo, make_run, project, answer_as_score
):
    run, _ = make_run()
    for overrides in ([], ["trl.repetition_penalty=1.5"], ["trl.generation_kwargs.stop=x"], []):
        grpo("eval", run, *overrides)
    assert len(read_results(run)) == 3
    (project / "mine.py").write_text((project / "mine.py").read_text() + "\nEDITED = True\n")
    grpo("eval", run)
    assert len(read_results(run)) == 4


def test_each_model_keeps_its_own_stop_strings_and_all_get_the_first_ones_penalty(grpo, make_run, answer_as_score):
    make_run("output_dir=a")
    run, _ = make_run("output_dir=b")
    saved = yaml.safe_load((run / "config.yaml").read_text())
    saved["trl"] |= {"generation_kwargs": {"stop": ["</answer>"]}, "repetition_penalty": 1.2}
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    assert "b has another trl.repetition_penalty" in grpo("eval", "a", "b").stderr
    samplings = [each.eval_sampling for each in answer_as_score]
    assert [(each.stop_strings, each.repetition_penalty) for each in samplings] == [((), 1), (("</answer>",), 1)]


@pytest.mark.parametrize(
    ("max_steps", "last_step", "is_test"), [(4, 4, True), (9, 4, False), (-1, 4, True), (-1, 9, False)]
)
def test_the_runs_own_prompts_test_only_the_weights_of_its_planned_end(
    grpo, make_run, project, answer_as_score, max_steps, last_step, is_test
):
    run, _ = make_run(f"trl.max_steps={max_steps}")
    write_lines(run / "metrics.jsonl", [{"step": step, "eval/reward": 0.5} for step in (2, last_step)])
    record_evaluation(run, rows(9, 10, 11))
    checkpoint = run / "checkpoints/checkpoint-4"
    grpo("eval", checkpoint)
    grpo("eval", checkpoint, f"data.eval={write_lines(project / 'test.jsonl', rows(13, 14))}")
    text = card(grpo, checkpoint)
    assert "test.jsonl: a test" in text
    assert ("eval.jsonl: a test" in text, "Possibly chosen on eval.jsonl" in text) == (is_test, not is_test)
    assert ("eval.jsonl, step 4: a test" in (run / "report.html").read_text()) == is_test


def test_without_completions_the_name_of_the_data_tells_what_chose_the_model(grpo, make_run, project, answer_as_score):
    run, _ = make_run()
    make_best(run)
    write_lines(project / "test.jsonl", rows(13, 14))
    for data in ("eval.jsonl", "test.jsonl"):
        grpo("eval", run, f"data.eval={data}", "trl.log_completions=false")
    assert not list(run.glob("evaluations/*/*.jsonl"))
    text = card(grpo, run)
    assert all(each in text for each in ("Tested on test.jsonl.", "eval.jsonl: not a test", "a test, unless it shares"))


def test_each_named_set_has_its_own_result_and_those_that_chose_nothing_are_tests(
    grpo, make_run, project, answer_as_score
):
    write_lines(project / "hard.jsonl", rows(13, 14))
    run, _ = make_run()
    saved = yaml.safe_load((run / "config.yaml").read_text())
    sets = {"dev": "eval.jsonl", "a/hard": "hard.jsonl"}
    saved["data"]["eval"] = [{"name": name, "path": str(project / file)} for name, file in sets.items()]
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    make_best(run, "eval/dev/reward")
    record_evaluation(run, [*(row | {"set": "dev"} for row in rows(9, 10, 11)), rows(13)[0] | {"set": "a/hard"}])

    result = json.loads(grpo("eval", run, "--json").stdout)
    means = {name: each["measures"]["rewards/letters"]["trained"]["mean"] for name, each in result["sets"].items()}
    assert (result["prompts"], means) == (5, {"dev": 40, "a/hard": 54})
    assert sorted(len(read_lines(file)) for file in run.glob("evaluations/*/base.jsonl")) == [2, 3]
    text = card(grpo, run)
    assert all(
        each in text for each in ("Chosen on eval.jsonl:", "Tested on a/hard (hard.jsonl).", "dev (eval.jsonl): not")
    )


def test_a_sweep_stands_for_its_winner_whose_card_says_what_chose_it(grpo, make_run, project, answer_as_score):
    sweep = project / "sweep"
    for name in ("trial-001", "trial-002", "best"):
        run, _ = make_run(f"output_dir={sweep / name}", r=len(name) + ("2" in name))
        record_evaluation(run, rows(9, 10, 11))
    for name in ("sweep.json", "trials.csv"):
        shutil.copy(RELEASED / "sweep" / name, sweep)
    assert "has no winner" in grpo("chat", sweep, code=2).stderr

    shutil.copy(RELEASED / "sweep/best.yaml", sweep)
    assert grpo("chat", sweep, stdin="hi\n").stdout == grpo("chat", sweep / "trial-002", stdin="hi\n").stdout
    write_lines(project / "test.jsonl", rows(13, 14))
    grpo("eval", sweep, "data.eval=test.jsonl")
    grpo("eval", sweep, sweep / "trial-001", sweep / "best")
    text = card(grpo, sweep)
    assert "Chosen on eval.jsonl: the model is the winner of a sweep that ranked 2 settings" in text
    assert all(each in text for each in ("Tested on test.jsonl.", "eval.jsonl: not a test", "this model"))
    assert str(project) not in text
    assert all(each in card(grpo, sweep / "best") for each in ("settings that won", "No test was recorded"))

    shutil.rmtree(sweep / "trial-002")
    assert "best.yaml" in grpo("export", sweep, "elsewhere", code=2).stderr


def test_results_are_kept_in_a_bucket_too(grpo, make_run, answer_as_score):
    run, _ = make_run()
    make_best(run)
    with gcs_server() as new_uri:
        remote = locate(new_uri())
        copy_files(run, remote)
        grpo("eval", remote)
        shown = grpo("eval", run, remote / "checkpoints/checkpoint-4").stdout
        assert ("checkpoint-4" in shown, "endpoint_override" in shown) == (True, False)
        kept = [[model.completions for model in result.models] for result in read_results(remote).values()]
        assert kept == [["base.jsonl", "step-4.jsonl"], [None, "step-4.jsonl"]]
        assert "eval.jsonl, 2 models" in (remote / "report.html").read_bytes().decode()
        assert card(grpo, remote).count("### eval.jsonl: not a test") == 2


def test_a_result_of_the_first_release_opens_whole():
    text = (RELEASED / "lora/evaluation.json").read_bytes()
    assert Result.parse(text).printed().items() >= json.loads(text).items()


@given(st.data())
def test_a_damaged_result_is_left_out_or_read_but_never_raises(tmp_path_factory, data):
    values = node = json.loads((RELEASED / "lora/evaluation.json").read_bytes())
    key = data.draw(st.sampled_from(list(node)))
    while isinstance(node[key], dict) and data.draw(st.booleans()):
        node = node[key]
        key = data.draw(st.sampled_from(list(node)))
    node[key] = data.draw(st.sampled_from([None, "text", 7, [], {}, [1]]))
    run = tmp_path_factory.mktemp("run")
    (run / "evaluation.json").write_text(json.dumps(values))
    assert set(read_results(run)) <= {"evaluation.json"}


@pytest.mark.slow
def test_each_model_answers_with_its_own_base_and_prompt(grpo, make_run, project, tiny_model, in_process):
    other = shutil.copytree(tiny_model, project / "other_base")
    _, whole = make_run("output_dir=whole", "lora=null")
    nudge(type(whole).from_pretrained(other), 0.1).save_pretrained(other)
    _, first = make_run("output_dir=first", "reward_pool.max_workers=1")
    _, moved = make_run("output_dir=moved", f"model={other}", "data.system_prompt=Be brief.", finished=False)
    result = json.loads(grpo("eval", "first", "whole", "moved/checkpoints/checkpoint-4", "--json").stdout)

    system, means = [{"role": "system", "content": "Be brief."}], []
    for run, model, preamble in [("first", first, []), ("whole", whole, []), ("moved", moved, system)]:
        questions = [[*preamble, {"role": "user", "content": row["question"]}] for row in rows(9, 10, 11)]
        answers = [greedy_answer(model, messages) for messages in questions]
        (file,) = project.glob(f"{run}/evaluations/*/step-4.jsonl")
        assert [record["completion"][0]["content"] for record in read_lines(file)] == answers
        means.append(statistics.fmean(sum(map(str.isalpha, text)) / 10 for text in answers))
    differences = [each["mean"] for each in result["measures"]["rewards/letters"]["differences"][1:]]
    assert differences == pytest.approx([means[1] - means[0], means[2] - means[0]])
    assert any(differences)
