"""`sweep.json`: what a sweep is, and which trials it has. Their results are in their own run folders."""

import json
import logging
import threading
import uuid
from dataclasses import asdict, dataclass
from typing import Any, Literal

from actors.errors import InputError
from actors.storage import listing, write_whole
from pipeline.resume import config_changes, may_change
from tune.blueprint import Blueprint
from tune.outcome import read_outcome
from tune.space import Point, identity

log = logging.getLogger("grpo")

FORMAT_VERSION = 1
FILE = "sweep.json"

Status = Literal["pending", "running", "interrupted", "completed", "stopped", "diverged", "failed"]

_OWN_NAMES = ("trials.csv", "best.yaml", "report.html", "metrics.jsonl", "checkpoints", "trial-001")
_BEARS_ON_THE_RANKING = (
    *("data.", "eval_only_rewards.", "rollout.", "trl.eval_"),
    *("trl.max_steps", "trl.num_train_epochs", "trl.beta", "trl.learning_rate"),
)


@dataclass
class Entry:
    name: str
    values: Point
    seed: int | None = None  # of a repeat
    repeats: str | None = None  # the leader's name
    status: Status = "pending"
    error: str = ""

    @property
    def has_ended(self) -> bool:
        return self.status not in ("pending", "running", "interrupted")


class Ledger:
    def __init__(self, blueprint: Blueprint) -> None:
        """Only reads the folder."""
        self._file, self._writing = blueprint.folder / FILE, threading.RLock()
        tune, job = blueprint.tune, blueprint.widest
        self._definition = {
            "space": blueprint.space.plain(),
            "metric": tune.metric,
            "mode": tune.mode,
            "data_hashes": [job.data_hash(), job.held_out.digest()],
            "config": blueprint.base.plain(),
        }
        saved = self._read()
        self.id: str = saved.get("id") or uuid.uuid4().hex[:8]
        self.entries: list[Entry] = saved.get("trials", [])
        if saved:
            self._refuse_changes(saved, blueprint)
        elif found := set(_OWN_NAMES) & set(listing(blueprint.folder)):
            raise InputError(
                f"output_dir {blueprint.folder} is no sweep folder, and holds {min(found)}. Choose another."
            )

        while self.entries and self.entries[-1].status == "pending":  # planned anew, as `tune` now has it
            self.entries.pop()
        self._known = {identity([entry.values, entry.seed, entry.repeats]): entry for entry in self.entries}

        has_result = any(entry.status in ("completed", "stopped") for entry in self.entries)
        for entry in self.entries:
            if entry.status == "running" or (entry.status == "failed" and (tune.retry_failed or not has_result)):
                entry.status, entry.error = "interrupted", ""

    def entry(self, values: Point, seed: int | None = None, repeats: str | None = None) -> Entry:
        """The one for these, which is new if need be."""
        with self._writing:
            if (key := identity([values, seed, repeats])) not in self._known:
                self._known[key] = Entry(f"trial-{len(self.entries) + 1:03d}", values, seed, repeats)
                self.entries.append(self._known[key])
            return self._known[key]

    def write(self) -> None:
        with self._writing:
            trials = [asdict(entry) for entry in self.entries]
            record = {"format_version": FORMAT_VERSION, "id": self.id, **self._definition, "trials": trials}
            write_whole(self._file, json.dumps(record, indent=1).encode())

    def _read(self) -> dict[str, Any]:
        try:
            saved = json.loads(self._file.read_bytes())
            if (version := saved["format_version"]) == FORMAT_VERSION:
                return {key: saved[key] for key in ("id", *self._definition)} | {
                    "trials": [Entry(**entry) for entry in saved["trials"]]
                }
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._file} is damaged. Restore it, or choose another output_dir.") from None
        raise InputError(
            f"{self._file} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade ray-grpo, or choose another output_dir."
        )

    def _refuse_changes(self, saved: dict[str, Any], blueprint: Blueprint) -> None:
        if not (changes := self._changes(saved, blueprint)):
            return
        folders = [blueprint.folder / entry.name for entry in self.entries]
        has_saved = any(listing(folder / name) for folder in folders for name in ("checkpoints", "model"))
        # A new trial would take the evaluations in its folder for its own.
        if has_saved or any(read_outcome(folder, saved["metric"]).results for folder in folders):
            raise InputError(
                f"{blueprint.folder} holds a sweep that differs in: {'; '.join(changes)}. Undo that to resume it, or "
                "choose another output_dir for a new sweep."
            )
        log.warning("The earlier sweep in %s saved no checkpoint, so this one starts over.", blueprint.folder)
        self.entries = []

    def _changes(self, saved: dict[str, Any], blueprint: Blueprint) -> list[str]:
        labels = {"space": "tune.space", "metric": "tune.metric", "mode": "tune.mode", "data_hashes": "the prompts"}
        changes = [label for key, label in labels.items() if identity(saved[key]) != identity(self._definition[key])]
        for key, text in config_changes(saved["config"], blueprint.base).items():
            is_path = key == "data.eval.path"  # the prompts are compared by their hash
            if not is_path and (key.startswith(_BEARS_ON_THE_RANKING) or not may_change(key, blueprint.widest)):
                changes.append(text)
        return changes
