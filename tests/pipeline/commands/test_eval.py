import json
import shutil
import statistics
from contextlib import contextmanager

import pytest
import yaml
from transformers import AutoModelForCausalLM

from pipeline.commands.eval import _pass_rule
from pipeline.config.load import load_config
from pipeline.driver import evaluate as evaluation
from pipeline.driver.evaluate import evaluate
from tests.answers import greedy_answer
from tests.projects import read_lines, write_lines
from tests.recordings import config_for


def answers(model, project):
    rows = read_lines(project / "eval.jsonl")
    return [greedy_answer(model, [{"role": "user", "content": row["question"]}]) for row in rows]


def texts(batch):
    return [record["completion"][0]["content"] for record in batch.records()]


def test_options_that_cannot_work_are_refused(grpo, make_run):
    run, _ = make_run()
    assert "--samples 4" in grpo("eval", run, "-k", 4, code=2).stderr
    assert "Did you mean 'letters'" in grpo("eval", run, "--pass-reward", "leters", code=2).stderr
    assert "data.eval=FILE" in grpo("eval", run, "data.eval=null", "data.eval_fraction=0", code=2).stderr


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        ([{"fn": "correctness", "name": "solved"}], "solved"),
        ([{"fn": "adaptive", "name": "tests", "args": {"reward": "code"}}], "tests"),
        ([{"fn": "mine.py:solved"}], None),
        ([{"fn": "correctness"}, {"fn": "code"}], None),
    ],
)
def test_pass_at_k_follows_the_built_in_check_or_asks(caplog, others, chosen):
    config = config_for(rewards=[{"fn": "mine.py:correct_format", "weight": 9}, *others])
    passing = _pass_rule(config, None, None, is_needed=False)
    assert (passing and passing.reward, "--pass-reward" in caplog.text) == (chosen, not chosen)


def test_a_k_without_a_reward_to_decide_it_is_refused(grpo, make_run):
    run, _ = make_run("rewards=[mine.py:letters]")
    assert "--pass-reward with one of letters" in grpo("eval", run, "-k", 1, code=2).stderr


def test_another_base_model_is_refused(grpo, make_run):
    run, _ = make_run()
    saved = yaml.safe_load((run / "config.yaml").read_text())
    saved["run"]["model_identity"] = {"base": "weights:0123"}
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    assert "does not hold the base model that this run started from" in grpo("eval", run, code=2).stderr


def test_a_secret_in_a_stored_config_reaches_neither_the_card_nor_the_report(grpo, make_run, project):
    run, _ = make_run()
    saved, secret = yaml.safe_load((run / "config.yaml").read_text()), "plum_tree_7781"
    saved["rewards"][0]["args"] = {"api_key": secret}
    saved["data"]["system_prompt"] = f"Call the service with {secret}."
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    (run / "warnings.jsonl").write_text(json.dumps({"step": 1, "level": "warning", "text": f"401: {secret}"}) + "\n")
    grpo("report", run)
    grpo("export", run, "out")
    for text in ((run / "report.html").read_text(), (project / "out/README.md").read_text()):
        assert ("Call the service with" in text, "plum" in text) == (True, False)


def test_a_run_from_python_says_how_to_give_its_objects(grpo, make_run, project):
    run, _ = make_run()
    saved = yaml.safe_load((run / "config.yaml").read_text())
    saved["rewards"][0]["fn"], saved["data"]["eval"]["path"] = "<callable letters>", "<Dataset>"
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    assert "add: data.eval=FILE rewards.0.fn=FILE.py:FUNCTION" in grpo("eval", run, code=2).stderr
    given = ["data.eval=gone.jsonl", "rewards.0.fn=mine.py:letters"]
    assert "adding: data.eval=PATH" in grpo("eval", run, *given, code=2).stderr
    grpo("export", run, "out")
    assert "| letters | letters | 1 |" in (project / "out/README.md").read_text()


@pytest.mark.slow
def test_a_moved_run_is_compared_with_its_base_and_the_result_outlives_a_crash_in_teardown(
    grpo, make_run, project, tiny_model, in_process, monkeypatch
):
    real = evaluation.ray_cluster

    @contextmanager
    def crashing():
        with real() as hardware:
            yield hardware
        raise KeyboardInterrupt

    monkeypatch.setattr(evaluation, "ray_cluster", crashing)
    run, model = make_run("reward_pool.max_workers=1", finished=False)
    run = run.rename(project / "moved")
    write_lines(project / "mixed.jsonl", read_lines(project / "train.jsonl")[:2] + read_lines(project / "eval.jsonl"))
    result = json.loads(grpo("eval", run, "data.eval=mixed.jsonl", "--json", code=130).stdout)
    assert (result["prompts"], result["left_out"], result["on_training_prompts"]) == (3, 2, False)
    for side, each in {"base": AutoModelForCausalLM.from_pretrained(tiny_model), "trained": model}.items():
        expected = statistics.fmean(sum(map(str.isalpha, text)) / 10 for text in answers(each, project))
        assert result["measures"]["rewards/letters"][side]["mean"] == pytest.approx(expected)
    assert result["measures"]["rewards/letters"]["difference"]["mean"] != 0
    assert result["pass"] == {"reward": "correctness", "at_least": 1}

    grpo("export", run, "out")
    assert "| pass@1 |" in (project / "out/README.md").read_text()
    assert "they are training rows too: 2." in (project / "out/README.md").read_text()
    newer, _ = make_run(r=2)
    shutil.copytree(run / "evaluations", newer / "evaluations")
    grpo("export", newer, "other")
    assert "pass@1" not in (project / "other/README.md").read_text()


@pytest.mark.slow
def test_whole_models_and_continued_adapters_are_what_they_claim(make_run, project, in_process):
    (first, adapted), (second, whole) = make_run("output_dir=first"), make_run("output_dir=second", "lora=null")
    batches = evaluate(
        load_config("config.yaml", ["model=./first/model", "lora=null", "reward_pool.max_workers=1"]),
        [second / "model", None],
    )
    assert list(map(texts, batches)) == [answers(whole, project), answers(adapted, project)]
    assert (first / "model").exists()


@pytest.mark.slow
def test_the_same_weights_get_the_same_samples(grpo, make_run, project, in_process):
    run, _ = make_run("reward_pool.max_workers=1")
    (project / "train.jsonl").unlink()
    shown = grpo("eval", run, "model=./run/model", "--samples", 6, "--pass-reward", "letters", "--pass-score", 0.5)
    measures = json.loads((run / "evaluation.json").read_text())["measures"]
    assert [name for name in measures if "@" in name] == ["pass@1", "pass@2", "pass@4", "pass@6"]
    assert {found["difference"]["mean"] for found in measures.values()} == {0}
    assert 0 < measures["pass@1"]["base"]["mean"] < measures["pass@6"]["base"]["mean"]
    assert "pass@6" in shown.stdout
