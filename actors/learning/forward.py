"""The forward pass over a micro-batch.

Shared tokens are computed once wherever that is exact, and the output head runs on completion tokens only.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.utils import FusedCausalLMOutput

from actors.kernels.cpu_head import faster_head
from actors.kernels.paths import KEYS_PER_TOKEN, PathKind, forward_path
from actors.kernels.prefix_tree import PrefixTree, attend_with, plain_attention
from actors.kernels.varlen import VarlenTree, fault_of_varlen
from actors.learning.micro_batches import PassLimits
from actors.types import Sample

# This logger names each package that a layer is slow without, such as flash-linear-attention for Qwen3.5.
_KERNEL_WARNINGS = "transformers.integrations.hub_kernels"
_UNKNOWN_TO_TRL = ("logits_soft_cap", "output_logit_soft_cap", "logits_mup_width_multiplier")


@dataclass(frozen=True)
class Scores:
    logprobs: torch.Tensor  # (samples, longest completion), 0 on padding
    entropy: torch.Tensor | None  # the same shape
    aux_loss: torch.Tensor | None


def start_forward(model: Any, args: Any, trains_on_entropy: bool = False) -> "Forward":
    """The fastest forward pass that works on every rank. A collective. `args` are TRL's."""
    on_gpu, config = args.device.type == "cuda", model.config.get_text_config()
    if on_gpu:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and nearly every pass is one
        logging.getLogger(_KERNEL_WARNINGS).setLevel(logging.WARNING)
    dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"
    kind = forward_path(model.config, dtype, plain_attention(config), on_gpu).kind
    if kind == "varlen":
        layer = config.per_layer_config[0]
        heads = layer.num_attention_heads
        head_size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        mine = fault_of_varlen(heads, layer.num_key_value_heads, head_size, getattr(torch, dtype), args.device)
        if fault := next(filter(None, gather_object([mine])), None):  # the ranks must cut batches alike
            kind = "masked"
            if args.process_index == 0:
                print(
                    f"warning: variable-length attention failed its check ({fault}), so the learners share prompts "
                    "through a mask, which is slower."
                )
    return Forward(model.config, kind, args.temperature, fits_fused_head(model), trains_on_entropy)


class Forward:
    """Computes the log-probabilities of completions, as a prefix tree or as padded rows."""

    def __init__(
        self,
        config: Any,
        kind: PathKind,
        temperature: float = 1.0,
        fused_head: bool = True,
        trains_on_entropy: bool = False,
    ) -> None:
        self.kind, self._temperature, self._fused_head = kind, temperature, fused_head
        self._trains_on_entropy = trains_on_entropy
        self._hidden_size = getattr(config.get_text_config(), "hidden_size", math.inf)

    def limits(self, tokens: int) -> PassLimits:
        """What a pass of at most `tokens` positions may hold."""
        keys = KEYS_PER_TOKEN * tokens if self.kind == "varlen" else math.inf
        return PassLimits(tokens, self.kind != "padded", self._hidden_size, keys)

    def __call__(self, model: Any, backbone: Any, samples: Sequence[Sample], with_aux_loss: bool = False) -> Scores:
        """`model` has TRL's fused head and may be wrapped by peft and DDP; `backbone` is the part before the head."""
        device, sequences = next(backbone.parameters()).device, [tokens_read(sample) for sample in samples]
        if self.kind == "varlen":
            inputs, places = _as_tree(VarlenTree(sequences, device), backbone.config)
        elif self.kind == "masked" and len(samples) > 1:
            inputs, places = _as_tree(PrefixTree(sequences, device), backbone.config)
        else:
            inputs, places = _padded(sequences, device)
        if with_aux_loss:
            inputs["output_router_logits"] = True

        # A position predicts the next token.
        predictors = torch.cat([own[len(s.prompt_ids) - 1 :] for own, s in zip(places, samples, strict=True)])
        targets = torch.tensor([token for sample in samples for token in sample.completion.ids], device=device)
        support = _support_ids(samples, device)
        if support is None:  # where completions begin alike, the head sees that pair once
            (predictors, targets), pairs = torch.stack([predictors, targets]).unique(dim=1, return_inverse=True)
        else:  # equal pairs can have different candidates, through rounding or newer weights
            pairs = torch.arange(len(targets), device=device)

        def keep_predictors(module: Any, args: Any, output: Any) -> Any:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1).index_select(0, predictors)[None]
            return output

        head = nullcontext() if self._trains_on_entropy else faster_head()
        with backbone.register_forward_hook(keep_predictors), head:
            if self._fused_head:
                output = model(**inputs, shift_labels=targets[None], support_ids=support, fused_lm_head=True)
            else:
                output = self._through_own_head(model, inputs, targets, support)

        def by_sample(by_pair: torch.Tensor) -> torch.Tensor:
            rows = by_pair[0].index_select(0, pairs).split([len(sample.completion.ids) for sample in samples])
            return pad_sequence(list(rows), batch_first=True)

        entropy = None if output.entropy is None else by_sample(output.entropy)
        return Scores(by_sample(output.log_probs), entropy, output.aux_loss)

    def _through_own_head(
        self, model: Any, inputs: dict[str, Any], targets: torch.Tensor, support: torch.Tensor | None
    ) -> Any:
        output = model(**inputs, use_cache=False)
        logprobs = torch.log_softmax(output.logits.float() / self._temperature, dim=-1)  # (1, pairs, vocabulary)
        chosen = logprobs.gather(-1, targets[None, :, None])[..., 0]
        if support is not None:
            of_candidates = logprobs.gather(-1, support.clamp(min=0)).masked_fill(support < 0, -torch.inf)
            chosen = chosen - of_candidates.logsumexp(-1)
        if self._trains_on_entropy:  # a model may rule tokens out with -inf, where `entr` has no gradient
            entropy = -(logprobs.exp() * logprobs.nan_to_num()).sum(-1)
        else:
            entropy = torch.special.entr(logprobs.detach().exp()).sum(-1)
        return FusedCausalLMOutput(
            log_probs=chosen,
            entropy=entropy,
            aux_loss=getattr(output, "aux_loss", None) or logprobs.new_zeros(()),
        )


def _support_ids(samples: Sequence[Sample], device: torch.device) -> torch.Tensor | None:
    """Each token's candidates as TRL's head takes them: (1, tokens, most candidates), padded with -1."""
    sets = [each for sample in samples if (each := sample.completion.candidates)]
    if not sets:
        return None
    ids = torch.cat([torch.frombuffer(each.ids, dtype=torch.int32) for each in sets]).to(device)
    counts = torch.cat([torch.frombuffer(each.counts, dtype=torch.int32) for each in sets]).to(device)
    is_used = torch.arange(int(counts.max()), device=device) < counts[:, None]
    return torch.full(is_used.shape, -1, device=device).masked_scatter_(is_used, ids.long())[None]


def fits_fused_head(model: Any) -> bool:
    """Whether TRL's fused head is exact. It misses some scales of the logits, and any layer after the backbone."""
    config = model.config.get_text_config()
    is_scaled = any(getattr(config, name, None) for name in _UNKNOWN_TO_TRL)
    with_weights = {part for part in _holder_of_head(model).children() if list(part.parameters())}
    return not is_scaled and with_weights == {_backbone(model), model.get_output_embeddings()}


def _holder_of_head(model: Any) -> Any:
    head = model.get_output_embeddings()
    return next((part for part in model.modules() if head in part.children()), model)


def _backbone(model: Any) -> Any:
    if model.base_model is not model:
        return model.base_model
    return next(part for part in _holder_of_head(model).children() if model.get_input_embeddings() in part.modules())


@contextmanager
def backbone_of(model: Any) -> Iterator[Any]:
    """The part before the head. TRL's fused head calls `base_model`, which in Llama 4 is the whole model again."""
    if model.base_model is not model:
        yield model.base_model
        return
    backbone = _backbone(model)
    vars(model).update(base_model_prefix="_backbone", _backbone=backbone)  # past torch, which would register it
    try:
        yield backbone
    finally:
        del vars(model)["base_model_prefix"], vars(model)["_backbone"]


_Layout = tuple[dict[str, Any], list[torch.Tensor]]  # the model's inputs, and each sequence's flat positions in them


def _as_tree(tree: PrefixTree, config: Any) -> _Layout:
    inputs = {"input_ids": tree.ids, "position_ids": tree.positions, **attend_with(tree, config)}
    # Only the router loss reads the mask, as a weight for each position. A node counts once for each row that has it.
    inputs["attention_mask"] = torch.cat(tree.paths).bincount()[None, None, None]
    return inputs, tree.paths


def _padded(sequences: list[tuple[int, ...]], device: torch.device) -> _Layout:
    rows = [torch.tensor(sequence, device=device) for sequence in sequences]
    ids = pad_sequence(rows, batch_first=True)  # (sequences, longest)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    places = [torch.arange(len(row), device=device) + index * ids.size(1) for index, row in enumerate(rows)]
    return {"input_ids": ids, "attention_mask": mask}, places


def tokens_read(sample: Sample) -> tuple[int, ...]:
    """What the model is run on. The last token predicts nothing."""
    return (*sample.prompt_ids, *sample.completion.ids[:-1])
