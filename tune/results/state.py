"""The trials of a sweep folder that is opened to be run: which of them still count, and how new ones are named."""

import itertools
import json
import logging
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from actors.errors import InputError
from actors.masking import MASK, masked, masked_values
from actors.runtime.storage import atomic_write, listing
from pipeline.cluster.judge_storage import SWEEP_FILE
from pipeline.inputs.prompt_sets import DIGEST_VERSION
from pipeline.inputs.reward_files import edited_files, reward_digests
from tune.definition.space import Choice, Point, identity
from tune.definition.spec import SweepSpec, depends_on_length
from tune.results.changes import has_grown, refused_changes, saved_max_steps, values_of_new_keys
from tune.results.outcome import FOLDER, has_results, read_outcome
from tune.results.sweep_file import FORMAT_VERSION, SweepSummary, TrialRecord, read_sweep_file, value_in

log = logging.getLogger("grpo")

_OWN_NAMES = ("trials.csv", "best.yaml", "report.html", "metrics.jsonl", "checkpoints", "trial-001", FOLDER)


class SweepState:
    """Opening it checks that the sweep may resume, and writes nothing."""

    def __init__(self, spec: SweepSpec) -> None:
        self._spec = spec
        self._writing = threading.RLock()
        tune, prepared = spec.tune, spec.widest
        is_trained_on = prepared.held_out.sets.get(spec.metric.set_name, prepared.held_out).is_trained_on
        self.summary = SweepSummary(
            spec.folder,
            spec.base.model,
            spec.space,
            spec.metric,
            spec.base.rewards,
            spec.budget.total,
            is_trained_on,
            prepared.held_out,
        )
        self._definition: dict[str, Any] = {
            "space": masked_values(spec.space.plain()),
            "metric": tune.metric,
            "mode": tune.mode,
            "early_stopping": tune.early_stopping,
            "rungs": [rung.at for rung in spec.rungs],
            "completions": spec.budget.total,
            "data_hashes": [prepared.train.digest(), prepared.held_out.digest()],
            "digest_version": DIGEST_VERSION,
            "on_training_prompts": is_trained_on,
            "reward_digests": reward_digests(prepared.user_code, prepared.config.search_path),
            "model_identity": dict(prepared.model.identity),
            "config": spec.base.plain(),
        }
        saved, present = read_sweep_file(spec.folder), set(listing(spec.folder))
        self.id: str = saved.get("id") or uuid.uuid4().hex[:8]
        self.seconds: float = saved.get("seconds", 0)  # of all the commands that have trained
        self.gpu_seconds: float = saved.get("gpu_seconds", 0)
        self._clock: tuple[float, float] | None = None  # when the seconds were last counted, and the GPUs in use
        self.trials: list[TrialRecord] = []
        self.outdated: list[TrialRecord] = []  # They are not ranked, but their folders stay.
        self.has_grown = False  # The space has new keys or values.
        self._foreign_names = present - {record.name for record in saved.get("trials", [])}
        if saved and self._may_resume(saved):
            self._restore(saved)
        elif not saved and (found := set(_OWN_NAMES) & present):
            raise InputError(f"output_dir {spec.folder} is not a sweep folder, and holds {min(found)}. Choose another.")
        self._known = {_key(record): record for record in self.trials}

    @property
    def searched(self) -> list[TrialRecord]:
        """The trials that are not repeats."""
        return [record for record in self.trials if not record.repeats]

    def get_or_add(self, values: Point, seed: int | None = None, repeats: str | None = None) -> TrialRecord:
        """Returns the trial with these values and seed, and adds it under the next free name if it is new."""
        record = TrialRecord("", values, seed, repeats, max_steps=self._spec.budget.max_steps)
        with self._writing:
            if _key(record) not in self._known:
                last = max(map(_number, [*self.trials[-1:], *self.outdated]), default=0)
                names = (f"trial-{number:03d}" for number in itertools.count(last + 1))
                record.name = next(name for name in names if name not in self._foreign_names)
                self._known[_key(record)] = record
                self.trials.append(record)
            return self._known[_key(record)]

    def replace(self, record: TrialRecord) -> TrialRecord:
        """Adds a new trial in the place of this one, whose repeats become outdated with it."""
        with self._writing:
            del self._known[_key(record)]
            new = self.get_or_add(record.values, record.seed, record.repeats)
            for old in [each for each in self.trials if record.name in (each.name, each.repeats)]:
                old.replaced_by = new.name
                self.trials.remove(old)
                self.outdated.append(old)
            return new

    def edited_rewards(self) -> list[str]:
        """Returns the reward files that have changed since this state was opened."""
        prepared = self._spec.widest
        with suppress(FileNotFoundError):  # An editor may be replacing a file right now.
            digests = reward_digests(prepared.user_code, prepared.config.search_path)
            return edited_files(self._definition["reward_digests"], digests)
        return []

    def count_time(self, since: float, gpus: float) -> None:
        """From now on, every write adds the time that has passed to the sweep's cost."""
        self._clock = since, gpus

    def write(self) -> None:
        with self._writing:
            if self._clock:
                (since, gpus), now = self._clock, time.monotonic()
                self.seconds += now - since
                self.gpu_seconds += (now - since) * gpus
                self._clock = now, gpus
            content = {"format_version": FORMAT_VERSION, "id": self.id, **self._definition}
            content |= {"seconds": round(self.seconds), "gpu_seconds": round(self.gpu_seconds)}
            for key, records in (("trials", self.trials), ("outdated_trials", self.outdated)):
                content[key] = [asdict(record) | {"values": self._stored(record)} for record in records]
            atomic_write(self._spec.folder / SWEEP_FILE, json.dumps(content, indent=1).encode())

    def _stored(self, record: TrialRecord) -> Point:
        """Returns the values to store. A value that holds a secret is stored as its index in the space's list."""
        stored = record.masked_values
        for key, value in record.values.items():
            dimension = self._spec.space.dimensions[key]
            if isinstance(dimension, Choice) and identity(stored[key]) != identity(value):
                stored[key] = {MASK: dimension.index(value)}
        return stored

    def _may_resume(self, saved: dict[str, Any]) -> bool:
        """Rejects a changed sweep, unless the earlier one has no results yet and can simply start over."""
        folder, trials = self._spec.folder, [*saved["trials"], *saved["outdated_trials"]]
        changes = refused_changes(saved, self._definition, self._spec)
        if not changes:
            return True
        folders = [folder / record.name for record in trials]
        has_saved = any(listing(each / name) for each in folders for name in ("checkpoints", "model"))
        # A new trial would mistake the old evaluations in its folder for its own.
        if has_saved or any(map(_has_a_result, trials)) or any(map(has_results, folders)):
            raise InputError(
                f"{folder} holds a sweep that differs in: {'; '.join(changes)}. Its trials could not be ranked with "
                "new ones. Undo that to resume it, or choose another output_dir for a new sweep."
            )
        log.warning("The earlier sweep in %s saved no checkpoint, so this one starts over.", folder)
        return False

    def _restore(self, saved: dict[str, Any]) -> None:
        spec = self._spec
        self.has_grown = has_grown(saved, spec)
        steps_before, added = saved_max_steps(saved, spec), values_of_new_keys(saved, spec)
        for key, value in added.items():
            log.info("The earlier trials trained with %s=%s, and keep their results.", key, value)
        for record in sorted([*saved["trials"], *saved["outdated_trials"]], key=_number):
            if record.status == "pending":  # These are planned again from the config.
                continue
            record.values = {key: value_in(spec.space, key, (record.values | added)[key]) for key in spec.keys}
            record.error = masked(record.error)
            record.max_steps = record.max_steps or steps_before
            is_valid = not record.replaced_by and (
                record.max_steps == spec.budget.max_steps or not depends_on_length(spec.trial_config(record.values).trl)
            )
            (self.trials if is_valid else self.outdated).append(record)

        # If no trial has a result, the failures probably share a cause that the user has now fixed.
        retries = spec.tune.retry_failed or not any(map(_has_a_result, self.trials))
        for record in self.trials:
            if record.status == "running" or (record.status == "failed" and retries):
                record.status, record.error = "interrupted", ""
        if steps_before != spec.budget.max_steps:
            self._change_length(steps_before, [record for record in saved["trials"] if record in self.outdated])

    def _change_length(self, steps_before: int, lost: list[TrialRecord]) -> None:
        """Pauses the trials that a longer sweep takes further, and says which trials it cannot use."""
        total, steps = self._spec.budget.total, self._spec.budget.max_steps
        for record in self.trials:
            used = read_outcome(self.summary, record).used
            if used > total:
                raise InputError(
                    f"{record.name} in {self._spec.folder} has trained on more than the {total} completions of "
                    f"{steps} steps. Set trl.max_steps to {steps_before} or more, or choose another output_dir."
                )
            if _has_a_result(record) and (used == total or record.status == "completed"):
                record.status = "completed" if used == total else "paused"
        if lost:
            log.warning(
                "The learning rate's schedule depends on the run's length, so these trials of %d steps are not the "
                "start of runs of %d steps: %s. They leave the ranking until trl.max_steps is %d again, and their "
                "folders stay. With trl.lr_scheduler_type=constant, trials go on from their checkpoints.",
                *(steps_before, steps, ", ".join(record.name for record in lost), steps_before),
            )


def _key(record: TrialRecord) -> str:
    return identity([record.values, record.seed, record.repeats])


def _number(record: TrialRecord) -> int:
    return int(record.name.removeprefix("trial-"))


def _has_a_result(record: TrialRecord) -> bool:
    return record.status in ("paused", "stopped", "completed")
