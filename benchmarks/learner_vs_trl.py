"""The learner alone against stock `GRPOTrainer`, on one batch of random tokens, with no sampling and no Ray.

    python benchmarks/learner_vs_trl.py --model MODEL [--prompt-tokens 4000]

Both train LoRA r16 with beta 0.04: in bfloat16 on a GPU, or in float32 if there is none. Prompts have nothing
in common, completions have lognormal lengths, and no group is flat. TRL runs with each micro-batch size, with and
without gradient checkpointing. Times are medians of the reference pass and the update, without a warm-up step. The last
line is JSON, and its `speedup` is over the fastest settings of TRL that fit.
"""

import argparse
import gc
import itertools
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stock_trl import stock_trainer, timed_steps
from transformers import AutoTokenizer
from work import GROUP, MODEL, Work, positive

from actors.learning.config import LearnerOptions, LearnerSpec, LoraSection
from actors.learning.trainer import Learner
from actors.model.loading import ModelSource
from actors.types import Batch, Completion, Prompt, Sample

ON_GPU = torch.cuda.is_available()
PRECISION = {"bf16": ON_GPU, "model_init_kwargs": {"dtype": "bfloat16" if ON_GPU else "float32"}}


def read_options() -> argparse.Namespace:
    made = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--model", default=MODEL, help="a Hub id or a folder (%(default)s)")
    made.add_argument("--steps", type=positive, default=3, help="timed steps (%(default)s)")
    made.add_argument("--prompts", type=positive, default=8, help=f"a step, each x {GROUP} (%(default)s)")
    made.add_argument("--prompt-tokens", type=positive, default=200, help="of each prompt (%(default)s)")
    made.add_argument("--new-tokens", type=positive, default=1024, help="at most, and a quarter as the median")
    made.add_argument("--micro-batch-tokens", type=positive, default=16_384, help="the learner's (%(default)s)")
    made.add_argument("--micro-batches", type=positive, nargs="+", default=[2, 8, 32], help="TRL's (%(default)s)")
    options = made.parse_args()
    if torch.cuda.device_count() > 1:  # TRL would spread each micro-batch over them
        made.error("there are several GPUs. Choose one, as with CUDA_VISIBLE_DEVICES=0")
    if any(options.prompts * GROUP % size for size in options.micro_batches):
        made.error(f"--micro-batches should divide the {options.prompts * GROUP} completions of a step")
    return options


def random_samples(options: argparse.Namespace, tokenizer: Any) -> list[Sample]:
    rng, samples = np.random.default_rng(0), []
    words = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
    for _ in range(options.prompts):
        prompt = Prompt(tuple(rng.choice(words, options.prompt_tokens).tolist()))
        for length in (options.new_tokens / 4 * rng.lognormal(0, 0.6, GROUP)).clip(1, options.new_tokens).astype(int):
            ids = (*rng.choice(words, length - 1).tolist(), tokenizer.eos_token_id)
            completion = Completion(prompt, ids, (0.0,) * length, (True,) * length, "stop")
            samples.append(Sample(completion, rng.normal()))
    return samples


def time_learner(settings: dict[str, Any], samples: list[Sample], tokenizer: Any, tokens: int) -> tuple[float, str]:
    """Its seconds per step, and the forward pass that it took."""
    given = {key: value for key, value in settings["trl"].items() if key in LearnerOptions.model_fields}
    options, steps = LearnerOptions.model_validate(given | PRECISION), settings["trl"]["max_steps"]
    source, lora, folder = ModelSource(settings["model"]), LoraSection(**settings["lora"]), Path(settings["output_dir"])
    learner = Learner(LearnerSpec(source, lora, options, steps, folder, tokens, ON_GPU), tokenizer)
    learner.start()
    seconds = [learner.train_on(Batch.of(samples))[0]["time/learner"] or 0.0 for _ in range(steps)]
    return statistics.median(seconds[1:]), learner._forward.kind


def time_trl(settings: dict[str, Any], samples: list[Sample], micro_batch: int, checkpointing: bool) -> float | None:
    """Its seconds per step, or None if it runs out of memory."""
    replayed = {
        "prompt_ids": [list(sample.prompt_ids) for sample in samples],
        "completion_ids": [list(sample.completion.ids) for sample in samples],
        "logprobs": None,
    }
    options = PRECISION | {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": len(samples) // micro_batch,
        "gradient_checkpointing": checkpointing,
        "disable_tqdm": True,
        "logging_strategy": "no",
    }
    rows, folder = [{"prompt": "unused"}] * (len(samples) // GROUP), Path(settings["output_dir"])
    try:
        steps = timed_steps(stock_trainer(settings, rows, folder, options, rollout_func=lambda *_: dict(replayed)))
    except torch.OutOfMemoryError:
        return None
    return statistics.median(step["reference"] + step["training"] for step in steps[1:])


def main() -> None:
    options = read_options()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    samples = random_samples(options, tokenizer)
    rows = [{"prompt": "unused"}] * options.prompts * (1 + options.steps)
    with tempfile.TemporaryDirectory() as folder:
        work = Work(options.model, rows, options.prompts, options.new_tokens, ON_GPU, [], length_only=True)
        settings = work.settings(Path(folder, "work"))
        ours, path = time_learner(settings, samples, tokenizer, options.micro_batch_tokens)
        tried: list[dict[str, Any]] = []
        for size, checkpointing in itertools.product(options.micro_batches, (True, False)):
            gc.collect()  # a trainer refers to itself
            torch.cuda.empty_cache()
            seconds = time_trl(settings, samples, size, checkpointing)
            tried.append({"micro_batch": size, "gradient_checkpointing": checkpointing, "seconds": seconds})
    fastest = min((each["seconds"] for each in tried if each["seconds"]), default=None)
    device = torch.cuda.get_device_name() if ON_GPU else "cpu"
    speedup = fastest and round(fastest / ours, 2)
    print(json.dumps({"device": device, "forward": path, "seconds": ours, "trl": tried, "speedup": speedup}))
    sys.exit(speedup is None)


if __name__ == "__main__":
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    main()
