"""The files that a sweep leaves beside its trials."""

import hashlib
import logging
from pathlib import Path
from typing import Any

from actors.masking import masked_values
from actors.runtime.storage import StoragePath, atomic_write
from actors.scoring.loading import is_built_in
from pipeline.config import yaml_text
from tune.definition.spec import SweepSpec
from tune.results.leaderboard import Leaderboard, LeaderboardRow
from tune.results.report import report_html
from tune.results.tables import trials_csv

log = logging.getLogger("grpo")

_HEADING, _CHECKSUM = "# The settings of ", b"# Checksum, by which the sweep tells an edit: "


def write_results(spec: SweepSpec, board: Leaderboard) -> None:
    folder = spec.folder
    atomic_write(folder / "trials.csv", trials_csv(board, list(spec.keys)).encode(errors="backslashreplace"))
    atomic_write(folder / "report.html", report_html(spec, board).encode(errors="backslashreplace"))
    _set_aside_if_edited(folder)
    if board.best:
        text = _best_config(spec, board, board.best).encode(errors="backslashreplace")
        atomic_write(folder / "best.yaml", text + _CHECKSUM + _digest(text).encode() + b"\n")
    else:
        (folder / "best.yaml").unlink(missing_ok=True)


def _best_config(spec: SweepSpec, board: Leaderboard, best: LeaderboardRow) -> str:
    draft = spec.trial_draft(best.entry.values, str(spec.folder / "best"))
    standing = "leads this sweep" if board.beats_base(best) else "comes first, but did not beat the base model"
    heading = f"{_HEADING}{best.entry.name}, which {standing}. Run it with: grpo train best.yaml\n"
    for reward in draft.values["rewards"]:
        heading += _anchor(reward, draft.folder)
    values = {key: value for key, value in draft.values.items() if value or key == "lora"}
    if (shown := masked_values(values)) != values:
        heading += "# Secrets are masked. Set the variable that a mask names, or give its key after the command.\n"
    return heading + yaml_text.dump(shown)


def _set_aside_if_edited(folder: StoragePath) -> None:
    """A best.yaml that is not as the sweep wrote it is the user's work, so it is neither replaced nor removed."""
    try:
        found = (folder / "best.yaml").read_bytes()
    except FileNotFoundError:
        return
    text, has_checksum, digest = found.partition(_CHECKSUM)
    is_ours = digest.strip() == _digest(text).encode() if has_checksum else found.startswith(_HEADING.encode())
    if not is_ours:
        atomic_write(kept := folder / f"best-edited-{_digest(found)}.yaml", found)
        log.warning("best.yaml was edited, and the sweep writes it anew. The edited one is kept as %s.", kept)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def _anchor(reward: dict[str, Any], folder: Path) -> str:
    """A module beside the sweep's config is not beside best.yaml. Names its file, or else returns a comment."""
    fn = reward["fn"]
    module, _, function = fn.rpartition(":" if ":" in fn else ".")
    if is_built_in(fn) or module.endswith(".py"):
        return ""
    if (file := folder / f"{module}.py").is_file():
        reward["fn"] = f"{file}:{function}"
    elif (folder / module.partition(".")[0]).is_dir():
        return f"# For the package of {fn}, run it in {str(folder)!r}, or put that on PYTHONPATH.\n"
    return ""
