"""The files that a sweep leaves beside its trials."""

from pathlib import Path
from typing import Any

from actors.scoring.loading import is_built_in
from actors.storage import write_whole
from pipeline import yaml_text
from tune.blueprint import Blueprint
from tune.leaderboard import Leaderboard
from tune.report import report_html
from tune.tables import trials_csv


def write_results(blueprint: Blueprint, board: Leaderboard) -> None:
    folder = blueprint.folder
    write_whole(folder / "trials.csv", trials_csv(board, list(blueprint.keys)).encode(errors="backslashreplace"))
    write_whole(folder / "report.html", report_html(blueprint, board).encode(errors="backslashreplace"))
    if not board.best:
        (folder / "best.yaml").unlink(missing_ok=True)
        return
    draft = blueprint.trial_draft(board.best.entry.values, str(folder / "best"))
    heading = f"# The settings of {board.best.entry.name}, which leads this sweep. Run it with: grpo train best.yaml\n"
    for reward in draft.values["rewards"]:
        heading += _anchor(reward, draft.folder)
    values = {key: value for key, value in draft.values.items() if value or key == "lora"}
    write_whole(folder / "best.yaml", (heading + yaml_text.dump(values)).encode(errors="backslashreplace"))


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
