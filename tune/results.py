"""The files that a sweep leaves beside its trials."""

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
    values = blueprint.trial_draft(board.best.entry.values, str(folder / "best")).values
    heading = f"# The settings of {board.best.entry.name}, which leads this sweep. Run it with: grpo train best.yaml\n"
    write_whole(folder / "best.yaml", (heading + yaml_text.dump(values)).encode())
