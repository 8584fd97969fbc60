"""The pipeline against stock `GRPOTrainer` at its fastest: in turn, on the same cores, prompts and rewards.

    python benchmarks/vs_trl.py --data gsm8k/train.jsonl --find      # TRL's fastest settings on this machine
    python benchmarks/vs_trl.py --data gsm8k/train.jsonl [--prompt-tokens 600]

Both sides train LoRA r16 with beta 0.04 in float32. On a GPU they use one, with the base model and the arithmetic in
bfloat16, and vLLM if it is installed.

Times are medians, without a warm-up step. Memory is the host's: peak PSS over all processes. The last line is JSON, and
its `speedup` is over the faster of the TRL variants. learner_vs_trl.py times the learner alone.
"""

import argparse
import importlib.util
import itertools
import json
import math
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import stock_trl
from processes import OutOfMemory, Usage, watch
from timed_runs import Run, coordination_share, one_machine, run_pipeline
from work import GROUP, Work, parser, positive, prepare

MICRO_BATCH, GRADIENT_CHECKPOINTING = 32, False  # TRL's, from --find
FEW_SHOT_MICRO_BATCH = 4  # 32 rows of 170 tokens already take 22 GB
_MICRO_BATCHES = (4, 8, 32)


def read_options() -> argparse.Namespace:
    made = parser(__doc__, prompts=4, new_tokens=64, steps=3)
    made.add_argument("--prompt-tokens", type=positive, help="add solved examples, up to this mean length")
    made.add_argument(
        "--trl",
        nargs="*",
        choices=("tuned", "plain"),
        help="TRL with the pipeline's allocator settings, without, or not at all (both; plain alone on a GPU)",
    )
    made.add_argument(
        "--micro-batch",
        type=positive,
        help=f"TRL's (up to {MICRO_BATCH}, or {FEW_SHOT_MICRO_BATCH} with --prompt-tokens)",
    )
    made.add_argument(
        "--gradient-checkpointing", action=argparse.BooleanOptionalAction, default=GRADIENT_CHECKPOINTING, help="TRL's"
    )
    made.add_argument("--find", action="store_true", help="only time TRL's settings, in the first variant of --trl")
    made.add_argument("--length-only", action="store_true", help="score by length alone, which needs no math-verify")
    options = made.parse_args()
    largest = FEW_SHOT_MICRO_BATCH if options.prompt_tokens else MICRO_BATCH
    options.micro_batch = options.micro_batch or math.gcd(largest, options.prompts * GROUP)
    if options.prompts * GROUP % options.micro_batch:
        made.error(f"--micro-batch should divide the {options.prompts * GROUP} completions of a step")
    if options.find and options.trl == []:
        made.error("--find needs a variant of TRL")
    return options


def trl_options(work: Work, micro_batch: int, checkpointing: bool) -> dict[str, Any]:
    options = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": work.prompts * GROUP // micro_batch,
        "gradient_checkpointing": checkpointing,
        "disable_tqdm": True,
        "bf16": work.on_gpu,
        "model_init_kwargs": {"dtype": "bfloat16" if work.on_gpu else "float32"},
    }
    if work.on_gpu and importlib.util.find_spec("vllm"):  # the pipeline's defaults there
        return options | {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_max_model_length": max(work.prompt_tokens) + work.new_tokens,
            "vllm_importance_sampling_mode": "token_truncate",
        }
    return options


def run_stock(job: str, variant: str, result: Path, *arguments: Any) -> Usage:
    environment = stock_trl.environment(tuned=variant == "tuned") | one_machine()
    return watch([sys.executable, stock_trl.__file__, job, result, json.dumps(arguments)], environment)


def find(work: Work, variant: str, folder: Path) -> dict[str, Any]:
    settings, result = work.settings(folder / "find"), folder / "find/seconds.jsonl"
    sizes = [size for size in _MICRO_BATCHES if work.prompts * GROUP % size == 0]
    trials = list(itertools.product(sizes, (True, False)))
    result.touch()
    while left := trials[len(result.read_text().splitlines()) :]:
        try:
            run_stock("try", variant, result, settings, [trl_options(work, *trial) for trial in left])
        except OutOfMemory as error:  # in the first trial that has no line
            print(error, file=sys.stderr)
            result.write_text(result.read_text() + "null\n")

    found = [
        {
            "micro_batch": size,
            "gradient_checkpointing": on,
            "seconds": (seconds := json.loads(line)) and round(seconds, 2),
        }
        for (size, on), line in zip(trials, result.read_text().splitlines(), strict=False)
    ]
    for each in found:
        outcome = "out of memory" if each["seconds"] is None else f"{each['seconds']} s of reference and training"
        print(f"micro-batch {each['micro_batch']:>2}, checkpointing {each['gradient_checkpointing']!s:<5}  {outcome}")
    fastest = min((each for each in found if each["seconds"] is not None), key=lambda e: e["seconds"], default=None)
    return {"variant": variant, "tried": found, "fastest": fastest}


def compare(work: Work, variants: list[str], options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    ours = run_pipeline(work.settings(folder / "pipeline"))
    sides: dict[str, Any] = {"pipeline": ours.figures()}
    print("pipeline", sides["pipeline"], flush=True)

    stock: dict[str, Run] = {}
    for variant in variants:
        name, result = f"trl_{variant}", folder / variant / "steps.json"
        chosen = trl_options(work, options.micro_batch, options.gradient_checkpointing)
        try:
            usage = run_stock("train", variant, result, work.settings(result.parent), chosen)
        except OutOfMemory:
            sides[name] = "out of memory; lower --micro-batch"
        else:
            stock[name] = Run(usage, json.loads(result.read_text()))
            sides[name] = stock[name].figures()
        print(name, sides[name], flush=True)

    summary = {
        "device": "gpu" if work.on_gpu else "cpu",
        "prompt_tokens": round(statistics.mean(work.prompt_tokens[work.prompts :])),
        "trl_settings": {"micro_batch": options.micro_batch, "gradient_checkpointing": options.gradient_checkpointing},
        **sides,
        "coordination_share": round(coordination_share(ours), 4),
    }
    if not stock:
        return summary | {"speedup": None}
    name, fastest = min(stock.items(), key=lambda item: item[1].median("seconds"))
    return summary | {
        "against": name,
        "memory_ratio": round(ours.usage.peak_gb / fastest.usage.peak_gb, 2),
        "speedup": round(fastest.median("seconds") / ours.median("seconds"), 2),
    }


def main() -> None:
    options = read_options()
    work = replace(prepare(options, 1 + options.steps, options.prompt_tokens or 0), length_only=options.length_only)
    # The pipeline leaves the allocator alone on a GPU.
    usual = ["plain"] if work.on_gpu else ["tuned", "plain"]
    variants = usual if options.trl is None else list(dict.fromkeys(options.trl))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        result = find(work, variants[0], folder) if options.find else compare(work, variants, options, folder)
    print(json.dumps(result))
    if variants and not result.get("speedup") and not result.get("fastest"):
        sys.exit(1)


if __name__ == "__main__":
    main()
