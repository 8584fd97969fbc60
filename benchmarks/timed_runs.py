"""Running the pipeline as a user would, and summing up the steps of a run."""

import itertools
import json
import os
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from processes import Usage, watch

Step = dict[str, float]  # `ended`, as `time.time` gives it; `seconds`; `tokens`; and the seconds of each stage


@dataclass(frozen=True)
class Run:
    usage: Usage
    steps: list[Step]  # the first is the warm-up

    def median(self, key: str) -> float:
        return statistics.median(step[key] for step in self.steps[1:])

    def figures(self) -> dict[str, Any]:
        warm_up, *timed = self.steps
        stages = [key for key in warm_up if key not in ("ended", "seconds", "tokens")]
        return {
            "start_up_s": round(warm_up["ended"] - warm_up["seconds"] - self.usage.began, 1),
            "step_s": round(self.median("seconds"), 3),
            "stages_s": {stage: round(self.median(stage), 3) for stage in stages},
            "each_step_s": [round(step["seconds"], 3) for step in timed],
            "tokens_a_step": round(statistics.mean(step["tokens"] for step in timed)),
            "peak_gb": round(self.usage.peak_gb, 2),
        }


def one_machine() -> dict[str, str]:
    """An environment that joins no cluster, and sees one GPU at most."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return dict(os.environ) | {"RAY_ADDRESS": "local", "CUDA_VISIBLE_DEVICES": first_gpu}


def run_pipeline(settings: dict[str, Any]) -> Run:
    """A step lasts from the driver's record of the one before to its own, so that no gap between them is left out."""
    folder = Path(settings["output_dir"])
    (config := folder.with_name("config.yaml")).write_text(json.dumps(settings))
    usage = watch([sys.executable, "-m", "pipeline", "train", config], one_machine())

    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    ends = [file.stat().st_mtime for file in sorted(folder.glob("completions/train-*.jsonl"))]
    spans = itertools.pairwise([ends[0] - lines[0]["step_time"], *ends])
    steps = [
        {
            "ended": ended,
            "seconds": ended - began,
            "tokens": line["completions/mean_length"] * settings["rollout"]["completions_per_step"],
            "generation": line["time/generator"],
            "scoring": line["time/scoring"],
            "reference": line["time/reference"],
            "training": line["time/learner"] - line["time/reference"],
            "weights": line["time/weights"],
        }
        for line, (began, ended) in zip(lines, spans, strict=True)
    ]
    return Run(usage, steps)


def coordination_share(run: Run) -> float:
    """At staleness 0, the share of a step in which neither the engine nor the learner computes."""
    computed = [(s["generation"] + s["reference"] + s["training"]) / s["seconds"] for s in run.steps[1:]]
    return 1 - statistics.median(computed)
