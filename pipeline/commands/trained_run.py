"""A run folder, opened for what comes after training."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.runtime.scratch import scratch_folder
from actors.runtime.storage import StoragePath, listing, locate
from actors.scoring.states import States
from pipeline.config.load import load_config
from pipeline.config.schema import Config, allowing_masks
from pipeline.inputs.reward_files import edited_files, recorded_digests, reward_digests
from pipeline.inputs.schedule import TrainingPosition
from pipeline.run_folder.checkpoint_files import copy_model, read_cursor, step_of
from pipeline.run_folder.damage import checkpoint_damage, model_damage, weights_damage
from pipeline.run_folder.folder import RunFolder
from pipeline.run_folder.remote import open_run_folder

log = logging.getLogger("grpo")

_PATHS = ("model", "data.train.path", "data.eval.path")


@dataclass(frozen=True)
class TrainedRun:
    place: StoragePath
    config: Config  # with the overrides
    saved: dict[str, Any]  # config.yaml as it is
    weights: Path  # on this machine
    cursor: TrainingPosition
    reward_states: States

    def fingerprint(self) -> str:
        """Of the weights. A step alone would not do, because a run can start over."""
        digest = hashlib.sha256()
        for path in sorted(self.weights.glob("*.safetensors")):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def recorded_prompts(self) -> list[Any]:
        """Some that it trained on, unless `trl.log_completions` was off."""
        names = [name for name in listing(self.place / "completions") if name.endswith(".jsonl") and name[0] != "."]
        with suppress(OSError, ValueError, KeyError):
            lines = (self.place / "completions" / max(names)).read_bytes().splitlines()
            return [json.loads(line)["prompt"] for line in lines]
        return []


def find_run(name: str) -> tuple[StoragePath, StoragePath | None]:
    """The run folder, and the checkpoint if `name` is one. Its `model/` and its `config.yaml` stand for it too."""
    try:
        place = locate(name)
        checkpoint = place if re.fullmatch(r"checkpoint-\d+", place.name) and place.exists() else None
        if checkpoint:
            place = place.parent.parent
        elif place.name in ("model", "config.yaml") and not (place / "config.yaml").is_file():
            place = place.parent
        if (place / "config.yaml").is_file() and b"format_version" in (place / "config.yaml").read_bytes():
            return place, checkpoint
    except (ValueError, OSError) as error:
        raise InputError(f"cannot open the run: {error}.") from None
    raise InputError(f"{place} is no run folder. Give the folder that grpo train printed: the config's output_dir.")


def empty_folder(name: str) -> StoragePath:
    """Locate the target of an export, and refuse it unless it is new or empty."""
    try:
        target = locate(name)
        is_taken = target.is_file() or bool(listing(target))
    except (ValueError, OSError) as error:
        raise InputError(f"cannot export there: {error}.") from None
    if is_taken:
        raise InputError(f"{target} is not an empty folder, and nothing is overwritten. Remove it, or choose another.")
    return target


@contextmanager
def open_run(name: str, overrides: Sequence[str] = (), trust_folder: bool = True) -> Iterator[TrainedRun]:
    """It only reads, so the run may be under way.

    Without `trust_folder`, no code that the folder names may run: its rewards need no secrets, and only `overrides`
    can set `trl.trust_remote_code`.
    """
    place, checkpoint = find_run(name)
    folder = open_run_folder(place)
    with ExitStack() as stack:
        try:
            saved = folder.saved_config()
            if saved is None:
                raise InputError(f"{place} is no run folder. Give the folder that grpo train printed.")
            source, checkpoint = _weights_to_use(folder, checkpoint)
            is_final = source == folder.model
            cursor, states = _position(place, checkpoint)
            overrides = overrides if trust_folder else [*_without_trust(saved), *overrides]
            with nullcontext() if trust_folder else allowing_masks():
                config = load_config(getattr(place, "uri", str(place)), [*_moved_along(saved, place), *overrides])
            if not is_final:
                log.info("Using the checkpoint of step %d, not a final model.", cursor.step)
            # A run under way deletes its older checkpoints.
            weights = source if is_final and isinstance(source, Path) else stack.enter_context(scratch_folder())
            if weights != source:
                copy_model(source, weights)
        except OSError as error:
            raise InputError(f"cannot read the run in {place}: {error}.") from None
        if damage := model_damage(weights):
            raise InputError(f"{source} is damaged: {damage}. Give a sound checkpoint of the run instead.")
        if trust_folder:
            _point_out_edits(place, saved, config)
        yield TrainedRun(place, config, saved, weights, cursor, states)


def _weights_to_use(folder: RunFolder, asked_for: StoragePath | None) -> tuple[StoragePath, StoragePath | None]:
    """Where they are, and the checkpoint that they come from, if it is still there."""
    if asked_for:
        if damage := weights_damage(asked_for):
            raise InputError(f"{asked_for} is damaged: {damage}. Give another checkpoint of the run.")
        return asked_for, asked_for
    checkpoints = folder.checkpoints()
    if not checkpoints and folder.model.exists():
        return folder.model, None
    for checkpoint in reversed(checkpoints):
        damage = weights_damage(checkpoint)
        if checkpoint == checkpoints[-1] and (
            folder.model_has_outlived(checkpoint) if damage else folder.holds_final_model()
        ):
            return folder.model, checkpoint
        if not damage:
            return checkpoint, checkpoint
        log.warning("%s is damaged: %s.", checkpoint, damage)
    if checkpoints:
        raise InputError(f"every checkpoint in {folder.path} is damaged. Restore one from a backup.")
    raise InputError(f"{folder.path} has no model and no checkpoint yet. Let it train until trl.save_steps.")


def _position(place: StoragePath, checkpoint: StoragePath | None) -> tuple[TrainingPosition, States]:
    if not checkpoint:
        return TrainingPosition(_last_step(place)), {}
    try:
        return read_cursor(checkpoint)
    except InputError:
        log.warning("%s is damaged: %s. Any state of the rewards is lost.", checkpoint, checkpoint_damage(checkpoint))
        return TrainingPosition(step_of(checkpoint.name)), {}


def _point_out_edits(place: StoragePath, saved: dict[str, Any], config: Config) -> None:
    with suppress(OSError):  # loading the rewards says what is missing
        digests = reward_digests(config.all_rewards, config.search_path)
        for name in edited_files(recorded_digests(place, saved), digests):
            log.warning("%s was edited since the run used it, so scores may differ from the run's own.", name)


def _last_step(place: StoragePath) -> int:
    with suppress(FileNotFoundError, ValueError, KeyError, IndexError):
        return json.loads((place / "metrics.jsonl").read_bytes().splitlines()[-1])["step"]
    return 0


def _without_trust(saved: dict[str, Any]) -> Iterator[str]:
    """Overrides for both places where a config can ask for it."""
    yield "trl.trust_remote_code=false"
    if "trust_remote_code" in (init := (saved.get("trl") or {}).get("model_init_kwargs") or {}):
        yield f"trl.model_init_kwargs={json.dumps({k: v for k, v in init.items() if k != 'trust_remote_code'})}"


def _moved_along(saved: dict[str, Any], place: StoragePath) -> Iterator[str]:
    """Overrides for the files that are gone from their place, and lie beside the run folder as they did before."""
    for key in _PATHS if isinstance(place, Path) else ():
        old: Any = saved
        for part in key.split("."):
            old = (old or {}).get(part)
        paths = {f"{key}.{index}": path for index, path in enumerate(old)} if isinstance(old, list) else {key: old}
        for name, path in paths.items():
            if isinstance(path, str) and os.path.isabs(path) and not os.path.exists(path):
                new = os.path.normpath(os.path.join(str(place), os.path.relpath(path, saved["output_dir"])))
                if os.path.exists(new):
                    yield f"{name}={new}"
