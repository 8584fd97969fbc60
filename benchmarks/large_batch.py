"""Ten times the completions a step: the ratios of a step's time, and of the learner's peak memory.

    python benchmarks/large_batch.py --data gsm8k/train.jsonl

Questions are of about one length, so that ten times as many are ten times the work. Times are medians, without a
warm-up step. Memory is the RSS of the learner's process. The last line is JSON.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from timed_runs import run_pipeline
from work import GROUP, parser, prepare

TIMES = 10
LEARNER = "ray::RayTrainWorker"


def main() -> None:
    options = parser(__doc__, prompts=4, new_tokens=16, steps=3).parse_args()
    batches = 1 + options.steps
    large = prepare(argparse.Namespace(**vars(options) | {"prompts": TIMES * options.prompts}), batches, even=True)
    small = replace(
        large, rows=large.rows[::TIMES], prompts=options.prompts, prompt_tokens=large.prompt_tokens[::TIMES]
    )

    sides = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, work in {"small": small, "large": large}.items():
            run = run_pipeline(work.settings(Path(folder, name)))
            learner = max(peak for title, peak in run.usage.by_title.items() if title.startswith(LEARNER))
            sides[name] = {"completions": work.prompts * GROUP, **run.figures(), "learner_gb": round(learner, 3)}
            print(name, sides[name], flush=True)
    keys = {"tokens_ratio": "tokens_a_step", "time_ratio": "step_s", "learner_memory_ratio": "learner_gb"}
    print(json.dumps(sides | {name: round(sides["large"][key] / sides["small"][key], 2) for name, key in keys.items()}))


if __name__ == "__main__":
    main()
