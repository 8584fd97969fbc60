"""A run's metrics as charts."""

import re
from collections.abc import Sequence

from pipeline.report.charts import Pair, Series, line_chart
from pipeline.report.page import Block, folded, grid
from pipeline.run_folder.evaluated_prompts import evaluation_label
from pipeline.run_folder.readers import Line

_MAIN = {
    "Spread of rewards within groups": r"reward_std|frac_reward_zero_std",
    "Completion length, in tokens": r"(eval/)?completions/mean_length",
    "Share of completions cut off": r"(eval/)?completions/clipped_ratio",
    "KL from the reference": r"kl|sampled_kl",
    "Entropy": r"entropy",
    "Stage": r"stage",
}
_MORE = {
    "Loss": r"loss",
    "Gradient norm": r"grad_norm",
    "Learning rate": r"learning_rate",
    "Gap between sampler and learner": r"sampling/sampling_logp_difference/mean",
    "Share of tokens clipped": r"clip_ratio/.*|cispo_clip_ratio",
    "Reward failures": r"reward_failures/.*",
    "Staleness": r"staleness",
    "Resampling": r"resample/.*",
    "Judges": r"judges/.*",
}


def curves(lines: Sequence[Line], evaluations: Sequence[Sequence[Line]]) -> list[Block]:
    """`evaluations` has a list for each set of prompts, and each gets a curve of its own."""
    keys = list(dict.fromkeys(key for line in lines for key, value in line.items() if value is not None))
    plain = list(dict.fromkeys(key.removeprefix("eval/") for key in keys))

    def own(prefix: str) -> dict[str, str]:
        return {key: f"(eval/)?{re.escape(key)}" for key in plain if key.startswith(prefix)}

    def charts(patterns: dict[str, str]) -> list[Block]:
        found = {title: [key for key in keys if re.fullmatch(pattern, key)] for title, pattern in patterns.items()}
        series = {title: _series(lines, evaluations, names) for title, names in found.items() if names}
        drawn = [line_chart(title, each, "step") for title, each in series.items()]
        return [grid(drawn)] if drawn else []

    more = charts(_MORE | own("logged/"))
    main = charts({"Total reward": "(eval/)?reward"} | own("rewards/") | _MAIN)
    return [*main, folded("More curves", more)] if more else main


def _series(lines: Sequence[Line], evaluations: Sequence[Sequence[Line]], keys: list[str]) -> list[Series]:
    is_pair = len({key.removeprefix("eval/") for key in keys}) == 1
    series = []
    for key in sorted(keys, key=lambda key: key.startswith("eval/")):
        if not key.startswith("eval/"):
            series.append(Series("training" if is_pair else key, _points(lines, key)))
            continue
        for made in evaluations:
            name = evaluation_label(made[-1]) if is_pair else key
            since = f", from step {made[0]['step']}" if len(evaluations) > 1 else ""
            series.append(Series(name + since, _points(made, key), dashed=True))
    return series


def _points(lines: Sequence[Line], key: str) -> list[Pair]:
    return [(line["step"], line[key]) for line in lines if key in line]
