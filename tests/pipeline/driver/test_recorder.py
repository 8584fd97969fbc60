import json
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipeline
from actors.errors import RunError
from pipeline.driver import recorder
from pipeline.driver.event_loop import run_to_end
from pipeline.monitor.notices import notices
from pipeline.run_folder.readers import read_warnings
from tests.recordings import attempt, config_for, records_of

log = logging.getLogger("grpo")


def kept(run):
    return [(entry.step, entry.text) for entry in read_warnings(run)]


def said_in(capsys, run, records=None, quiet=False, **trl):
    with notices(), attempt(config_for(run, trl={"max_steps": 12} | trl), quiet=quiet) as made:
        for _ in range(12):
            made.train(*[None, records] if records else [])
        made.evaluate(12, {"reward": 1.0, "rewards/correctness": 1.0})
    return capsys.readouterr().err


def test_samples_are_shown_now_and_then_with_their_rewards(tmp_path, capsys):
    said = said_in(capsys, tmp_path)
    assert [line for line in said.splitlines() if "samples" in line] == [
        f"samples at step {n}:" for n in (1, 5, 10, 12)
    ]
    assert "1.00 (correctness 1.00)  right 0\n      0.00 (correctness 0.00)  wrong 0\n" in said


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        ({"log_completions": False}, 0),
        ({"num_completions_to_print": 0}, 0),
        ({"num_completions_to_print": 3}, 36),
        ({"num_completions_to_print": 100, "logging_steps": 6}, 24),
    ],
)
def test_trls_options_for_samples_are_honoured(tmp_path, capsys, options, samples):
    assert said_in(capsys, tmp_path, **options).count("(correctness") == samples


def test_a_sample_can_neither_steer_nor_flood_the_terminal(tmp_path, capsys):
    said = said_in(capsys, tmp_path, records_of([[("\x1b[2J[red]\nwarning: fake" + "x" * 9999, 1.0), ("\ud800", 0.0)]]))
    assert r"\x1b[2J[red]\nwarning: fake" in said
    assert max(map(len, said.splitlines())) < 250


def test_a_quiet_attempt_says_nothing(tmp_path, capsys):
    assert said_in(capsys, tmp_path, quiet=True) == ""


def test_a_resume_forgets_the_warnings_and_the_error_after_its_checkpoint(tmp_path):
    config = config_for(tmp_path, trl={"max_steps": 9})
    with pytest.raises(RunError), notices():
        log.warning("about the data")
        with attempt(config) as made:
            for step in range(1, 5):
                log.warning("in step %d", step)
                made.train()
            raise RunError("the judge is gone.")
    assert kept(tmp_path)[-2:] == [(4, "in step 4"), (5, "the judge is gone.")]
    assert "ended early: the judge is gone." in (tmp_path / "report.html").read_text()

    with notices():
        log.warning("about the data")
        with attempt(config, first_step=2) as made:
            made.train()
            assert kept(tmp_path) == [(0, "about the data"), (1, "in step 1"), (2, "in step 2")]
    assert "judge is gone" not in (tmp_path / "report.html").read_text()
    with attempt(config) as made:
        made.train()
        assert kept(tmp_path) == []


def test_trials_in_one_process_keep_their_warnings_apart(tmp_path, capsys):
    together = threading.Barrier(2)

    async def coordinator(name):
        log.warning("from %s", name)

    def trial(name):
        with attempt(config_for(tmp_path / name), quiet=True):
            together.wait(60)
            run_to_end(coordinator(name))
            together.wait(60)

    with notices(), ThreadPoolExecutor(2) as threads:
        list(threads.map(trial, "ab"))
    assert [kept(tmp_path / name) for name in "ab"] == [[(1, "from a")], [(1, "from b")]]
    assert sorted(capsys.readouterr().err.splitlines()) == ["warning: a: from a", "warning: b: from b"]


def test_a_flood_of_warnings_keeps_its_first_and_last(tmp_path):
    with attempt(config_for(tmp_path)):
        for number in range(600):
            log.warning("%d", number)
    assert [int(text) for _, text in kept(tmp_path)] == [*range(250), *range(350, 600)]


def test_a_report_that_cannot_be_written_masks_nothing(tmp_path, caplog):
    (tmp_path / "report.html").mkdir()
    with pytest.raises(RunError, match="the cause"), attempt(config_for(tmp_path)):
        raise RunError("the cause")
    assert "report.html was not written" in caplog.text


def test_no_report_is_written_without_the_lease(tmp_path):
    def lost():
        raise RunError("another job has it")

    with attempt(config_for(tmp_path)) as made:
        made.recorder.folder.check_lease = lost
    assert not (tmp_path / "report.html").exists()


def test_a_long_run_has_a_report_before_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_REPORT_EVERY_S", -1)
    with attempt(config_for(tmp_path, trl={"max_steps": 9})) as made:
        made.train()
        assert "1 of 9" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("asked", [{"log_completions": True}, {}])
def test_offline_wandb_holds_the_metrics_the_config_and_only_on_request_the_table(tmp_path, monkeypatch, asked):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    with attempt(
        config_for(tmp_path / "run", trl={"max_steps": 2, "report_to": "wandb", "beta": 0.0625} | asked)
    ) as made:
        made.train({"reward": 0.375})
        made.train()
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
    held = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(text in held for text in ("0.375", "0.0625"))
    assert ("table-file" in held) == bool(asked)
    assert (tmp_path / "run/completions/train-000001.jsonl").exists()
    if not asked:
        return
    tables = [json.loads(table.read_text()) for table in sorted(file.parent.glob("files/media/table/*"))]
    first = dict(zip(tables[0]["columns"], tables[0]["data"][0], strict=True))
    assert (len(tables), first["step"], first["completion"], first["rewards/correctness"]) == (2, 1, "right 0", 1)


def test_a_rule_saves_and_stops_a_real_run(project, in_process):
    (project / "mine.py").write_text("def letters(completions, **kwargs): return [1.0] * len(completions)")
    with pytest.raises(RuntimeError, match=r"set health.constant_reward=warn. Step [23] is saved"):
        pipeline.train(
            "config.yaml", ["rewards=[{fn: 'mine.py:letters'}]", "trl.max_steps=9", "health.constant_reward=stop"]
        )
    report = (project / "run/report.html").read_text()
    assert all(text in report for text in ("The run ended early", "The bottleneck is", "what is", " of 9"))
