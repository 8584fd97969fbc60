"""What `grpo check` predicts of a run: the memory of each actor, and the number of judge calls."""

import copy
import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model

from actors.generation.config import EngineSpec
from actors.learning.build import base_dtype
from actors.model.loading import dtype_of, load_skeleton, saved_quantization
from actors.scoring.built_ins import judges
from pipeline.cluster.plan import Plan
from pipeline.inputs.prepare import PreparedRun
from pipeline.inputs.schedule import TrainingPosition

log = logging.getLogger("grpo")

_FOUR_BITS = 0.56  # bytes per weight, including the scales
_COPIES_OF_LOGITS = 3  # the logits, their softmax and their gradient, all in float32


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
    return {name: size / spec.config.tensor_parallel for name, size in parts.items()}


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
