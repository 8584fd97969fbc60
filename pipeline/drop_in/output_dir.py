"""`output_dir` as TRL scripts expect it, on a disk or in an object store: a fresh start or a named checkpoint."""

import itertools
import json
import logging
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.runtime.storage import RemotePath, StoragePath, atomic_write, copy_files, listing, remove_tree
from pipeline.config.ray_job import located
from pipeline.drop_in.best import STATE, best_in_root
from pipeline.run_folder.checkpoint_files import CURSOR
from pipeline.run_folder.folder import CONTENTS, RunFolder
from pipeline.run_folder.remote import open_run_folder

log = logging.getLogger("grpo")

_HISTORY = [name for name in CONTENTS if not name.startswith(("checkpoints", "model", "report.html", "evaluation"))]


def wanted_checkpoint(output_dir: StoragePath, asked: Any, in_config: Any) -> StoragePath | None:
    """Returns the checkpoint to resume from. `asked` is the argument of `train`, which overrides `in_config`."""
    wanted = in_config if asked is None else asked
    if isinstance(wanted, str):  # A command line gives booleans as text.
        wanted = {"true": True, "false": False, "none": False}.get(wanted.lower(), wanted)
    # A script with resume_from_checkpoint=True in its config also has to work on its first start.
    if wanted is True and asked is None and not open_run_folder(output_dir).checkpoints():
        log.warning("resume_from_checkpoint: %s holds no checkpoint of this trainer, so it starts afresh.", output_dir)
        return None
    return find_checkpoint(output_dir, wanted) if wanted else None


def find_checkpoint(output_dir: StoragePath, wanted: bool | str | os.PathLike[str]) -> StoragePath:
    """`wanted` is True, a checkpoint or a run folder."""
    path = output_dir if isinstance(wanted, bool) else located(wanted)
    if isinstance(path, RemotePath) and path.name.startswith("checkpoint-") and path.parent.name != "checkpoints":
        path = path.parent / "checkpoints" / path.name  # An object store has no link in TRL's place.
    (checkpoint,) = open_run_folder(path).checkpoints()[-1:] or [path]
    if not (checkpoint / CURSOR).exists() or open_run_folder(checkpoint.parent.parent).saved_config() is None:
        raise InputError(
            f"resume_from_checkpoint: {path} holds no checkpoint of this trainer. Remove it to start afresh. To go on "
            "from the weights in a checkpoint of TRL's own, give that folder as the model."
        )
    return checkpoint


def prepare_output_dir(output_dir: StoragePath, checkpoint: StoragePath | None) -> StoragePath | None:
    """Moves a run that is in the way to `earlier/`, and deletes nothing. Returns the checkpoint's new path."""
    folder = open_run_folder(output_dir)
    if checkpoint and str(checkpoint) in map(str, folder.checkpoints()[-1:]):  # A URI has several spellings.
        return checkpoint
    with folder.locked():
        present = os.listdir(output_dir) if isinstance(output_dir, Path) else listing(output_dir)
        names = [name for name in present if re.fullmatch(rf"checkpoint-\d+|{STATE}", name)]
        if folder.saved_config():
            names += ["best"] if best_in_root(output_dir) else []
            names += [name for name in CONTENTS if name in present]
        if names:
            candidates = (output_dir / "earlier" / str(number) for number in itertools.count(1))
            kept = next(path for path in candidates if not path.exists())
            for name in names:
                _move(output_dir, kept, name)
            log.warning("%s held an earlier run, which is now in %s.", output_dir, kept)
            if checkpoint and str(checkpoint.parent.parent) == str(output_dir):
                checkpoint = kept / checkpoint.parent.name / checkpoint.name
        if checkpoint:
            for name in (f"checkpoints/{checkpoint.name}", STATE, *_HISTORY):
                _copy(checkpoint.parent.parent, output_dir, name)
    return checkpoint


def _move(source: StoragePath, target: StoragePath, name: str) -> None:
    if isinstance(source, Path) and isinstance(target, Path):
        target.mkdir(parents=True, exist_ok=True)
        (source / name).rename(target / name)
        return
    _copy(source, target, name)
    if (source / name).is_file():
        (source / name).unlink()
    else:
        remove_tree(source / name)


def _copy(source: StoragePath, target: StoragePath, name: str) -> None:
    """Copies a file or a folder, if it exists."""
    if (source / name).is_file():
        copy_files(source, target, [name])
    else:
        copy_files(source / name, target / name)


def save_state(output_dir: StoragePath, state: Any) -> None:
    """Writes atomically, whereas transformers' own `save_to_json` could leave half a file."""
    atomic_write(output_dir / STATE, f"{json.dumps(asdict(state), indent=2, sort_keys=True)}\n".encode())


def save_metrics(output_dir: StoragePath, split: str, metrics: dict[str, Any], combined: bool) -> None:
    """Writes the files that transformers' `Trainer.save_metrics` does."""
    atomic_write(output_dir / f"{split}_results.json", json.dumps(metrics, indent=4, sort_keys=True).encode())
    if combined:
        file = output_dir / "all_results.json"
        earlier = json.loads(file.read_bytes()) if file.is_file() else {}
        atomic_write(file, json.dumps(earlier | metrics, indent=4, sort_keys=True).encode())


def link_checkpoints(output_dir: StoragePath) -> None:
    """Links `output_dir/checkpoint-N` to each checkpoint, because that is where TRL scripts look."""
    if not isinstance(output_dir, Path):
        return
    for link in output_dir.glob("checkpoint-*"):
        if link.is_symlink() and link.readlink() == Path("checkpoints", link.name) and not link.exists():
            link.unlink()
    for checkpoint in RunFolder(output_dir).checkpoints():
        link = output_dir / checkpoint.name
        if not os.path.lexists(link):
            try:
                link.symlink_to(Path("checkpoints", checkpoint.name), target_is_directory=True)
            except OSError:  # The file system has no symbolic links.
                return
