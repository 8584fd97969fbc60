"""`grpo check`: all that training would refuse, and what to expect of it, without loading the policy's weights."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from actors.errors import InputError
from actors.runtime.storage import StoragePath
from pipeline.cluster.connect import ray_cluster
from pipeline.cluster.plan import Plan, make_plan
from pipeline.commands.estimates import estimate_memory, judge_calls
from pipeline.commands.reward_trial import describe_audit
from pipeline.config.ray_job import validate_output_dir
from pipeline.config.schema import Config
from pipeline.inputs.prepare import PreparedRun, prepare
from pipeline.run import storage_errors
from pipeline.run_folder.remote import open_run_folder
from pipeline.run_folder.resume import find_start
from pipeline.text import escaped, table

log = logging.getLogger("grpo")

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def check(config: Config, write: Callable[[str], None], gold: str | None, rows: int | None) -> None:
    """`rows` is how many to audit."""
    validate_output_dir(config.output_dir)
    prepared = prepare(config)
    _refuse_unwritable(config.output_dir)
    with storage_errors(InputError):
        start = find_start(open_run_folder(config.output_dir), prepared)
    write(_prompts(prepared))
    with ray_cluster() as hardware:
        plan = make_plan(prepared, hardware)
        write(describe_audit(prepared, gold, rows))
    write(f"{escaped(plan.describe())}\n")
    write(_memory(prepared, plan))
    write(_judges(prepared))
    steps = f"{prepared.schedule.max_steps - start.cursor.step} steps of {config.completions_per_step} completions"
    todo = "the run is finished already" if start.finished else f"grpo train would make {steps}"
    write(escaped(f"Nothing is refused: {todo}, in {config.output_dir}."))


def _refuse_unwritable(place: StoragePath) -> None:
    if isinstance(place, Path):
        near = next(path for path in (place, *place.parents) if os.path.lexists(path))
        if not near.is_dir() or not os.access(near, os.W_OK | os.X_OK):
            raise InputError(f"output_dir {place} cannot be used: {near} is no folder to write in. Choose another.")


def _prompts(prepared: PreparedRun) -> str:
    sets = {"train": prepared.train, "held out": prepared.held_out}
    sets |= {f"stage {index + 1}": prompts for index, prompts in prepared.stage_data.items()}
    rows = [["", "prompts", *_PERCENTILES]]
    for name, prompts in sets.items():
        if prompts:
            lengths = np.percentile(prompts.lengths, list(_PERCENTILES.values()), method="inverted_cdf")
            rows.append([name, str(len(prompts)), *(str(int(length)) for length in lengths)])
    first = prepared.train[0]
    lines = escaped(prepared.model.tokenizer.decode(list(first.ids))).split("\n")
    return (
        f"Prompt lengths, in tokens. A completion adds up to {prepared.sampling.max_tokens}.\n{table(rows, '  ')}\n\n"
        f"The first prompt as the model sees it ({escaped(first.where)})\n" + "".join(f"  | {x}\n" for x in lines)
    )


def _memory(prepared: PreparedRun, plan: Plan) -> str:
    needs = estimate_memory(prepared, plan)
    rows = [
        [f"{need.count} x {need.role}", _gb(need.total), ", ".join(f"{k} {_gb(v)}" for k, v in need.parts.items())]
        for need in needs
    ]
    total, here = sum(need.count * need.total for need in needs), psutil.virtual_memory().total
    if plan.hardware.is_own and not plan.hardware.gpus and total > here:
        log.warning("The run may need %s, and this machine has %s. Try LoRA or a smaller model.", _gb(total), _gb(here))
    unit = "GPU memory for each actor and GPU" if plan.hardware.gpus else "Memory for each actor"
    vllm = "\n  vLLM takes its whole share of a GPU whatever it needs." * (plan.engine.config.engine == "vllm")
    return (
        f"{unit}, from the model's shape. It can be off by a factor of two.\n{table(rows, '  ')}\n"
        f"  In all {_gb(total)}, without Ray, the libraries and whatever the rewards load.{vllm}\n"
    )


def _judges(prepared: PreparedRun) -> str:
    calls = judge_calls(prepared)
    rows = [[name, *(f"{count:,}" for count in (*counts, sum(counts)))] for name, counts in calls.items()]
    if not rows:
        return "Judge calls: none.\n"
    cells = table([["", "training", "evaluation", "in all"], *rows], "  ")
    return f"Judge calls in the whole run, without retries. The cache and only_if make them fewer.\n{cells}\n"


def _gb(size: float) -> str:
    return f"{size / 1e9:.2f} GB"
