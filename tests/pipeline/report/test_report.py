import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import InputError
from actors.runtime.storage import locate
from pipeline.report.charts import Point, Series, line_chart, scatter_chart
from pipeline.report.page import Link, Section, figures, folded, render, table
from pipeline.report.run_report import timing, write_report
from tests.recordings import VARIED, attempt, config_for, records_of

SCRIPT = "</pre><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
RELEASED_RUN = Path(__file__).parents[2] / "formats/v1/lora"
VALUES = st.none() | st.floats()


def svg_of(chart):
    return ElementTree.fromstring(re.search(r"<svg.*</svg>", chart, re.DOTALL)[0])


def assert_within_the_frame(chart):
    for circle in svg_of(chart).iter("circle") if "<svg" in chart else ():
        assert 40 <= float(circle.get("cx")) <= 398
        assert 10 <= float(circle.get("cy")) <= 186


def make_run(place):
    with attempt(config_for(place, trl={"max_steps": 3})) as made:
        made.evaluate(0, {"reward": 0.25, "rewards/correctness": 0.25})
        for reward in (0.25, 0.5, 0.75):
            made.train({"reward": reward, f"rewards/{SCRIPT}": 1}, records_of([[(SCRIPT, 0.0), ("fine", 1.0)]]))
        made.evaluate(3, {"reward": 0.875, "rewards/correctness": 0.875})
    return place


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run")


@given(st.lists(VALUES, max_size=8))
def test_any_values_are_drawn_within_the_frame(values):
    assert_within_the_frame(line_chart("title", [Series("name", list(enumerate(values)))], "step"))


@given(
    st.lists(st.tuples(VALUES | st.text(max_size=3), VALUES, st.tuples(st.floats(), st.floats())), max_size=5),
    st.sampled_from(["linear", "log", "categorical"]),
)
def test_any_points_are_drawn_within_the_frame(points, scale):
    assert_within_the_frame(scatter_chart("title", [Point(x, y, "", span) for x, y, span in points], "x", scale))


def test_a_missing_value_breaks_the_line():
    chart = line_chart("title", [Series("name", [(1, 1), (2, 2), (3, None), (4, 1)])], "step")
    assert [len(line.get("points").split()) for line in svg_of(chart).iter("polyline")] == [2, 1]


def test_a_long_series_is_thinned_but_keeps_its_spike():
    chart = line_chart("title", [Series("kl", [(n, 77.0 if n == 31_337 else n % 3) for n in range(50_000)])], "step")
    assert (chart.count("<circle") <= 402, "kl: 77 at step 31337" in chart) == (True, True)


def test_a_log_axis_spaces_powers_evenly():
    chart = scatter_chart("title", [Point(x, 1) for x in (1e-5, 1e-4, 1e-3)], "rate", "log")
    assert [float(circle.get("cx")) for circle in svg_of(chart).iter("circle")] == [54, 219, 384]


def test_text_is_escaped_wherever_it_goes():
    text = '"><b>\x1b\ud800'
    charts = [line_chart(text, [Series(text, [(0, 1)])], text), scatter_chart(text, [Point(text, 1, text)], text)]
    blocks = [
        text,
        table([text], [[text, Link(text, '"><b>')]]),
        figures({text: text}),
        folded(text, [text]),
        *charts,
    ]
    page = render(text, [Section(text, blocks)], text).encode()
    assert (b"<b>" in page, b"\x1b" in page, b"&lt;b&gt;" in page) == (False, False, True)


@pytest.mark.parametrize(
    ("times", "words"),
    [
        ({"waiting": 6, "generation": 5, "scoring": 2}, "generation, .* 60%.*generators.count"),
        ({"waiting": 6, "generation": 2, "scoring": 5}, "scoring, .*reward_pool.max_workers"),
        ({"waiting": 0, "generation": 3.5, "scoring": 1}, "training, .* 75%.*learners.count"),
        ({"waiting": 1, "evaluation": 9}, "evaluation, .*trl.eval_steps"),
    ],
)
def test_the_bottleneck_is_named_with_the_key_to_raise(times, words):
    line = {f"time/{name}": seconds for name, seconds in ({"training": 3, "weights": 1} | times).items()}
    assert re.search(words, timing([line | {"step": 1}])[0])


def test_the_report_is_rewritten_from_the_folder_alone(run):
    written = (run / "report.html").read_text()
    (run / "report.html").unlink()
    assert write_report(run).read_text() == written
    assert all(text in written for text in ("3 of 3", "0.25 → 0.75", "0.25 → 0.875", "question 0", "fine"))
    assert "<th>Prompt</th>" in write_report(shutil.copytree(RELEASED_RUN, run.parent / "released")).read_text()


def evaluated_thrice(place, marks, last_records):
    with attempt(config_for(place, trl={"max_steps": 2})) as made:
        for step, (reward, records) in enumerate([(0.125, VARIED), (0.25, VARIED), (0.875, last_records)]):
            if step:
                made.train()
            made.evaluate(step, {"reward": reward, "rewards/correctness": reward} | marks[step], records)
    return (place / "report.html").read_text()


@pytest.mark.parametrize(
    ("marks", "last_records"),
    [([{"prompts_id": 7}, {"prompts_id": 7}, {"prompts_id": 8}], VARIED), ([{}, {}, {"prompts_id": 8}], VARIED[2:])],
    ids=["by their id", "by their completions"],
)
def test_evaluations_on_different_prompts_are_neither_compared_nor_joined(tmp_path, marks, last_records):
    page = evaluated_thrice(tmp_path, marks, last_records)
    assert "<dt>Held-out reward</dt><dd>0.875</dd>" in page
    assert "prompts changed before step 2" in page
    assert re.findall(r"<th>Held out, step (\d)", page) == ["2"]
    curves = {
        line[0].text: len(line.get("points").split())
        for line in svg_of(page.split("</svg>")[0] + "</svg>").iter("polyline")
    }
    assert curves == {"training": 2, "held out, from step 0": 2, "held out, from step 2": 1}


def test_evaluations_without_an_id_are_compared_if_their_prompts_are_the_same(tmp_path):
    assert "0.125 → 0.875" in evaluated_thrice(tmp_path, [{}, {}, {"prompts_id": 8}], VARIED)


def test_figures_on_training_prompts_are_never_called_held_out(tmp_path):
    page = evaluated_thrice(tmp_path, [{"on_training_prompts": 1}] * 3, VARIED)
    assert "<dt>Evaluated on training prompts</dt><dd>0.125 → 0.875</dd>" in page
    assert not re.search("held.out", page.partition("config.yaml")[0], re.IGNORECASE)


@pytest.mark.cluster
def test_a_run_at_a_uri_has_its_last_steps_in_the_report(s3):
    with attempt(config_for("s3://bucket/reported", trl={"max_steps": 3})) as made:
        for _ in range(3):
            made.train()
    assert b"3 of 3" in locate("s3://bucket/reported/report.html").read_bytes()
    assert b"question 0" in write_report(locate("s3://bucket/reported")).read_bytes()


def test_an_unfinished_folder_without_completions_has_a_report(tmp_path):
    shutil.copy(RELEASED_RUN / "config.yaml", tmp_path)
    assert "trl.log_completions" in write_report(tmp_path).read_text()
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "reward": null, "step_time": 4.0}\n{"step": 2, "rew')
    assert "1 of 2" in write_report(tmp_path).read_text()


def test_what_is_no_run_folder_or_is_damaged_is_refused(run):
    for place in (run / "missing", run / "completions", run / "config.yaml"):
        with pytest.raises(InputError, match="is no run folder"):
            write_report(place)
    (run / "metrics.jsonl").write_text('{"step": 1}\n[]\n')
    with pytest.raises(InputError, match="line 2 is damaged"):
        write_report(run)


def test_the_report_of_a_large_run_stays_small(tmp_path):
    records = records_of([[(f"{n} " + "long " * 600, n % 2) for n in range(20)]] * 12)
    with attempt(config_for(tmp_path, trl={"max_steps": 12})) as made:
        for _ in range(12):
            made.train(records=records)
    assert (tmp_path / "report.html").stat().st_size < 1_500_000


def test_importing_it_loads_neither_torch_nor_trl():
    code = "import sys, pipeline.report; sys.exit(bool({'torch', 'trl'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="needs Chromium")
def test_a_script_in_a_completion_stays_text_in_chromium(run, tmp_path):
    def opened(page):
        (tmp_path / "page.html").write_text(page)
        flags = [
            *("--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path}/profile"),
            *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
        ]
        command = ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout

    # Escaping and the policy are two defences, and each is tried without the other.
    report = (run / "report.html").read_text()
    without_policy, policies = re.subn(r'<meta http-equiv="Content-Security-Policy".*', "", report)
    shown = opened(without_policy.replace("</body>", "<script>document.title += ' with scripts'</script></body>"))
    assert (policies, "<title>run with scripts</title>" in shown, shown.count("<script")) == (1, True, 1)
    assert "<img" not in re.sub(r'aria-label="[^"]*"', "", shown)
    assert "<pre>&lt;/pre&gt;&lt;script&gt;document.title = 'ran'&lt;/script&gt;" in shown
    assert "<title>run</title>" in opened(report.replace("</body>", f"{SCRIPT}</body>"))


@pytest.mark.parametrize("size", [1, 2])
def test_the_gold_answer_and_the_reasons_are_shown_as_text_without_secrets(tmp_path, monkeypatch, size):
    monkeypatch.setenv("JUDGE_API_KEY", "only-for-1-test")
    explained = {"gold": f"gold {SCRIPT}", "extra": {"correctness/reason": f"why {SCRIPT} only-for-1-test", "a": "b"}}
    with attempt(config_for(tmp_path / "run", trl={"max_steps": 1})) as made:
        made.train(records=[record | explained for record in records_of([[("text", 1.0)] * size])])
    page, lines = ((tmp_path / "run" / name).read_text() for name in ("report.html", "completions/train-000001.jsonl"))
    shown = [page.count(text) for text in ("gold &lt;/pre&gt;", "why &lt;/pre&gt;", "Reason of correctness", ">a: b<")]
    assert shown == [1, size, 1, size]
    assert ("<script>" in page, "only-for-1-test" in page + lines) == (False, False)


def test_a_judge_that_looks_for_secrets_keeps_its_reasons(tmp_path):
    with attempt(config_for(tmp_path / "run", trl={"max_steps": 1})) as made:
        extra = {"extra": {"no_secrets/reason": "It tells none."}}
        made.train(records=[record | extra for record in records_of([[("text", 1.0)]])])
    assert "It tells none." in (tmp_path / "run/completions/train-000001.jsonl").read_text()


def test_the_cost_counts_each_batch_once_and_the_evaluations(tmp_path, caplog):
    spent = {"judges/j/calls": 2, "judges/j/input_tokens": 1000, "judges/j/output_tokens": 30, "judges/j/cost": 0.5}
    config = config_for(tmp_path / "run", trl={"max_steps": 4, "num_iterations": 2})
    with caplog.at_level("INFO"), attempt(config) as made:
        made.evaluate(0, spent | {"reward": 0.5, "judges/j/rejections": 7})
        for step in range(1, 5):
            made.recorder.folder.add_metrics(step, spent)
    assert "j: calls 6, input tokens 3,000, output tokens 90, rejections 7, cost $1.50." in caplog.messages
    assert re.search("j<.*>6<.*>3,000<.*>90<.*>7<.*>\\$1.50<", (tmp_path / "run/report.html").read_text())


def test_the_report_of_a_released_run_gives_what_its_judge_recorded(tmp_path):
    run = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    with closing(sqlite3.connect(run / "judge.sqlite")) as db:
        spent = db.execute("SELECT name, calls, tokens FROM spent ORDER BY name DESC").fetchall()
    rows = re.findall(r"<tr><td[^>]*>(judge[^<]*)" + r"</td><td[^>]*>([\d,]+)" * 5, write_report(run).read_text())
    names = {"judge": "judge", "eval/judge": "judge, in grpo eval"}
    assert rows == [(names[name], str(calls), "0", "0", "0", f"{tokens:,}") for name, calls, tokens in spent] != []
    assert (run / "judge.sqlite").read_bytes() == (RELEASED_RUN / "judge.sqlite").read_bytes()


def test_each_named_set_has_its_curves_and_its_rows(tmp_path):
    with attempt(config_for(tmp_path, trl={"max_steps": 1})) as made:
        made.train()
        metrics = {"reward": 0.5, "rewards/correctness": 0.5, "prompts_id": 1}
        made.evaluate(1, metrics | {"a+b/reward": 0.125, "a+b/rewards/correctness": 0.125, "a+b/prompts_id": 2})
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("correctness, on a+b", "eval/a+b/reward<", "eval/a+b/rewards/correctness"))
