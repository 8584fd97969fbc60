"""`sweep.json`: what a sweep is, and which trials it has. Their results are in `outcomes/`."""

import itertools
import json
import logging
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from actors.errors import InputError
from actors.masking import MASK, masked, masked_values
from actors.runtime.storage import atomic_write, listing
from pipeline.inputs.model_identity import validate_same_weights
from pipeline.inputs.prompt_sets import DIGEST_VERSION
from pipeline.inputs.reward_files import edited_files, recorded_digests, reward_digests
from pipeline.run_folder.remote import open_run_folder
from pipeline.run_folder.resume import config_changes, may_change
from tune.definition.space import Choice, Point, identity
from tune.definition.spec import STATE_FILE, SweepSpec
from tune.results.outcome import FOLDER, has_results

log = logging.getLogger("grpo")

FORMAT_VERSION = 1

Status = Literal["pending", "running", "interrupted", "completed", "stopped", "diverged", "failed"]

_OWN_NAMES = ("trials.csv", "best.yaml", "report.html", "metrics.jsonl", "checkpoints", "trial-001", FOLDER)
_OPTIONAL: dict[str, Any] = {"digest_version": 1, "reward_digests": None, "model_identity": {}}
_BEARS_ON_THE_RANKING = (
    *("data.", "eval_only_rewards.", "rollout.", "trl.eval_"),
    *("trl.max_steps", "trl.num_train_epochs", "trl.beta", "trl.learning_rate"),
)


@dataclass
class TrialRecord:
    name: str
    values: Point
    seed: int | None = None  # of a repeat
    repeats: str | None = None  # the leader's name
    status: Status = "pending"
    error: str = ""

    @property
    def has_ended(self) -> bool:
        return self.status not in ("pending", "running", "interrupted")

    @property
    def masked_values(self) -> Point:
        return dict(masked_values(self.values))


class SweepState:
    def __init__(self, spec: SweepSpec) -> None:
        """Only reads the folder."""
        self._spec, self._file, self._writing = spec, spec.folder / STATE_FILE, threading.RLock()
        tune, prepared = spec.tune, spec.widest
        self._definition: dict[str, Any] = {
            "space": masked_values(spec.space.plain()),
            "metric": tune.metric,
            "mode": tune.mode,
            "data_hashes": [prepared.data_hash(), prepared.held_out.digest()],
            "digest_version": DIGEST_VERSION,
            "reward_digests": reward_digests(prepared.rewards, prepared.config.search_path),
            "model_identity": dict(prepared.model.identity),
            "config": spec.base.plain(),
        }
        saved, present = self._read(), set(listing(spec.folder))
        self.id: str = saved.get("id") or uuid.uuid4().hex[:8]
        self.trials: list[TrialRecord] = saved.get("trials", [])
        self._not_ours = present - {entry.name for entry in self.trials}
        if saved:
            self._validate_unchanged(saved)
        elif found := set(_OWN_NAMES) & present:
            raise InputError(f"output_dir {spec.folder} is no sweep folder, and holds {min(found)}. Choose another.")

        while self.trials and self.trials[-1].status == "pending":  # planned anew, as `tune` now has it
            self.trials.pop()
        for entry in self.trials:
            entry.values = {key: self._unmasked(key, value) for key, value in entry.values.items()}
            entry.error = masked(entry.error)
        self._known = {identity([entry.values, entry.seed, entry.repeats]): entry for entry in self.trials}

        has_result = any(entry.status in ("completed", "stopped") for entry in self.trials)
        for entry in self.trials:
            if entry.status == "running" or (entry.status == "failed" and (tune.retry_failed or not has_result)):
                entry.status, entry.error = "interrupted", ""

    def entry(self, values: Point, seed: int | None = None, repeats: str | None = None) -> TrialRecord:
        """The one for these, which is new if need be."""
        with self._writing:
            if (key := identity([values, seed, repeats])) not in self._known:
                last = int(self.trials[-1].name.removeprefix("trial-")) if self.trials else 0
                names = (f"trial-{number:03d}" for number in itertools.count(last + 1))
                self._known[key] = TrialRecord(next(n for n in names if n not in self._not_ours), values, seed, repeats)
                self.trials.append(self._known[key])
            return self._known[key]

    def edited_rewards(self) -> list[str]:
        """The rewards' files that have changed since this was made."""
        prepared = self._spec.widest
        with suppress(FileNotFoundError):  # an editor may be replacing one just now
            return edited_files(
                self._definition["reward_digests"], reward_digests(prepared.rewards, prepared.config.search_path)
            )
        return []

    def write(self) -> None:
        with self._writing:
            trials = [asdict(entry) | {"values": self._stored(entry)} for entry in self.trials]
            record = {"format_version": FORMAT_VERSION, "id": self.id, **self._definition, "trials": trials}
            atomic_write(self._file, json.dumps(record, indent=1).encode())

    def _stored(self, entry: TrialRecord) -> Point:
        """A value that holds a secret is stored as its place in the space's list."""
        stored = entry.masked_values
        for key, value in entry.values.items():
            dimension = self._spec.space.dimensions[key]
            if isinstance(dimension, Choice) and identity(stored[key]) != identity(value):
                stored[key] = {MASK: list(map(identity, dimension.values)).index(identity(value))}
        return stored

    def _unmasked(self, key: str, stored: Any) -> Any:
        dimension = self._spec.space.dimensions[key]
        if isinstance(dimension, Choice) and isinstance(stored, dict) and MASK in stored:
            return dimension.values[stored[MASK]]
        return stored

    def _read(self) -> dict[str, Any]:
        try:
            saved = json.loads(self._file.read_bytes())
            if (version := saved["format_version"]) == FORMAT_VERSION:
                saved = _OPTIONAL | saved
                return {key: saved[key] for key in ("id", *self._definition)} | {
                    "trials": [TrialRecord(**entry) for entry in saved["trials"]]
                }
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._file} is damaged. Restore it, or choose another output_dir.") from None
        raise InputError(
            f"{self._file} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade ray-grpo, or choose another output_dir."
        )

    def _validate_unchanged(self, saved: dict[str, Any]) -> None:
        folder = self._spec.folder
        if not (changes := [*self._changed_settings(saved), *self._changed_inputs(saved)]):
            return
        folders = [folder / entry.name for entry in self.trials]
        has_saved = any(listing(each / name) for each in folders for name in ("checkpoints", "model"))
        is_ranked = any(entry.status in ("completed", "stopped") for entry in self.trials)
        # A new trial would take the evaluations in its folder for its own.
        if has_saved or is_ranked or any(map(has_results, folders)):
            raise InputError(
                f"{folder} holds a sweep that differs in: {'; '.join(changes)}. Its trials could not be ranked with "
                "new ones. Undo that to resume it, or choose another output_dir for a new sweep."
            )
        log.warning("The earlier sweep in %s saved no checkpoint, so this one starts over.", folder)
        self.trials = []

    def _changed_settings(self, saved: dict[str, Any]) -> Iterator[str]:
        for key in ("space", "metric", "mode"):
            if identity(masked_values(saved[key])) != identity(self._definition[key]):
                yield f"tune.{key}"
        for key, text in config_changes(saved["config"], self._spec.base).items():
            is_path = key == "data.eval.path"  # the prompts are compared by their hash
            is_path |= key == "model" and saved["model_identity"] == self._definition["model_identity"]
            if not is_path and (key.startswith(_BEARS_ON_THE_RANKING) or not may_change(key, self._spec.widest)):
                yield text

    def _changed_inputs(self, saved: dict[str, Any]) -> Iterator[str]:
        """What the config names: the prompts, the rewards' files and the model."""
        prepared = self._spec.widest
        sets = {"training": prepared.train, "held-out": prepared.held_out}
        written = datetime.fromtimestamp(self._file.stat().st_mtime) if isinstance(self._file, Path) else None
        for (name, prompts), digest in zip(sets.items(), saved["data_hashes"], strict=True):
            if digest == prompts.digest():
                continue
            if why := prompts.explain(
                digest, saved["digest_version"], prepared.config, prepared.model.tokenizer, written
            ):
                log.info("%s", why)
            else:
                yield f"the {name} prompts or their columns"

        recorded = [saved["reward_digests"]] if saved["reward_digests"] is not None else self._trials_digests()
        edited = {name for each in recorded for name in edited_files(each, self._definition["reward_digests"])}
        yield from (f"the rewards' file {name}, which was edited" for name in sorted(edited))
        try:
            validate_same_weights(saved["model_identity"], prepared.model.identity, prepared.model.source, "")
        except InputError:
            yield f"the weights in {prepared.config.model}"

    def _trials_digests(self) -> Iterator[dict[str, str]]:
        """For a sweep that is stored without its own: each trial has copies of the files that scored it."""
        for folder in (self._spec.folder / entry.name for entry in self.trials):
            if config := open_run_folder(folder).saved_config():
                yield recorded_digests(folder, config)
