"""Stock `GRPOTrainer`, set up from a config of the pipeline. As a program, it is the process that vs_trl.py times."""

import functools
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from work import GROUP, Row


def environment(tuned: bool) -> dict[str, str]:
    """Every core, as in the pipeline, and if `tuned` its settings for glibc's allocator."""
    from actors.runtime.placement import Placement

    variables = Placement(1, 1, threads=len(os.sched_getaffinity(0))).env_vars()
    del variables["CUDA_VISIBLE_DEVICES"]  # TRL gets any GPU that the pipeline gets
    return {name: value for name, value in variables.items() if tuned or not name.startswith(("MALLOC_", "GLIBC_"))}


def stock_trainer(settings: dict[str, Any], rows: list[Row], folder: Path, options: dict[str, Any], **more: Any) -> Any:
    """In float32 and without gradient checkpointing, unless `options` say otherwise. `more` goes to the trainer."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    import rewards

    defaults = {
        "per_device_train_batch_size": settings["rollout"]["completions_per_step"],
        "reward_weights": [each["weight"] for each in settings["rewards"]],
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    }
    given = {key: value for key, value in settings["trl"].items() if key != "eval_steps"}
    return GRPOTrainer(
        settings["model"],
        [functools.partial(getattr(rewards, each["fn"]), **each.get("args", {})) for each in settings["rewards"]],
        GRPOConfig(str(folder), **defaults | given | options),
        Dataset.from_list(rows),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **settings["lora"]),
        **more,
    )


def timed_steps(trainer: Any) -> list[dict[str, float]]:
    """Trains. The methods are only wrapped in a clock, so the work is TRL's own."""
    import torch
    from transformers import TrainerCallback

    steps: list[dict[str, float]] = []
    spent: dict[str, float] = defaultdict(float)

    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.time()

    def clocked(method: Callable[..., Any], stage: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if stage == "reference" and torch.is_grad_enabled():  # the same method serves training
                return method(*args, **kwargs)
            began, result = now(), method(*args, **kwargs)
            spent[stage] += now() - began
            spent["tokens"] += sum(map(len, result[1])) if stage == "generation" else 0
            return result

        return call

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.began = now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds = (ended := now()) - self.began
            training = seconds - spent["generation"] - spent["scoring"] - spent["reference"]
            steps.append({"ended": ended, "seconds": seconds, **spent, "training": training})
            print(f"TRL's step {len(steps)} took {seconds:.1f} s", file=sys.stderr)
            spent.clear()
            self.began = ended

    trainer._generate = clocked(trainer._generate, "generation")
    trainer._calculate_rewards = clocked(trainer._calculate_rewards, "scoring")
    trainer._get_per_token_logps_and_entropies = clocked(trainer._get_per_token_logps_and_entropies, "reference")
    trainer.add_callback(Clock())
    trainer.train()
    return steps


def _rows(settings: dict[str, Any]) -> list[Row]:
    return [json.loads(line) for line in Path(settings["data"]["train"]).read_text().splitlines()]


def _train(settings: dict[str, Any], options: dict[str, Any], result: Path) -> None:
    result.write_text(json.dumps(timed_steps(stock_trainer(settings, _rows(settings), result.parent, options))))


def _try(settings: dict[str, Any], trials: list[dict[str, Any]], result: Path) -> None:
    """Adds a line for each trial: its seconds of reference pass and training, scaled to a whole batch.

    Those are all that the settings change. So the last batch is sampled once, and each trial trains twice on an even
    selection of its rows, first to warm up.
    """
    import gc

    import torch

    rows, size = _rows(settings), settings["rollout"]["completions_per_step"]
    if not (sampled := result.with_name("sampled.json")).exists():
        chats = [row["prompt"] for row in rows[-size // GROUP :] for _ in range(GROUP)]
        ids = stock_trainer(settings, rows, result.parent, {})._generate(chats)
        sampled.write_text(json.dumps(ids[:2]))
    prompt_ids, completion_ids = json.loads(sampled.read_text())

    for options in trials:
        gc.collect()
        count = max(GROUP, micro := options["per_device_train_batch_size"])
        chosen = [number * size // count for number in range(count)]
        replayed = {
            "prompt_ids": [prompt_ids[number] for number in chosen],
            "completion_ids": [completion_ids[number] for number in chosen],
            "logprobs": None,
        }
        options = options | {"gradient_accumulation_steps": count // micro, "max_steps": 2, "use_vllm": False}
        try:
            _, step = timed_steps(
                stock_trainer(settings, rows, result.parent, options, rollout_func=lambda *_, given=replayed: given)
            )
            seconds = (step["reference"] + step["training"]) * size / count
        except torch.OutOfMemoryError:
            seconds = None
        with result.open("a") as file:
            print(json.dumps(seconds), file=file)


if __name__ == "__main__":
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    {"train": _train, "try": _try}[sys.argv[1]](*json.loads(sys.argv[3]), Path(sys.argv[2]))
