"""`output_dir` as TRL scripts expect it: a fresh start or a named checkpoint."""

import itertools
import json
import logging
import os
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.runtime.storage import atomic_write
from pipeline.drop_in.best import STATE, best_in_root
from pipeline.run_folder.checkpoint_files import CURSOR
from pipeline.run_folder.folder import CONTENTS, RunFolder

log = logging.getLogger("grpo")

STARTING_MODELS = "starting_models"  # This folder never moves, because adapters name their base by its path.

_HISTORY = [name for name in CONTENTS if name not in ("checkpoints", "model", "report.html", "evaluation.json")]


def wanted_checkpoint(output_dir: Path, asked: Any, in_config: Any) -> Path | None:
    """Returns the checkpoint to resume from. `asked` is the argument of `train`, which overrides `in_config`."""
    wanted = in_config if asked is None else asked
    if isinstance(wanted, str):  # A command line gives booleans as text.
        wanted = {"true": True, "false": False, "none": False}.get(wanted.lower(), wanted)
    # A script with resume_from_checkpoint=True in its config also has to work on its first start.
    if wanted is True and asked is None and not RunFolder(output_dir).checkpoints():
        log.warning("resume_from_checkpoint: %s holds no checkpoint of this trainer, so it starts afresh.", output_dir)
        return None
    return find_checkpoint(output_dir, wanted) if wanted else None


def find_checkpoint(output_dir: Path, wanted: bool | str | os.PathLike[str]) -> Path:
    """`wanted` is True, a checkpoint or a run folder."""
    path = output_dir if isinstance(wanted, bool) else Path(wanted).expanduser().resolve()
    found = RunFolder(path).checkpoints()[-1:] or [path]
    checkpoint = Path(str(found[0]))
    if not (checkpoint / CURSOR).exists() or RunFolder(checkpoint.parents[1]).saved_config() is None:
        raise InputError(
            f"resume_from_checkpoint: {path} holds no checkpoint of this trainer. Remove it to start afresh. To go on "
            "from the weights in a checkpoint of TRL's own, give that folder as the model."
        )
    return checkpoint


def prepare_output_dir(output_dir: Path, checkpoint: Path | None) -> Path | None:
    """Moves a run that is in the way to `earlier/`, and deletes nothing. Returns the checkpoint's new path."""
    folder = RunFolder(output_dir)
    if checkpoint and checkpoint in folder.checkpoints()[-1:]:
        return checkpoint
    with folder.locked():
        names = [path.name for path in output_dir.iterdir() if re.fullmatch(rf"checkpoint-\d+|{STATE}", path.name)]
        if folder.saved_config():
            names += ["best"] if best_in_root(output_dir) else []
            names += [name for name in CONTENTS if (output_dir / name).exists()]
        if names:
            candidates = (output_dir / "earlier" / str(number) for number in itertools.count(1))
            kept = next(path for path in candidates if not path.exists())
            kept.mkdir(parents=True)
            for name in names:
                (output_dir / name).rename(kept / name)
            log.warning("%s held an earlier run, which is now in %s.", output_dir, kept)
            if checkpoint and checkpoint.parents[1] == output_dir:
                checkpoint = kept / checkpoint.relative_to(output_dir)
        if checkpoint:
            for name in (f"checkpoints/{checkpoint.name}", STATE, *_HISTORY):
                source = checkpoint.parents[1] / name
                if source.exists():
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, output_dir / name)
    return checkpoint


def save_state(output_dir: Path, state: Any) -> None:
    """Writes atomically, whereas transformers' own `save_to_json` could leave half a file."""
    atomic_write(output_dir / STATE, f"{json.dumps(asdict(state), indent=2, sort_keys=True)}\n".encode())


def link_checkpoints(output_dir: Path) -> None:
    """Links `output_dir/checkpoint-N` to each checkpoint, because that is where TRL scripts look."""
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
