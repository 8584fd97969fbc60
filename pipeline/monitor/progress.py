"""A run's progress on stderr: a bar in a terminal, and otherwise one line per step."""

import logging
import re
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

import rich.progress

from actors.types import Metrics
from pipeline.monitor.notices import console
from pipeline.run_folder.readers import CompletionRecord, evaluation_label, groups_of, scores_of
from pipeline.run_folder.transcripts import ending_of, transcript_of, turns_of, uses_tools
from pipeline.text import printable, shortened

log = logging.getLogger("grpo")

_SET = re.compile("eval/(.+)/prompts_id")
_MAX_CHARACTERS = 160  # per sample, or per turn of an episode


class Progress:
    """Shows one attempt's steps, evaluations and sample completions."""

    def __init__(self, first_step: int, max_steps: int, bar: bool) -> None:
        self._first_step, self._max_steps = first_step, max_steps
        self._began: float | None = None
        self._skipped = 0
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=not (bar and console.is_terminal),
        )
        self._task = self._bar.add_task("starting", total=max_steps, completed=first_step)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def step(self, step: int, metrics: Metrics, print_line: bool) -> None:
        self._began = self._began or time.monotonic() - (metrics["step_time"] or 0)
        seconds_per_step = (time.monotonic() - self._began) / (step - self._first_step)
        left = timedelta(seconds=round(seconds_per_step * (self._max_steps - step)))
        reward, kl = _format(metrics["reward"]), _format(metrics["kl"], digits=4)
        status = f"step {step}/{self._max_steps}  reward {reward}  KL {kl}  {left} left"
        if metrics.get("time/throughput"):
            status += f"  {metrics['step_time']:.1f} s/step  {metrics['time/throughput']:,.0f} tokens/s"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable and print_line:
            log.info("%s", status)
        if metrics.get("skipped"):
            self._skipped += 1
            message = "Step %d was skipped: its gradient was not finite. Skipped so far: %d."
            log.warning(message, step, self._skipped, extra={"step": step})

    def evaluation(self, step: int, metrics: Metrics) -> None:
        """Show each reward's mean over all prompts, and then over each named set."""
        log.info("%s at step %d: %s", evaluation_label(metrics), step, _scores(metrics, "eval/rewards/"))
        for name in (found[1] for found in map(_SET.fullmatch, metrics) if found):
            log.info("  %s: %s", name, _scores(metrics, f"eval/{name}/rewards/"))

    def samples(self, step: int, records: Sequence[CompletionRecord], count: int) -> None:
        """Show `count` completions, from the best to the worst of each group. Groups with an advantage come first."""
        lines = [f"samples at step {step}:"]
        for group in sorted(groups_of(records), key=lambda group: not any(record["advantage"] for record in group)):
            shown = min(count, len(group))
            if shown <= 0:
                break
            count -= shown
            ranked = sorted(group, key=lambda record: (record["reward"] is None, -(record["reward"] or 0)))
            prompt = None
            for n in range(shown):
                record = ranked[round(n * (len(group) - 1) / max(shown - 1, 1))]
                if record["prompt"] != prompt:  # an environment's reset() adds to each prompt
                    prompt = record["prompt"]
                    lines.append(f"  prompt: {_one_line(transcript_of(prompt))}")
                lines += _sample(record)
        log.info("%s", "\n".join(lines))


def _sample(record: CompletionRecord) -> list[str]:
    notes = [*(f"{name} {_format(score, 2)}" for name, score in scores_of(record).items()), ending_of(record)]
    heading = f"    {_format(record['reward'], 2):>6} ({', '.join(filter(None, notes))})"
    completion = record["completion"]
    if not uses_tools(completion):
        return [f"{heading}  {_one_line(transcript_of(completion))}"]
    return [heading, *(f"           {turn.label}: {_one_line(turn.text)}" for turn in turns_of(completion))]


def _one_line(text: str) -> str:
    """Spell out line breaks, so that a completion cannot pass for a notice."""
    return printable(shortened(text, _MAX_CHARACTERS), keep="")


def _format(value: float | str | None, digits: int = 3) -> str:
    if value is None:
        return "n/a"
    return value if isinstance(value, str) else f"{value:.{digits}f}"


def _scores(metrics: Metrics, prefix: str) -> str:
    return "  ".join(f"{key.removeprefix(prefix)} {_format(v)}" for key, v in metrics.items() if key.startswith(prefix))
