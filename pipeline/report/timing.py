"""Where a run's time went."""

from collections.abc import Sequence
from datetime import timedelta

from pipeline.report.bottleneck import BESIDE, PARTS, busy_shares, seconds, verdict
from pipeline.report.charts import Series, line_chart
from pipeline.report.page import Block, grid, part, table
from pipeline.run_folder.readers import Line


def duration(total: float) -> str:
    return f"{total:.1f} s" if total < 60 else str(timedelta(seconds=round(total)))


def timing(lines: Sequence[Line]) -> list[Block]:
    def series_of(keys: Sequence[str]) -> list[Series]:
        return [
            Series(key.removeprefix("time/"), points)
            for key in keys
            if (points := [(line["step"], line[key]) for line in lines if key in line])
        ]

    spent = {name: seconds(lines, f"time/{name}") for name in PARTS | BESIDE}
    drawn = {
        "Seconds a step": series_of(["step_time", *(f"time/{name}" for name in spent if name != "evaluation")]),
        "Tokens a second": series_of(["time/tokens_per_second", "time/throughput"]),
    }
    charts = [line_chart(title, series, "step") for title, series in drawn.items() if series]
    if not (limit := verdict(lines)):
        return ["This run recorded only the time of whole steps.", grid(charts)] if charts else []

    whole = sum(spent[name] for name in PARTS)
    labels = PARTS | {name: f"{label} (overlaps the above)" for name, label in BESIDE.items()}
    rows = [
        [label, duration(spent[name]), f"{spent[name] / whole:.0%}", part("bar", min(spent[name] / whole, 1))]
        for name, label in labels.items()
        if spent[name]
    ]
    blocks: list[Block] = [limit, table(["Part", "Time", "Share", ""], rows)]
    if shares := busy_shares(lines):
        rows = [
            [name.capitalize(), f"{busy:.0%}", f"{1 - busy:.0%}", part("bar", busy)] for name, busy in shares.items()
        ]
        blocks.append(table(["Stage", "Busy", "Waiting", ""], rows))
    return [*blocks, grid(charts)]
