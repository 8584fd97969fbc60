"""Time `grpo train examples/quickstart.yaml`, and sample the memory of all its processes.

    python benchmarks/quickstart.py trl.seed=1 [section.key=value ...]

The last line is JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

from processes import measure

CONFIG = Path(__file__).parents[1] / "examples" / "quickstart.yaml"


def main(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = measure([sys.executable, "-m", "pipeline", "train", CONFIG, *overrides, f"output_dir={folder}"])
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    accuracy = {line["step"]: line["eval/rewards/correctness"] for line in lines if "eval/reward" in line}
    print(json.dumps({"seconds": round(seconds), "peak_gb": round(peak, 2), "correctness": accuracy}))


if __name__ == "__main__":
    main(sys.argv[1:])
