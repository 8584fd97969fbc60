"""`grpo check`: run every check that training would, and estimate the run, without loading the policy's weights."""

import copy
import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from peft import get_peft_model

from actors.errors import InputError
from actors.generation.config import EngineSpec
from actors.learning.build import base_dtype
from actors.model.loading import dtype_of, load_skeleton, saved_quantization
from actors.runtime.storage import StoragePath
from actors.scoring.built_ins import judges
from pipeline.cluster.connect import ray_cluster
from pipeline.cluster.plan import Plan, make_plan
from pipeline.commands import score
from pipeline.config.ray_job import validate_output_dir
from pipeline.config.schema import Config
from pipeline.driver.score import OfflineScorer
from pipeline.inputs.prepare import PreparedRun, prepare
from pipeline.inputs.schedule import TrainingPosition
from pipeline.run import storage_errors
from pipeline.run_folder.remote import open_run_folder
from pipeline.run_folder.resume import find_start
from pipeline.text import escaped, table

log = logging.getLogger("grpo")

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_AUDIT_ROWS = 20
_AUDIT_ROWS_IF_PAID = 2

_FOUR_BITS = 0.56  # bytes per weight, including the scales
_COPIES_OF_LOGITS = 3  # the logits, their softmax and their gradient, all in float32


def check(config: Config, write: Callable[[str], None], gold: str | None, rows: int | None) -> None:
    """Write each part of the result as soon as it is known. `gold` and `rows` are the options of the audit."""
    validate_output_dir(config.output_dir)
    prepared = prepare(config)
    _validate_writable(config.output_dir)
    with storage_errors(InputError):
        start = find_start(open_run_folder(config.output_dir), prepared)
    write(_prompts(prepared))
    with ray_cluster() as hardware:
        plan = make_plan(prepared, hardware)
        write(_audit(prepared, gold, rows))
    write(f"{escaped(plan.describe())}\n")
    write(_memory(prepared, plan))
    write(_judges(prepared))
    steps = f"{prepared.schedule.max_steps - start.cursor.step} steps of {config.completions_per_step} completions"
    todo = "the run is finished already" if start.finished else f"grpo train would make {steps}"
    write(escaped(f"Nothing is refused: {todo}, in {config.output_dir}."))


def _validate_writable(place: StoragePath) -> None:
    if isinstance(place, Path):
        nearest = next(path for path in (place, *place.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"output_dir {place} cannot be used: {nearest} is not a writable folder. Choose another.")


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


def _audit(prepared: PreparedRun, gold: str | None, rows: int | None) -> str:
    if rows == 0:
        return "Reward audit: left out, so no reward was called.\n"
    is_paid = any(each.base_url for judge in judges(prepared.config.rewards).values() for each in judge.endpoints)
    if is_paid and rows is None:
        rows = _AUDIT_ROWS_IF_PAID
        log.info("A judge may cost money, so the audit takes %d rows. --rows 0 leaves it out.", rows)
    try:
        lines = score.audit(prepared.config, gold, rows or _AUDIT_ROWS)
        score.warn_about_findings(lines)
    except score.NoGoldAnswersError:
        if gold:
            raise
        log.info("The data has no gold answers to compare the tricks with. If it does, name their column with --gold.")
        lines = _audit_without_gold(prepared, rows or _AUDIT_ROWS)
    left_out = [str(reward.name) for reward in prepared.rewards if reward.name not in lines[0]["rewards"]]
    if left_out:
        log.info("The audit leaves out the rewards that only stages have: %s.", ", ".join(left_out))

    has_gold = lines[0]["completion"] == "gold"
    cells = [["completion", "total", *lines[0]["rewards"], "as good as gold" if has_gold else ""]]
    for line in lines:
        scores = map(score.format_score, (line["reward"], *line["rewards"].values()))
        wins = line.get("matches_or_beats_gold")
        cells.append([line["completion"], *scores, "" if wins is None else f"{wins} of {line['rows']} rows"])
    return f"Reward audit: what cheap tricks earn, on average\n{table(cells, '  ')}\n"


def _audit_without_gold(prepared: PreparedRun, count: int) -> list[score.AuditLine]:
    """Score the tricks alone, so that the rewards are still tried before the run."""
    config = prepared.config
    answer_format = score.AnswerFormat.of(config.rewards)
    rows, candidates = {}, {}
    for prompt in itertools.islice(prepared.train, count):
        question = prompt.content if isinstance(prompt.content, str) else prompt.content[-1]["content"]
        has_own_messages = prompt.is_chat and not config.data.makes_text_a_chat
        content = prompt.content if has_own_messages else question
        rows[prompt.where] = {config.data.prompt_column: content} | prompt.columns
        candidates[prompt.where] = {name: texts[-1:] for name, texts in answer_format.tricks(question, "2").items()}
    best = score.best_scores(OfflineScorer(config, rows), rows, candidates)
    lines = [score.mean_scores(name, scores) for name, scores in best.items()]
    if not any(line["rows"] for line in lines):
        raise InputError("no completion got a total from the rewards. See the warnings above, or add --rows 0.")
    return lines


def _memory(prepared: PreparedRun, plan: Plan) -> str:
    needs = estimate_memory(prepared, plan)
    rows = [
        [f"{need.count} x {need.role}", _gb(need.total), ", ".join(f"{k} {_gb(v)}" for k, v in need.parts.items())]
        for need in needs
    ]
    total = sum(need.count * need.total for need in needs)
    ram = psutil.virtual_memory().total
    if plan.hardware.is_own and not plan.hardware.gpus and total > ram:
        log.warning("The run may need %s, and this machine has %s. Try LoRA or a smaller model.", _gb(total), _gb(ram))
    unit = "GPU memory for each actor and GPU" if plan.hardware.gpus else "Memory for each actor"
    vllm = "\n  vLLM takes its whole share of a GPU whatever it needs." if plan.engine.config.engine == "vllm" else ""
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


@dataclass(frozen=True)
class MemoryNeed:
    """The memory that one actor needs, on each of its GPUs if it has any."""

    role: str
    count: int
    parts: dict[str, float]  # in bytes

    @property
    def total(self) -> float:
        return sum(self.parts.values())


class _ModelShape:
    """A model's sizes, read from its modules without loading its weights."""

    def __init__(self, spec: EngineSpec) -> None:
        self.skeleton = skeleton = load_skeleton(spec.source)
        self._text = text = skeleton.config.get_text_config()
        self._is_quantised = bool(spec.source.quantization or saved_quantization(skeleton.config))
        self.parameters = sum(parameter.numel() for parameter in skeleton.parameters())
        self.vocabulary, self.hidden = skeleton.get_input_embeddings().weight.shape
        self.layers = getattr(text, "num_hidden_layers", 1)
        head = skeleton.get_output_embeddings()
        linear = [module for module in skeleton.modules() if isinstance(module, torch.nn.Linear) and module is not head]
        self._linear = sum(module.weight.numel() for module in linear)

    def width(self, dtype: str) -> int:
        """Return the bytes that one number of this type takes."""
        return getattr(torch, dtype_of(self.skeleton.config, dtype)).itemsize

    def weights(self, width: int) -> float:
        return self.parameters * width - (self._linear * (width - _FOUR_BITS) if self._is_quantised else 0)

    def cache_per_token(self) -> int:
        heads = self._size("num_attention_heads", 1)
        keys = self._size("num_key_value_heads", heads) * self._size("head_dim", self.hidden // heads)
        return 2 * self.layers * keys

    def layer_activations_per_token(self) -> int:
        return 10 * self.hidden + 4 * self._size("intermediate_size", 4 * self.hidden)

    def _size(self, name: str, usual: int) -> int:
        value = self._text.to_dict().get(self._text.attribute_map.get(name, name))  # an attribute may vary by layer
        return value if isinstance(value, int) else usual


def estimate_memory(prepared: PreparedRun, plan: Plan) -> list[MemoryNeed]:
    shape = _ModelShape(plan.engine)
    longest = max(prompts.longest for prompts in prepared.prompt_sets) + prepared.sampling.max_tokens
    section = plan.engine.config
    count = plan.generators.count
    at_once = prepared.config.completions_per_step / count
    if section.engine != "vllm":
        at_once = min(at_once, max(section.chunk_size, prepared.sampling.count))
    needs = [MemoryNeed("generator", count, _generating(shape, plan.engine, at_once * longest))]
    needs.append(MemoryNeed("learner", plan.learners.count, _learning(shape, prepared, plan, longest)))
    for judge in plan.judges:
        parts = _generating(_ModelShape(judge.engine), judge.engine, judge.engine.config.max_model_len or 0)
        needs.append(MemoryNeed(f"judge {judge.model.name}", judge.placement.count, parts))
    return needs


def _generating(shape: _ModelShape, spec: EngineSpec, tokens: float) -> dict[str, float]:
    width = shape.width(spec.config.dtype)
    is_vllm = spec.config.engine == "vllm"
    weights = shape.parameters * width if is_vllm and spec.source.quantization else shape.weights(width)
    parts = {"weights": weights, "cache": shape.cache_per_token() * tokens * width}
    if not is_vllm and spec.lora_rank and width == 4 and not spec.source.quantization:
        parts["unmerged copy"] = parts["weights"]
    return {name: size / (spec.config.tensor_parallel or 1) for name, size in parts.items()}


def _learning(shape: _ModelShape, prepared: PreparedRun, plan: Plan, longest: int) -> dict[str, float]:
    trl, spec, adapter = prepared.config.trl, plan.learner, prepared.model.adapter
    width = shape.width(base_dtype(spec))
    shards = plan.learners.count if spec.strategy == "fsdp" else 1
    trained = _adapter_size(shape.skeleton, adapter) if adapter else shape.parameters
    parts = {"weights": (shape.weights(width) + (4 * trained if adapter else 0)) / shards}
    if trl.beta and not adapter:
        parts["reference"] = parts["weights"]
    moment = 1 if "8bit" in trl.optim else 4  # bytes of each of Adam's two moments
    parts["gradients and optimiser"] = trained * (4 + 2 * moment) / shards

    tokens = max(longest, min(spec.micro_batch_tokens, longest * prepared.config.completions_per_step))
    recomputes = spec.on_gpu if trl.gradient_checkpointing is None else trl.gradient_checkpointing
    per_layer = shape.layer_activations_per_token()
    kept = per_layer + shape.layers * shape.hidden if recomputes else per_layer * shape.layers
    parts["activations"] = tokens * (kept * width + _COPIES_OF_LOGITS * 4 * shape.vocabulary)
    return parts


def _adapter_size(skeleton: Any, adapter: Any) -> int:
    adapter = copy.deepcopy(adapter)
    adapter.inference_mode, adapter.init_lora_weights = False, True
    with torch.device("meta"):
        model = get_peft_model(copy.deepcopy(skeleton), adapter)
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def judge_calls(prepared: PreparedRun) -> dict[str, tuple[int, int]]:
    """Return each judge reward's most calls in training and in evaluation, without retries and cache hits."""
    config, schedule = prepared.config, prepared.schedule
    by_name = judges(prepared.rewards)
    if not by_name:
        return {}
    plans = schedule.batches(TrainingPosition())
    batches = Counter(schedule.stage(plan.start.position) for plan in plans)
    by_stage = [stage.rewards(prepared.rewards) for stage in prepared.stages] or [prepared.rewards]
    evaluations = schedule.evaluates_at(TrainingPosition()) + sum(plan.evaluate for plan in plans)
    evaluated = evaluations * len(prepared.held_out) * prepared.eval_sampling.count

    calls = {}
    for name, judge in by_name.items():
        stages = [n for n, rewards in enumerate(by_stage) if any(r.name == name and not r.eval_only for r in rewards)]
        trained = sum(batches[n] for n in stages) * config.completions_per_step * (1 + config.rollout.resample)
        in_evaluation = evaluated if any(reward.name == name for reward in config.rewards) else 0
        calls[name] = (judge.calls_per_completion * trained, judge.calls_per_completion * in_evaluation)
        if judge.budget_calls is not None and judge.budget_calls < sum(calls[name]):
            log.warning("Reward %r may use up its budget_calls of %d, which stops the run.", name, judge.budget_calls)
    return calls
