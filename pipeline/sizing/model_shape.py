"""A model's dimensions, read from its modules without loading its weights."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from actors.model.loading import DEQUANTIZED, ModelSource, dtype_of, load_config, load_skeleton, quantization_of

_BITS_OF_SCALES = 0.5  # for each quantised weight
_WITHOUT_CACHE = ("conv", "mlp", "moe")
_RECURRENT = ("linear_attention", "mamba")


class ModelShape:
    """Sizes are counts of numbers, unless their names say otherwise. The modules are built when first asked for."""

    def __init__(self, source: ModelSource, adapter: Any = None) -> None:
        self.source, self.adapter = source, adapter

    @cached_property
    def config(self) -> Any:
        return load_config(self.source)

    @cached_property
    def skeleton(self) -> Any:
        return load_skeleton(self.source)

    @cached_property
    def parameters(self) -> int:
        return _count(self.skeleton.parameters())

    @cached_property
    def largest_layer(self) -> int:
        return max((_count(block.parameters()) for block in self._blocks), default=0)

    @cached_property
    def outside_layers(self) -> int:
        """The embeddings and the head, which FSDP gathers for a whole pass."""
        return self.parameters - sum(_count(block.parameters()) for block in self._blocks)

    @cached_property
    def in_experts(self) -> int:
        return _count(weight for name, weight in self.skeleton.named_parameters() if ".experts." in name)

    @cached_property
    def matrix_sides(self) -> int:
        """The rows and columns of every matrix in the layers, which is the size of an adapter of rank 1 on them all."""
        shapes = [weight.shape for block in self._blocks for weight in block.parameters() if weight.ndim > 1]
        return sum(shape[:-2].numel() * sum(shape[-2:]) for shape in shapes)

    @cached_property
    def in_adapter(self) -> int:
        return _count(weight for weight in self._adapted.parameters() if weight.requires_grad) if self.adapter else 0

    @cached_property
    def adapted_experts(self) -> int:
        """Those of one layer. In each pass, peft adds their adapter to a copy of them."""
        modules = self._adapted.modules() if self.adapter else ()
        return _count(module.get_param() for module in modules if hasattr(module, "get_param")) // self.layers

    @cached_property
    def bits(self) -> int | None:
        """Of a weight in a linear layer, if the model is quantised."""
        options = quantization_of(self.config)
        if self.source.quantization or options.get("load_in_4bit"):
            return 4
        return options.get("bits", 8) if options and options.get("quant_method") not in DEQUANTIZED else None

    def width(self, dtype: str) -> int:
        """The bytes of one number of this type."""
        return 4 if dtype_of(self.config, dtype) == "float32" else 2

    def weight_bytes(self, width: int, bits: int | None) -> float:
        """With the linear layers in so many bits, if any are given."""
        saved = self._in_linear_layers * (width - (bits + _BITS_OF_SCALES) / 8) if bits else 0
        return self.parameters * width - saved

    @cached_property
    def vocabulary(self) -> int:
        return self.skeleton.get_input_embeddings().weight.size(0)

    @cached_property
    def hidden(self) -> int:
        return self.skeleton.get_input_embeddings().weight.size(1)

    @cached_property
    def layers(self) -> int:
        return self._size("num_hidden_layers") or 1

    @cached_property
    def heads(self) -> int:
        return self._size("num_attention_heads") or 1

    @cached_property
    def key_heads(self) -> int:
        is_multi_query = self._size("multi_query") and not self._size("new_decoder_architecture")
        return 1 if is_multi_query else self._size("num_key_value_heads", "num_kv_heads") or self.heads

    @cached_property
    def head_size(self) -> int:
        return self._size("head_dim") or self.hidden // self.heads

    @cached_property
    def experts_per_token(self) -> int:
        return (self._size("num_experts_per_tok", "top_k_experts") or 1) if self.in_experts else 0

    @cached_property
    def mlp_width(self) -> int:
        """The hidden units of one layer that a token passes through."""
        dense = self._size("intermediate_size") or 4 * self.hidden
        if not self.in_experts:
            return dense
        expert = self._size("moe_intermediate_size") or dense
        shared = self._size("shared_expert_intermediate_size") + self._size("n_shared_experts") * expert
        return self.experts_per_token * expert + shared

    def used_by(self, tokens: float) -> float:
        """The parameters that so many tokens use between them, if each picks its experts at random."""
        experts = self._size("num_experts", "num_local_experts", "n_routed_experts") or 1
        return self.parameters - self.in_experts * max(0, 1 - self.experts_per_token / experts) ** tokens

    def splits_into(self, parts: int) -> bool:
        """Whether tensor parallelism can divide the model. It repeats key heads if there are too few."""
        sizes = (self.heads, self._size("linear_num_key_heads"), self._size("moe_intermediate_size") or self.mlp_width)
        return not any(size % parts for size in sizes) and not (self.key_heads % parts and parts % self.key_heads)

    @property
    def is_multimodal(self) -> bool:
        return self._text_config is not self.config

    def cache(self, length: float, parts: int = 1, in_flight: int = 0) -> float:
        """What each of `parts` GPUs keeps for one sequence: keys and values, and the state of recurrent layers.

        While tokens of it are `in_flight`, they count beyond a sliding window, and there is a second state.
        """
        heads = self._size("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")
        rows = self._size("linear_key_head_dim", "ssm_state_size", "mamba_d_state")
        columns = self._size("linear_value_head_dim", "mamba_head_dim", "mamba_d_head")
        state = 2 * heads * rows * columns / parts  # twice, because it may be in float32
        latent = self._size("kv_lora_rank")  # every GPU holds the whole of a compressed cache
        total = 0.0
        for (kind, key_heads, head_size), count in self._layer_kinds.items():
            per_token = (
                latent + self._size("qk_rope_head_dim") if latent else 2 * max(1, key_heads // parts) * head_size
            )
            if kind in _RECURRENT:
                total += count * state * (2 if in_flight else 1)
            elif kind == "sliding_attention":
                total += count * per_token * min(length, (self._size("sliding_window") or length) + in_flight)
            elif kind not in _WITHOUT_CACHE:
                total += count * per_token * length
        return total

    @cached_property
    def _text_config(self) -> Any:
        return self.config.get_text_config()

    @cached_property
    def _layer_kinds(self) -> Counter[tuple[str, int, int]]:
        """How many layers have each type, number of key heads and size of a head."""
        kinds = getattr(self._text_config, "layer_types", None) or ["full_attention"] * self.layers
        layers = [(kind, self._text_config.per_layer_config[index]) for index, kind in enumerate(kinds)]
        return Counter(
            (
                kind,
                getattr(layer, "num_key_value_heads", None) or self.key_heads,
                getattr(layer, "head_dim", None) or self.head_size,
            )
            for kind, layer in layers
        )

    @cached_property
    def _blocks(self) -> list[Any]:
        from actors.learning.sharding import layers

        return layers(self.skeleton)

    @cached_property
    def _in_linear_layers(self) -> int:
        from torch.nn import Linear

        head = self.skeleton.get_output_embeddings()
        return _count(each.weight for each in self.skeleton.modules() if isinstance(each, Linear) and each is not head)

    @cached_property
    def _adapted(self) -> Any:
        import torch
        from peft import get_peft_model

        adapter = copy.deepcopy(self.adapter)
        adapter.inference_mode, adapter.init_lora_weights = False, True
        model = load_skeleton(self.source)
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            return get_peft_model(model, adapter)

    def _size(self, *names: str) -> int:
        """The first of these that the config has, or 0. As an attribute, one that varies by layer would be an error."""
        values = (vars(self._text_config).get(self._text_config.attribute_map.get(name, name)) for name in names)
        return next((value for value in values if isinstance(value, int)), 0)


def _count(weights: Iterable[Any]) -> int:
    return sum(weight.numel() for weight in weights)
