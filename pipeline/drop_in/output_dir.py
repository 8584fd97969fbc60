"""Making `output_dir` ready for a run that starts afresh, or from a checkpoint of the script's choice."""

import itertools
import logging
import os
import shutil
from pathlib import Path

from actors.errors import InputError
from pipeline.checkpoint_files import CURSOR
from pipeline.run_folder import CONTENTS, RunFolder

log = logging.getLogger("grpo")

STARTING_MODELS = "starting_models"  # it stays in place, because adapters name their base by its path
BEST, STATE = "best", "trainer_state.json"

_OF_A_RUN = (BEST, STATE, *CONTENTS)
_HISTORY = [name for name in _OF_A_RUN if name not in ("checkpoints", "model", "report.html", "evaluation.json")]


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


def make_ready(output_dir: Path, checkpoint: Path | None) -> None:
    """Nothing is deleted: a run that would be in the way moves to `earlier/`."""
    folder = RunFolder(output_dir)
    if checkpoint and checkpoint in folder.checkpoints()[-1:]:
        return
    with folder.locked():
        names = [path.name for path in output_dir.glob("checkpoint-*")]
        names += [name for name in _OF_A_RUN if (output_dir / name).exists()] if folder.saved_config() else []
        if names:
            kept = next(path for n in itertools.count(1) if not (path := output_dir / "earlier" / str(n)).exists())
            kept.mkdir(parents=True)
            for name in names:
                (output_dir / name).rename(kept / name)
            log.warning("%s held an earlier run, which is now in %s.", output_dir, kept)
            if checkpoint and checkpoint.parents[1] == output_dir:
                checkpoint = kept / checkpoint.relative_to(output_dir)
        if checkpoint:
            for name in (f"checkpoints/{checkpoint.name}", *_HISTORY):
                if (source := checkpoint.parents[1] / name).exists():
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, output_dir / name)


def link_checkpoints(output_dir: Path) -> None:
    """Scripts look for `output_dir/checkpoint-N`, where TRL puts them."""
    for link in output_dir.glob("checkpoint-*"):
        if link.is_symlink() and not link.exists():
            link.unlink()
    for checkpoint in RunFolder(output_dir).checkpoints():
        if not os.path.lexists(link := output_dir / checkpoint.name):
            try:
                link.symlink_to(Path("checkpoints", checkpoint.name), target_is_directory=True)
            except OSError:  # a file system without links
                return
