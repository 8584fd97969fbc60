"""A run's tools and environment for `grpo chat`. They run in the command's own process, where Ctrl-C ends a call."""

import itertools
import json
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

from actors.environments.calls import Call, Outcome
from actors.environments.host import Host
from actors.errors import InputError
from actors.scoring.loading import temporary_imports
from pipeline.commands.trained_run import TrainedRun, warn_about_edits
from pipeline.config.schema import Config
from pipeline.data.config import DataConfig
from pipeline.data.messages import Messages
from pipeline.driver.event_loop import LoopThread
from pipeline.inputs.encoding import row_options
from pipeline.inputs.prompts import prompt_content, reward_columns
from pipeline.inputs.tables import read_sets, read_tables
from pipeline.inputs.tool_text import result_messages
from pipeline.inputs.toolset import Toolset, inspect_tools

_GIVE_A_ROW = """Give reset's arguments with --row, as in --row '{"level": 1}'."""


@dataclass(frozen=True)
class Task:
    """The row that a conversation is about."""

    where: str
    columns: dict[str, Any]
    prompt: Messages | None = None  # with the system prompt and the examples, if the row has a prompt


class ChatTools:
    """Each environment gets one instance, when a conversation first needs it."""

    def __init__(self, toolset: Toolset, host: Host, tasks: Iterator[Task]) -> None:
        self.toolset, self._host, self.tasks = toolset, host, tasks
        self._instance: int | None = None

    def template_options(self, task: Task) -> dict[str, Any]:
        return row_options(task.columns, task.where, True) | self.toolset.template_options(task.columns, task.where)

    def reset(self, task: Task, prompt: Messages) -> str:
        """Start an episode, and return the text that the environment adds to the prompt."""
        name = self.toolset.environment_of(task.columns, task.where)
        self._instance = list(self.toolset.schemas).index(name)
        calls = [Call("create", name, instance=self._instance)] * (self._instance not in self._host.instances)
        calls.append(Call("reset", None, self.toolset.reset_arguments(prompt, task.columns), self._instance))
        for call in calls:
            (outcome,) = self._carry_out([call])
            if outcome.error is not None:
                fix = _GIVE_A_ROW if call.kind == "reset" else "Correct it and run again."
                raise InputError(f"the environment's {call.kind} failed for {task.where}: {outcome.cause}. {fix}")
        return str(outcome.value)

    def results(self, functions: list[dict[str, Any]]) -> Messages:
        """As in training, async tools run side by side, and their results come last."""
        calls = [Call("tool", function["name"], function["arguments"], self._instance) for function in functions]
        return result_messages([function["name"] for function in functions], self._carry_out(calls))

    def _carry_out(self, calls: list[Call]) -> list[Outcome]:
        begun: list[Future[Outcome]] = []
        with redirect_stdout(sys.stderr):
            try:
                begun.extend(map(self._host.start, calls))
                return [future.result() for future in begun]
            finally:
                for future in begun:
                    future.cancel()


@contextmanager
def chat_tools(run: TrainedRun, tokenizer: Any, row: dict[str, Any] | None) -> Iterator[ChatTools]:
    """Load the run's tools, and close its environments at the end. `row` takes the place of the run's data."""
    config = run.config
    warn_about_edits(run.folder, run.saved, config, config.tool_code)
    tasks = _tasks(config, row)
    with temporary_imports(config.search_path), closing(LoopThread()) as thread:
        with redirect_stdout(sys.stderr):
            toolset = inspect_tools(config, tokenizer)
            assert toolset
            host = Host(config.tool_sources, thread.loop)
        try:
            yield ChatTools(toolset, host, itertools.cycle(tasks))
        finally:
            with redirect_stdout(sys.stderr):
                host.close()


def parse_row(text: str) -> dict[str, Any]:
    try:
        row = json.loads(text)
    except ValueError:
        row = None
    if not isinstance(row, dict):
        raise InputError(f"--row {text!r:.80} is no JSON object. {_GIVE_A_ROW}")
    return row


def _tasks(config: Config, row: dict[str, Any] | None) -> Iterator[Task]:
    """The held-out rows, or else the training rows. Plain tools need none."""
    data = config.data
    if row is not None or not data.has_environment:
        return iter([_task("--row", row or {}, data)])
    try:
        if data.eval:
            sets = list(read_sets(data.eval, "eval", data))
        else:
            tables = read_tables(data)
            sets = [each.rows for each in tables.held_out] or list(tables.train)
    except InputError as error:
        raise InputError(f"the environment needs a row of the run's data: {error} {_GIVE_A_ROW}") from None
    places = ((rows, where, row) for rows in sets for where, row in rows.table.by_place().items())
    return (_task(where, row, data.with_prompt_column(rows.column)) for rows, where, row in places)


def _task(where: str, row: dict[str, Any], data: DataConfig) -> Task:
    prompt = prompt_content(row[data.prompt_column], where, data) if row.get(data.prompt_column) else None
    assert not isinstance(prompt, str)
    return Task(where, reward_columns(row), prompt)
