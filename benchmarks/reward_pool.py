"""Measure the reward pool through `grpo score`.

    python benchmarks/reward_pool.py

Rates run from the first call's start to the last one's end, as the reward or the server sees them, so they leave out
the start of Ray. The last line is JSON. Memory is USS, so this needs Linux.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from pipeline.cluster.connect import private_ray
from tests.commands import titled
from tests.judges import scripted_server
from tests.pools import running_pool, scores, until

WAITS = """
import time

def one_second(completions):
    began = time.time()
    time.sleep(1)
    with open("calls", "a") as file:
        print(began, time.time(), file=file)
    return [1] * len(completions)
"""


def score(folder: Path, reward: dict[str, Any], groups: int, size: int = 1, **pool: int) -> None:
    rows = [{"prompt": f"task {g}", "completion": f"text {g}.{n}"} for g in range(groups) for n in range(size)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {"model": "unused", "data": {"train": "rows.jsonl"}, "rewards": [reward], "reward_pool": pool}
    (folder / "config.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "pipeline", "score", "config.yaml", "rows.jsonl"]
    lines = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    if sum(json.loads(line)["reward"] is not None for line in lines) != len(rows):
        sys.exit("some rows were not scored")


def blocking(folder: Path) -> dict[str, float]:
    (folder / "waits.py").write_text(WAITS)

    def rate(calls: int, smallest: int, largest: int) -> float:
        (folder / "calls").write_text("")
        score(folder, {"fn": "waits.py:one_second"}, calls, min_workers=smallest, max_workers=largest)
        times = [float(word) for word in (folder / "calls").read_text().split()]
        return calls / (max(times) - min(times))

    one = rate(20, 1, 1)
    return {"speedup_16_workers": rate(320, 16, 16) / one, "speedup_growing_from_1_to_16": rate(320, 1, 16) / one}


def judging(folder: Path) -> dict[str, float]:
    with scripted_server(delay_s=2) as server:
        reward = {
            "fn": "judge",
            "args": {"model": "m", "base_url": server.url, "rubric": "Good?", "max_in_flight": 1024},
        }
        score(folder, reward, 1000, size=8)
        first_pass, seconds = len(server.requests), server.answered[-1] - server.requests[0].at
        score(folder, reward, 1000, size=8)
    return {"verdicts_a_second": first_pass / seconds, "requests_in_second_pass": len(server.requests) - first_pass}


async def at_rest(url: str) -> dict[str, float]:
    def own_mb(title: str) -> list[float]:
        return [process.memory_full_info().uss / 1e6 for process in titled(psutil.Process(), title)]

    with tempfile.TemporaryDirectory() as folder:
        rewards = [{"fn": lambda completions: time.sleep(1) or [1]}, {"fn": "correctness"}, {"fn": "strict_format"}]
        rewards.append({"fn": "judge", "args": {"model": "m", "base_url": url, "rubric": "Good?"}})
        async with running_pool(rewards, Path(folder), min_workers=2) as pool:
            await scores(pool, *([f"Answer: {number}"] for number in range(200)))
            largest, idle_since = pool.size, time.monotonic()
            memory = {"worker_mb": max(own_mb("ray::RewardWorker")), "judge_worker_mb": max(own_mb("ray::AsyncReward"))}
            await until(lambda: len(titled(psutil.Process(), "ray::RewardWorker")) == 2)
            return memory | {"workers_when_busy": largest, "seconds_to_min_workers": time.monotonic() - idle_since}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        figures = blocking(Path(folder)) | judging(Path(folder))
    with private_ray(gpus=0), scripted_server() as server:
        figures |= asyncio.run(at_rest(server.url))
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
