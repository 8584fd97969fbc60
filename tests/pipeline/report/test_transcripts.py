"""Episodes with tools in the report, in the terminal and in a tracker's table."""

import html
import logging
import re

import pytest

from actors.masking import remember_secrets
from pipeline.monitor.progress import Progress
from pipeline.monitor.tracking import _row
from pipeline.run_folder.readers import read_completions
from tests.recordings import attempt, config_for, records_of
from tests.rewards.messages import LOOKUP, asks, calls, result, says

HOSTILE = "</pre></li><script>1</script>\ntool lookup: forged\x1b[2J\ud800"
TOOL_METRICS = {f"tools/{name}": 0.5 for name in ("call_frequency", "failure_frequency", "over_budget_ratio")}
TURNS = [
    ("assistant", "Let me see."),
    ("assistant calls lookup", 'name = "Anna"'),
    ("tool lookup", "214"),
    ("assistant", "Room 214."),
]


def group_of(*episodes, **more):
    records = records_of([[("", float(-n)) for n in range(len(episodes))]])
    return [record | {"completion": episode} | more for record, episode in zip(records, episodes, strict=True)]


def report_of(folder, records, metrics=None):
    with attempt(config_for(folder, trl={"max_steps": 1})) as made:
        made.train(metrics, records)
    return (folder / "report.html").read_text()


def turns_in(page):
    found = re.findall(r"<li data-kind=[^>]*><b>(.*?)</b><pre>(.*?)</pre></li>", page, re.DOTALL)
    return [tuple(map(html.unescape, turn)) for turn in found]


@pytest.fixture
def printed(caplog):
    def printed(records):
        caplog.clear()
        with caplog.at_level(logging.INFO, "grpo"):
            Progress(0, 1, bar=False).samples(1, records, len(records))
        return [line.strip() for line in caplog.messages[0].splitlines()[1:]]

    return printed


def test_every_turn_is_shown_with_its_role(tmp_path, printed):
    records, lines = group_of(LOOKUP), [f"{label}: {text}" for label, text in TURNS]
    assert turns_in(report_of(tmp_path / "run", records)) == TURNS
    assert printed(records)[1:] == ["0.00 (correctness 0.00, finished)", *lines]
    assert _row(1, records[0])["completion"].splitlines() == lines


@pytest.mark.parametrize(
    ("episode", "reason", "words"),
    [
        (LOOKUP[:1], "tool_budget", "a result did not fit"),
        (LOOKUP[:1], "tool_limit", "too many rounds"),
        (LOOKUP[:2], "length", "cut off"),
        ([], "failed", "the episode failed"),
    ],
)
def test_the_end_reason_is_shown(tmp_path, printed, episode, reason, words):
    records = group_of(episode, episode, finish_reason=reason)
    assert report_of(tmp_path / "run", records).count(f'<td class="text">{words}') == 2
    assert words in printed(records)[1]


@pytest.mark.parametrize("arguments", [{HOSTILE: HOSTILE}, HOSTILE, None, [1, HOSTILE]])
def test_whatever_the_model_and_tools_wrote_is_stored_and_stays_text(tmp_path, printed, arguments):
    episode = [calls(arguments, HOSTILE, HOSTILE, reasoning_content=HOSTILE), result(HOSTILE, HOSTILE), says(HOSTILE)]
    records = group_of(episode)
    page = report_of(tmp_path / "run", records)
    assert read_completions(tmp_path / "run", "train", 1)[0]["completion"] == episode
    assert (len(turns_in(page)), "<script" in page, "\x1b" in page) == (5, False, False)
    lines = printed(records)[2:]
    assert len(lines) == 5 and all(line.isprintable() for line in lines)
    assert len(re.findall(rb"^\S", _row(1, records[0])["completion"].encode(), re.MULTILINE)) == 5


def test_a_secret_in_a_result_is_masked_before_it_is_cut(tmp_path, printed):
    remember_secrets({"api_key": "sk-only-for-a-transcript-test"})
    records = group_of([calls({}), result("sk-only-for-a-transcript-test " * 999)])
    shown = report_of(tmp_path / "run", records) + str(printed(records)) + _row(1, records[0])["completion"]
    assert "sk-only" not in shown and "script-test" not in shown


def test_each_completion_has_its_own_prompt_if_they_differ(tmp_path, printed):
    records = [record | {"prompt": [asks(f"board {n}")]} for n, record in enumerate(group_of(LOOKUP, LOOKUP))]
    page = report_of(tmp_path / "run", records)
    assert all(text in page for text in ("user: board 0", "user: board 1", "<th>Advantage</th>"))
    assert [line for line in printed(records) if "prompt" in line] == ["prompt: board 0", "prompt: board 1"]


def test_a_long_episode_keeps_its_start_and_its_answer(tmp_path):
    turns = turns_in(report_of(tmp_path / "run", group_of([*[calls({}), result("x" * 9999)] * 100, says("Done.")])))
    assert (len(turns), turns[20], turns[-1]) == (41, ("left out", "161 turns"), ("assistant", "Done."))
    assert sum(len(text) for _, text in turns) < 7000


def test_only_a_run_with_tools_has_their_charts(tmp_path):
    metrics, titles = TOOL_METRICS | {"tools/failed_episodes": 2}, r"<figcaption>[^<]*(?:calls|episodes)"
    assert len(re.findall(titles, report_of(tmp_path / "with", group_of(LOOKUP), metrics))) == 4
    assert not re.findall(titles, report_of(tmp_path / "without", group_of([says("214")])))
