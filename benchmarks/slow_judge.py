"""What a judge that takes as long as a step costs at `max_staleness` 2, against the same run without it.

    python benchmarks/slow_judge.py --data gsm8k/train.jsonl

The built-in `judge` asks a scripted server on loopback, which takes the first run's step time over each reply. Its
verdict is always the same, so both runs do the same work. Times are means, since a median would hide a stall in every
third step, and leave out the steps in which the pipeline fills and drains. The last line is JSON.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from timed_runs import run_pipeline
from work import GROUP, parser, prepare

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.judges import scripted_server, verdict

STALENESS = 2
FILLING = STALENESS + 1  # these batches start together


def main() -> None:
    options = parser(__doc__, prompts=2, new_tokens=16, steps=6).parse_args()
    work = prepare(options, FILLING + options.steps + STALENESS, even=True)

    def step_times(folder: Path, *more_rewards: dict[str, Any]) -> list[float]:
        settings = work.settings(folder)
        settings["rollout"]["max_staleness"] = STALENESS
        settings["rewards"] += more_rewards
        return [round(step["seconds"], 3) for step in run_pipeline(settings).steps[FILLING:-STALENESS]]

    with tempfile.TemporaryDirectory() as folder:
        alone = step_times(Path(folder, "alone"))
        delay = statistics.mean(alone)
        with scripted_server(lambda _: verdict(5), delay) as server:
            args = {"model": "scripted", "base_url": server.url, "rubric": "Is it right?", "cache": False}
            args["max_in_flight"] = FILLING * work.prompts * GROUP
            judged = step_times(Path(folder, "judged"), {"fn": "judge", "args": args, "timeout_s": 60 + 2 * delay})
    result = {
        "without_judge_s": alone,
        "with_judge_s": judged,
        "reply_s": round(delay, 3),
        "completions": len(work.rows) * GROUP,
        "replies": len(server.answered),
        "step_time_ratio": round(statistics.mean(judged) / delay, 3),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
