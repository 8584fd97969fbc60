"""The time of a step whose episodes each call a slow tool three times, on the environment pool and in stock TRL.

    python benchmarks/slow_tools.py

Each call waits for a lognormal time, with a median of 1 s and a sigma of 1. The model is a tiny one that has just been
taught to make three calls, so a step is almost all waiting, as it is where a GPU does the sampling. Both trainers run
the same script. Times are means, and leave out the steps in which the pool grows and the pipeline fills. The last line
is JSON.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

CALLS, GROUP = 3, 8
QUESTION = [{"role": "user", "content": "room of Ada?"}]


def make_tool(is_async: bool, waits: Path) -> Callable[..., Any]:
    def draw() -> float:
        seconds = random.SystemRandom().lognormvariate(0, 1)
        with waits.open("a") as file:
            print(seconds, file=file)
        return seconds

    def plain(name: str) -> str:
        time.sleep(draw())
        return "1"

    async def awaited(name: str) -> str:
        await asyncio.sleep(draw())
        return "1"

    tool = awaited if is_async else plain
    tool.__name__, tool.__doc__ = "lookup", "Find a guest's room.\n\nArgs:\n    name: The guest."
    return tool


def save_model(folder: Path) -> Path:
    from tests.agents import call, save_agent

    def conversation(rng: random.Random) -> list[dict[str, Any]]:
        turn = [
            {"role": "assistant", "content": "", "tool_calls": [call(name="Ada")]},
            {"role": "tool", "content": "1"},
        ]
        return [*QUESTION, *turn * CALLS, {"role": "assistant", "content": rng.choice("12")}]

    return save_agent(folder, conversation, steps=400)


def first_room(completions: list[list[dict[str, Any]]], **_: Any) -> list[float]:
    return [float(messages[-1]["content"] == "1") for messages in completions]


def measure(library: Any, model: Path, is_async: bool, episodes: int, skipped: int, steps: int, **more: Any) -> dict:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.monotonic())

    with tempfile.TemporaryDirectory() as folder:
        settings = {"num_generations": GROUP, "per_device_train_batch_size": episodes, "max_steps": skipped + steps}
        settings |= {"max_completion_length": 128, "max_tool_calling_iterations": CALLS, "temperature": 0.5}
        settings |= {"bf16": False, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
        args, waits = library.GRPOConfig(f"{folder}/run", **settings, **more), Path(folder, "waits")
        rows = Dataset.from_list([{"prompt": QUESTION}] * episodes)
        parts = {"peft_config": LoraConfig(r=8), "callbacks": [Clock()], "tools": [make_tool(is_async, waits)]}
        library.GRPOTrainer(str(model), first_room, args, rows, **parts).train()
        seconds = list(map(float, waits.read_text().split()))
    return {
        "step_s": round((ends[-1] - ends[skipped - 1]) / steps, 2),
        "calls_an_episode": round(len(seconds) / episodes / len(ends), 2),
        "mean_wait_s": round(statistics.mean(seconds), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=32, help="in a step")
    parser.add_argument("--steps", type=int, default=8, help="to measure; TRL with plain tools gets a quarter as many")
    parser.add_argument("--engine", nargs="+", default=["transformers"], choices=["transformers", "vllm"])
    parser.add_argument("--staleness", nargs="+", type=int, default=[0], help="each value plus 1 should divide --steps")
    parser.add_argument("--tools", nargs="+", default=["plain", "async"], choices=["plain", "async"])
    options = parser.parse_args()
    os.environ.update(RAY_ADDRESS="local", HF_HUB_DISABLE_TELEMETRY="1")
    import trl

    import pipeline

    result: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder))
        for kind in options.tools:
            is_async = kind == "async"
            steps = options.steps if is_async else max(2, options.steps // 4)  # a sum of many waits varies little
            result[kind] = figures = {"trl": measure(trl, model, is_async, options.episodes, 1, steps)}
            for engine in options.engine:
                for staleness in options.staleness:
                    overrides = [f"generators.engine={engine}", f"rollout.max_staleness={staleness}"]
                    overrides += ["environment_pool.min_workers=2"]  # the default; any such key moves the tools there
                    ours = measure(
                        pipeline, model, is_async, options.episodes, staleness + 1, options.steps, overrides=overrides
                    )
                    ratio = round(figures["trl"]["step_s"] / ours["step_s"], 1)
                    figures[f"{engine}, staleness {staleness}"] = ours | {"ratio": ratio}
                    print(json.dumps(result), file=sys.stderr)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
