"""Opening a run folder for the commands that come after training."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.masking import leaves
from actors.runtime.scratch import scratch_folder
from actors.runtime.storage import StoragePath, listing, locate
from actors.scoring.config import RewardConfig
from actors.scoring.states import States
from pipeline.config.load import load_config
from pipeline.config.schema import Config, allowing_masks
from pipeline.data.config import FROM_ENVIRONMENT
from pipeline.inputs.reward_files import edited_files, recorded_digests, reward_digests
from pipeline.inputs.schedule import TrainingPosition
from pipeline.report.selection import is_sweep, sweep_winner
from pipeline.run_folder import checkpoint_files
from pipeline.run_folder.best import checkpoint_at, read_choice
from pipeline.run_folder.checkpoint_files import checkpoint_damage, model_damage, step_of, weights_damage
from pipeline.run_folder.copies import files_digest
from pipeline.run_folder.folder import RunFolder
from pipeline.run_folder.readers import read_lines, read_metrics, require_config
from pipeline.run_folder.remote import open_run_folder

log = logging.getLogger("grpo")

_PATH_KEY = re.compile(r"(model|data\.(train|eval)(\.\d+)?\.path)(\.\d+)?")
_OBJECT_FORMS = {  # what to give in place of a Python object, by its key
    r"data\.\w+(\.\d+)?\.path": "FILE",
    r"rewards\.\d+\.fn|tools\.\d+": "FILE.py:FUNCTION",
    r"environment(\..+)?": "FILE.py:CLASS",
}


@dataclass(frozen=True)
class TrainedRun:
    """A run, with the weights that a command should use."""

    name: str  # as the user gave it
    folder: StoragePath
    config: Config  # with the overrides
    saved: dict[str, Any]  # config.yaml as it is stored
    weights: Path  # a local folder, even if the run is in an object store
    cursor: TrainingPosition
    reward_states: States

    @cached_property
    def fingerprint(self) -> str:
        """Hash the weights. Their step would not identify them, because a run can start over."""
        return files_digest(sorted(self.weights.glob("*.safetensors")))

    def recorded_prompts(self) -> list[Any]:
        """Return some prompts that the run trained on, unless `trl.log_completions` was off."""
        names = [name for name in listing(self.folder / "completions") if name.endswith(".jsonl") and name[0] != "."]
        with suppress(OSError, ValueError, KeyError):
            return [record["prompt"] for record in read_lines(self.folder / "completions" / max(names))]
        return []


def find_run(name: str) -> tuple[StoragePath, StoragePath | None]:
    """Return the run folder, and the checkpoint if `name` is one. `model/` and `config.yaml` stand for their run.

    A sweep stands for its winner.
    """
    try:
        place = locate(name)
        checkpoint = place if re.fullmatch(r"checkpoint-\d+", place.name) and place.exists() else None
        if checkpoint:
            place = place.parent.parent
        elif place.name in ("model", "config.yaml") and not (place / "config.yaml").is_file():
            place = place.parent
        if is_sweep(place):
            place = _winner(place)
        require_config(place)
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise InputError(f"cannot open the run: {error}.") from None
    return place, checkpoint


def _winner(sweep: StoragePath) -> StoragePath:
    winner = sweep_winner(sweep)
    if not winner:
        raise InputError(
            f"the sweep in {sweep} has no winner, because no trial has a result or all ended below the base model. "
            f"Give one of its trials, as in {sweep / 'trial-001'}."
        )
    if not (winner / "config.yaml").is_file():
        raise InputError(
            f"{winner}, which won the sweep, is gone. Train it again with grpo train {sweep / 'best.yaml'}."
        )
    log.info("Using %s, which leads the sweep.", winner.name)
    return winner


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
def open_run(
    name: str, overrides: Sequence[str] = (), trust_folder: bool = True, uses_rewards: bool = True
) -> Iterator[TrainedRun]:
    """Open a run without writing to it, so that it may still be training.

    This runs no code that the folder names. Without `trust_folder`, its rewards need no secrets, and only `overrides`
    can set `trl.trust_remote_code`. Without `uses_rewards`, they need none either, and overrides of them are left out.
    """
    overrides = [each for each in overrides if uses_rewards or not re.match(r"rewards[.=]", each)]
    if any(re.match(r"data\.eval[.=]", each) and each != "data.eval=null" for each in overrides):
        overrides = ["data.eval_fraction=null", *overrides]
    uses_rewards &= trust_folder
    place, checkpoint = find_run(name)
    folder = open_run_folder(place)
    with ExitStack() as stack:
        try:
            saved = require_config(place)
            source, checkpoint = _weights_to_use(folder, checkpoint)
            is_final = source == folder.model
            choice = read_choice(place) if is_final else None
            cursor, states = _position(place, checkpoint_at(place, choice.step) if choice else checkpoint)
            overrides = overrides if trust_folder else [*_without_trust(saved), *overrides]
            with nullcontext() if uses_rewards else allowing_masks():
                config = load_config(getattr(place, "uri", str(place)), [*_moved_inputs(saved, place), *overrides])
            if choice:
                log.info("The model is %s.", choice)
            if not is_final:
                log.info("Using the checkpoint of step %d, not a final model.", cursor.step)
            # A checkpoint is copied, because a run that is still training may delete it.
            weights = source if is_final and isinstance(source, Path) else stack.enter_context(scratch_folder())
            if weights != source:
                checkpoint_files.copy_model(source, weights)
        except OSError as error:
            raise InputError(f"cannot read the run in {place}: {error}.") from None
        damage = model_damage(weights)
        if damage:
            raise InputError(f"{source} is damaged: {damage}. Give a sound checkpoint of the run instead.")
        if uses_rewards:
            warn_about_edits(place, saved, config, [*config.all_rewards, *config.tool_code])
        shown = str(locate(name)).partition("?")[0] if "://" in name else os.path.normpath(name)  # without credentials
        yield TrainedRun(shown, place, config, saved, weights, cursor, states)


def _weights_to_use(folder: RunFolder, asked_for: StoragePath | None) -> tuple[StoragePath, StoragePath | None]:
    """Return the folder with the newest sound weights, and the checkpoint that they came from if it still exists."""
    if asked_for:
        damage = weights_damage(asked_for)
        if damage:
            raise InputError(f"{asked_for} is damaged: {damage}. Give another checkpoint of the run.")
        return asked_for, asked_for
    checkpoints = folder.checkpoints()
    if not checkpoints and folder.model.exists():
        return folder.model, None
    for checkpoint in reversed(checkpoints):
        damage = weights_damage(checkpoint)
        if checkpoint == checkpoints[-1]:
            model_is_current = folder.model_has_outlived(checkpoint) if damage else folder.holds_final_model()
            if model_is_current:
                return folder.model, checkpoint
        if not damage:
            return checkpoint, checkpoint
        log.warning("%s is damaged: %s.", checkpoint, damage)
    if checkpoints:
        raise InputError(f"every checkpoint in {folder.path} is damaged. Restore one from a backup.")
    raise InputError(f"{folder.path} has no model and no checkpoint yet. Let it train until trl.save_steps.")


def _position(place: StoragePath, checkpoint: StoragePath | None) -> tuple[TrainingPosition, States]:
    if not checkpoint:
        with suppress(InputError, IndexError):
            return TrainingPosition(read_metrics(place / "metrics.jsonl")[-1]["step"]), {}
        return TrainingPosition(), {}
    try:
        return checkpoint_files.read_cursor(checkpoint)
    except InputError:
        if not checkpoint.exists():  # the best one, which only model/ still has
            return TrainingPosition(step_of(checkpoint.name)), {}
        log.warning("%s is damaged: %s. Any state of the rewards is lost.", checkpoint, checkpoint_damage(checkpoint))
        return TrainingPosition(step_of(checkpoint.name)), {}


def validate_no_objects(config: Config, sections: Sequence[str]) -> None:
    """Refuse what these keys got as Python objects, and name the overrides that would supply it."""
    overrides = []
    for keys, value in leaves(config.plain()):
        key = ".".join(keys)
        is_used = any(f"{key}.".startswith(f"{section}.") for section in sections)
        if is_used and isinstance(value, str) and re.fullmatch("<.+>", value) and value != FROM_ENVIRONMENT:
            forms = (form for pattern, form in _OBJECT_FORMS.items() if re.fullmatch(pattern, key))
            overrides += [f"{key.removesuffix('.path') if keys[0] == 'data' else key}={form}" for form in forms]
    if overrides:
        raise InputError(
            "this run got code or data as Python objects, which its folder cannot hold. Save them in files, and "
            f"add: {' '.join(overrides)}"
        )


def warn_about_edits(place: StoragePath, saved: dict[str, Any], config: Config, code: Sequence[RewardConfig]) -> None:
    with suppress(OSError):  # loading the code will report a missing file
        digests = reward_digests(code, config.search_path)
        for name in edited_files(recorded_digests(place, saved), digests):
            log.warning("%s was edited since the run used it, so results may differ from the run's own.", name)


def _without_trust(saved: dict[str, Any]) -> Iterator[str]:
    """Yield overrides that switch `trust_remote_code` off in both places where a config can set it."""
    yield "trl.trust_remote_code=false"
    init = (saved.get("trl") or {}).get("model_init_kwargs") or {}
    if "trust_remote_code" in init:
        yield f"trl.model_init_kwargs={json.dumps({k: v for k, v in init.items() if k != 'trust_remote_code'})}"


def _moved_inputs(saved: dict[str, Any], place: StoragePath) -> Iterator[str]:
    """Yield overrides for the model and the data files that were moved together with the run folder."""
    if not isinstance(place, Path):
        return
    for keys, path in leaves(saved):
        name = ".".join(keys)
        if _PATH_KEY.fullmatch(name) and isinstance(path, str) and os.path.isabs(path) and not os.path.exists(path):
            new = os.path.normpath(os.path.join(str(place), os.path.relpath(path, saved["output_dir"])))
            if os.path.exists(new):
                yield f"{name}={new}"
