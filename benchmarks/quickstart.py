"""Time `grpo train examples/quickstart.yaml`, and sample the memory of all its processes.

    python benchmarks/quickstart.py trl.seed=1 [section.key=value ...]

The last line is JSON. Memory is PSS, which counts a shared page once, so this needs Linux.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

CONFIG = Path(__file__).parents[1] / "examples" / "quickstart.yaml"


def memory(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def main(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        began, peak = time.monotonic(), 0
        run = psutil.Popen([sys.executable, "-m", "pipeline", "train", CONFIG, *overrides, f"output_dir={folder}"])
        while run.poll() is None:
            peak = max(peak, memory(run))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                run.wait(5)
        seconds = time.monotonic() - began
        if not Path(folder, "model").exists():
            sys.exit("the run failed")
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    accuracy = {line["step"]: line["eval/rewards/correctness"] for line in lines if "eval/reward" in line}
    print(json.dumps({"seconds": round(seconds), "peak_gb": round(peak / 1e9, 2), "correctness": accuracy}))


if __name__ == "__main__":
    main(sys.argv[1:])
