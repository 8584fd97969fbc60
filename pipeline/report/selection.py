"""What chose a model: a metric, a sweep or an early end. A result on the prompts that chose it is no test."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from actors.errors import InputError
from actors.runtime.storage import StoragePath, listing
from pipeline.cluster.judge_storage import SWEEP_FILE
from pipeline.config.best import set_of
from pipeline.report.model_card import public_name
from pipeline.run_folder.best import read_choice
from pipeline.run_folder.checkpoint_files import step_of
from pipeline.run_folder.evaluations import Result, prompt_hashes
from pipeline.run_folder.readers import read_completions, read_config, read_metrics

TEST = "a test"

_TRIAL = re.compile(r"trial-\d+")


@dataclass(frozen=True)
class Selection:
    """One choice that was made by results on held-out prompts."""

    what: str  # ends the sentence "The model is …"
    data: list[str]  # the names of the files
    hashes: frozenset[str]  # of the prompts. It is empty if the run kept no completions.
    is_known: bool = True  # otherwise the choice was a person's or a callback's, whose reasons are not recorded

    def __str__(self) -> str:
        chosen = "Chosen" if self.is_known else "Possibly chosen"
        return f"{chosen} on {', '.join(self.data)}: the model is {self.what}."


def is_sweep(folder: StoragePath) -> bool:
    return (folder / SWEEP_FILE).is_file()


def sweep_winner(sweep: StoragePath) -> StoragePath | None:
    """Return the run folder of the trial that leads the sweep. A sweep has a winner only if it has a `best.yaml`."""
    rows = _trials(sweep)
    return sweep / rows[0]["trial"] if rows and (sweep / "best.yaml").is_file() else None


def selections(run: StoragePath, step: int | None = None) -> list[Selection]:
    """Return the choices that led to a run's checkpoint of this step, or else to its `model/`."""
    found = []
    with suppress(OSError):  # a run needs no right to read above its own folder
        if (run.name == "best" or _TRIAL.fullmatch(run.name)) and is_sweep(run.parent):
            found += _by_sweep(run)
    choice = read_choice(run)
    if choice and step in (None, choice.step):
        found.append(_selection(run, str(choice), choice.metric))
    elif step and not found and _is_early_and_evaluated(run, step):
        what = f"that of step {step}, before the planned end of a run that evaluated as it trained"
        found.append(replace(_selection(run, what, "eval/reward"), is_known=False))
    return found


def role(result: Result, chosen_by: Sequence[Selection]) -> str:
    """Say what a result is worth as evidence: `TEST`, or why it is none."""
    if result.on_training_prompts:
        return "not a test, because these are training prompts"
    if chosen_by and not result.data:
        return "not known to be a test, because its prompts were not recorded"
    hashes = frozenset().union(*(each.hashes for each in chosen_by))
    shared = sum(each in hashes for each in result.prompt_hashes)
    chose = "chose" if any(each.is_known for each in chosen_by) else "may have chosen"
    if 0 < shared < result.prompts:
        return f"not a clean test, because {shared} of these {result.prompts} prompts {chose} the model"
    only_by_name = [each for each in chosen_by if not (each.hashes and result.prompt_hashes)]
    if shared or any(result.data in each.data for each in only_by_name):
        return f"not a test, because these prompts {chose} the model"
    return f"{TEST}, unless it shares prompts with what {chose} the model" if only_by_name else TEST


def data_names(data: Mapping[str, Any]) -> dict[str, str]:
    """Name the held-out data of a stored config's `data` section, by set. A single source is under the empty name."""
    fraction = data.get("eval_fraction")
    sources = data.get("train" if fraction else "eval") or []
    names = {}
    for source in sources if isinstance(sources, list) else [sources]:
        parts = ", ".join(str(source[key]) for key in ("subset", "sheet", "split") if source.get(key))
        name = public_name(source["path"]) + (f" ({parts})" if parts else "")
        names[source.get("name", "")] = f"the held-out part of {name}" if fraction else name
    return names


def _is_early_and_evaluated(run: StoragePath, step: int) -> bool:
    """Whether held-out results could have led someone to take this step's checkpoint, or to stop the run there."""
    lines = read_metrics(run / "metrics.jsonl")
    if not any(line["step"] and "eval/reward" in line for line in lines):
        return False
    max_steps = ((read_config(run) or {}).get("trl") or {}).get("max_steps") or -1
    if max_steps > 0:  # as in every script's run, which is the only kind that can stop early and still have a model
        return step < max_steps
    return step < lines[-1]["step"] or not (run / "model").exists()


def _trials(sweep: StoragePath) -> list[dict[str, str]]:
    with suppress(FileNotFoundError):
        rows = csv.DictReader(io.StringIO((sweep / "trials.csv").read_bytes().decode("utf-8-sig", errors="replace")))
        return [row for row in rows if _TRIAL.fullmatch(row.get("trial") or "")]
    return []


def _by_sweep(run: StoragePath) -> list[Selection]:
    rows, winner = _trials(run.parent), sweep_winner(run.parent)
    if not rows:
        return []
    metric, count = rows[0].get("metric_name") or "its metric", sum(not row.get("repeat_of") for row in rows)
    sweep = f"a sweep that ranked {count} settings by {metric}"
    parts = {"best": "trained with the settings that won", **({winner.name: "the winner of"} if winner else {})}
    # The winner has all the sweep's prompts. Another trial may have seen only some, and `best/` may have others.
    judged = winner if winner and read_config(winner) else run
    return [_selection(judged, f"{parts.get(run.name, 'a trial of')} {sweep}", metric)]


def _selection(run: StoragePath, what: str, metric: str) -> Selection:
    """The prompts are those of the run's last evaluation. A metric of one named set leaves the other sets as tests."""
    names = data_names((read_config(run) or {}).get("data") or {})
    sets = [name for name in names if set_of(metric, names) in ("", name)]
    steps = [step_of(name) for name in listing(run / "completions") if re.fullmatch(r"eval-\d+\.jsonl", name)]
    records = []
    with suppress(InputError):  # Without the completions, the name of the data has to tell.
        records = read_completions(run, "eval", max(steps, default=0))
    hashes = prompt_hashes(record for record in records if record.get("set", "") in sets)
    return Selection(what, [names[name] for name in sets] or ["held-out prompts"], frozenset(hashes))
