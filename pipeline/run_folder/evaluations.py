"""The results of `grpo eval`. Each has a folder in `evaluations/`, and `evaluation.json` repeats the last one."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from actors.runtime.storage import StoragePath, atomic_write, listing
from pipeline.data.held_out import prompt_hash
from pipeline.run_folder.folder import as_json_lines
from pipeline.run_folder.readers import CompletionRecord

log = logging.getLogger("grpo")

FOLDER = "evaluations"
_RESULT = "result.json"
_LAST = "evaluation.json"
_UNNAMED = "unnamed"  # the folder for a result of release 0.1.0, which did not record its data


class Interval(BaseModel):
    """A mean over prompts. Too few prompts give no bounds."""

    mean: float
    low: float | None
    high: float | None


class Measure(BaseModel):
    """The lists have an entry for each model. A difference is from the first model, whose own entry is None."""

    prompts: int
    means: list[Interval | None]
    differences: list[Interval | None]


class PassRule(BaseModel):
    """A completion passes if this reward, unweighted, gives it a score of `at_least` or more."""

    reward: str
    at_least: float


class EvaluatedModel(BaseModel):
    name: str
    step: int = 0
    weights: str | None = None  # their hash, or None for the model that training started from
    failures: dict[str, int] = {}  # by reward
    completions: str | None = None  # a file beside the result, if the model is this run's own


class Result(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """Several models on one set of prompts."""

    format_version: Literal[2] = 2
    name: str | None = None  # of the set, or else of its data
    data: str | None = None  # a file's name without its folder, or a Hub id
    created: str = ""
    prompts: int
    left_out: int = 0  # as copies of training rows
    not_shared: int = 0  # left out because only some of the models can be asked them
    on_training_prompts: bool = False
    samples: int
    temperature: float
    passing: PassRule | None = Field(default=None, alias="pass")
    judges: Mapping[str, Mapping[str, float]] = {}
    models: list[EvaluatedModel]
    measures: dict[str, Measure]
    prompt_hashes: list[str] = []  # to tell how far these are the prompts that chose a model

    @property
    def is_against_base(self) -> bool:
        return self.models[0].weights is None

    def printed(self) -> dict[str, Any]:
        """Return what `--json` prints. One run against its base has format version 1, as `evaluation.json` does."""
        values = self.model_dump(exclude={"prompt_hashes": True, "models": {"__all__": {"completions"}}})
        if not self.is_against_base:
            return values
        base, trained = values.pop("models")
        failed = base["failures"] | trained["failures"]
        values |= {"format_version": 1, "step": trained["step"], "weights": trained["weights"]}
        values["failures"] = {
            name: {"base": base["failures"].get(name, 0), "trained": trained["failures"].get(name, 0)}
            for name in failed
        }
        for measure in values["measures"].values():
            measure["base"], measure["trained"] = measure.pop("means")
            _, measure["difference"] = measure.pop("differences")
        return values

    @classmethod
    def parse(cls, text: bytes) -> Self:
        values = json.loads(text)
        if values["format_version"] == 1:
            failures = values.get("failures", {}).items()
            base, trained = (
                {"name": side, "failures": {name: counts[side] for name, counts in failures if counts[side]}}
                for side in ("base", "trained")
            )
            trained |= {"step": values["step"], "weights": values["weights"]}
            values |= {"format_version": 2, "models": [base, trained]}
            for measure in values["measures"].values():
                measure["means"] = [measure["base"], measure["trained"]]
                measure["differences"] = [None, measure["difference"]]
        return cls.model_validate(values)


def prompt_hashes(records: Iterable[CompletionRecord]) -> list[str]:
    """Hash each prompt once. System prompts, case and spacing make no difference."""
    last = {record["position"]: record for record in records}
    return [record.get("task") or prompt_hash(record["prompt"]).hex() for record in last.values()]


def write_result(
    run: StoragePath, name: str, result: Result, completions: Mapping[str, Sequence[CompletionRecord]]
) -> StoragePath:
    """Write a result's folder, and return it. The completions come first, so that a result never lacks them."""
    folder = run / FOLDER / name
    for file, records in completions.items():
        atomic_write(folder / file, as_json_lines(records))
    atomic_write(folder / _RESULT, result.model_dump_json(indent=2).encode())
    return folder


def write_last_result(run: StoragePath, printed: dict[str, Any]) -> None:
    """Replace `evaluation.json`. If it holds the only copy of a result, that moves to `evaluations/` first."""
    last = _read(run / _LAST)
    if last and not last.created:
        atomic_write(run / FOLDER / f"{_UNNAMED}-step-{last.models[-1].step}" / _RESULT, (run / _LAST).read_bytes())
    atomic_write(run / _LAST, json.dumps(printed, indent=2).encode())


def read_results(run: StoragePath) -> dict[str, Result]:
    """Return every result by its file's path in the run folder, oldest first."""
    files = [f"{FOLDER}/{name}/{_RESULT}" for name, size in sorted(listing(run / FOLDER).items()) if size is None]
    results = {file: result for file in files if (result := _read(run / file))}
    last = _read(run / _LAST)
    if last and last.created not in {result.created for result in results.values()}:
        results[_LAST] = last
    return dict(sorted(results.items(), key=lambda item: item[1].created))


def _read(file: StoragePath) -> Result | None:
    try:
        with suppress(FileNotFoundError):
            return Result.parse(file.read_bytes())
    except (ValueError, LookupError, TypeError, AttributeError):
        log.warning("%s is damaged, or is from a newer release, so it is left out.", file)
    return None
