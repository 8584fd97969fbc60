"""The memory that one learner needs: that of its GPU, or the host's without a GPU."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from actors.kernels.paths import KEYS_PER_TOKEN, ForwardPath, forward_path
from actors.learning.config import LearnerSpec
from actors.model.freezing import matching
from pipeline.sizing.batch_size import BatchSize
from pipeline.sizing.gpus import Gpu
from pipeline.sizing.model_shape import ModelShape

_TILE_TOKENS, _TILE_VOCABULARY = 4096, 32768  # TRL's head computes logits in tiles
_BYTES_PER_LOGIT_IN_TILE = 33  # with Triton it needs less
_BYTES_PER_LOGIT = 12  # the logits, their softmax and their gradient, in a head that is not TRL's
# Bytes of state for each weight, by a part of the optimiser's name. AdamW has 8.
_OPTIMISER_BYTES = {"8bit": 2, "4bit": 1, "sgd": 0, "adafactor": 0, "adagrad": 4, "rmsprop": 4, "lion": 4}


@dataclass(frozen=True)
class LearnerModel:
    """What the learners compute, and in which types. It does not depend on their number."""

    shape: ModelShape
    spec: LearnerSpec
    gpu: Gpu | None

    @cached_property
    def arithmetic(self) -> str:
        from actors.learning.build import gpu_arithmetic

        config = self.shape.config
        return gpu_arithmetic(self.spec.options, config, self.gpu.has_bfloat16) if self.gpu else "float32"

    @cached_property
    def base_width(self) -> int:
        from actors.learning.build import base_dtype

        spec = replace(self.spec, on_gpu=self.gpu is not None)
        return self.shape.width(base_dtype(spec, self.gpu is not None and self.gpu.has_bfloat16))

    @cached_property
    def path(self) -> ForwardPath:
        attention = self.spec.source.attn_implementation
        return forward_path(self.shape.config, self.arithmetic, attention, self.gpu is not None)

    @cached_property
    def has_fused_head(self) -> bool:
        from actors.learning.forward import fits_fused_head

        return fits_fused_head(self.shape.skeleton)

    @cached_property
    def why_not_sharded(self) -> str | None:
        from actors.learning.checks import why_not_sharded

        return why_not_sharded(self.spec, self.shape.skeleton)

    @cached_property
    def frozen(self) -> int:
        return sum(weight.numel() for weight in matching(self.shape.skeleton, self.spec.freeze))

    @property
    def recomputes(self) -> bool:
        given = self.spec.options.gradient_checkpointing
        wanted = self.gpu is not None if given is None else given
        return wanted and self.shape.skeleton.supports_gradient_checkpointing


@dataclass(frozen=True)
class LearnerMemory:
    model: LearnerModel
    batch: BatchSize
    count: int
    strategy: str
    micro_batch_tokens: int

    @property
    def resting(self) -> dict[str, float]:
        """The bytes that are held between steps."""
        shape, options = self.model.shape, self.model.spec.options
        weights = shape.weight_bytes(self.model.base_width, shape.bits) + 4 * shape.in_adapter
        state = next((size for name, size in _OPTIMISER_BYTES.items() if name in options.optim), 8)
        return {
            "weights": weights / self.shards,
            "reference": weights / self.shards if options.beta and not shape.adapter else 0,
            "optimiser": state * self.trained / self.shards,
        }

    @cached_property
    def peak(self) -> dict[str, float]:
        """In bytes, at the peak of a step."""
        copies = 2 if self.count > self.shards else 1  # DDP's buckets hold the gradients again
        gradients = 4 * self.trained * copies / self.shards
        # Only the fused AdamW updates the weights without a temporary copy of their size.
        update = 4 * self.trained / self.shards if self.model.spec.options.optim == "adamw_torch" else 0
        working = max(self._in_the_head, self._in_a_layer, self._after_the_layers, update)
        return self.resting | {"gradients": gradients, "working memory": working}

    # The moments at which a pass may peak. tests/pipeline/sizing holds these sums to torch's own count.

    @property
    def _in_the_head(self) -> float:
        shape, tokens = self.model.shape, self._tokens
        if self.model.has_fused_head:
            logits = min(tokens, _TILE_TOKENS) * min(shape.vocabulary, _TILE_VOCABULARY) * _BYTES_PER_LOGIT_IN_TILE
            logits += min(shape.vocabulary, _TILE_VOCABULARY) * shape.hidden * 6  # a tile of the head, cast twice
        else:
            logits = tokens * shape.vocabulary * _BYTES_PER_LOGIT
        head = 0 if shape.adapter else shape.vocabulary * shape.hidden
        # autocast keeps a narrow copy of each weight that trains, until the forward pass ends.
        casts = self.width * (self.trained - head) if self._is_cast else 0
        of_weights = max(logits + max(4 * head, casts), (4 + self._root_width) * head)
        return self._kept + self._gathered(layers=1) + 20 * tokens * shape.hidden + of_weights

    @property
    def _in_a_layer(self) -> float:
        shape, width = self.model.shape, self.width
        trained = shape.in_adapter / shape.layers if shape.adapter else shape.largest_layer
        head = 0 if shape.adapter else shape.vocabulary * shape.hidden
        # Sharded, the gradients are narrow, and the layer before is still being scattered in float32.
        gradients = trained * (width + 4) + head * self._root_width
        dequantised = shape.largest_layer * width if self._is_cast or shape.bits else 0
        weights = self._gathered(layers=2) + gradients + dequantised + 2 * width * shape.adapted_experts
        saved = self._saved_by_a_layer if self.model.recomputes else 0
        temporary = (2 * shape.mlp_width + 2 * shape.experts_per_token * shape.hidden) * width * self._tokens
        if shape.adapter and self.shards == 1:  # peft casts a layer's input to the adapter's float32
            temporary += 4 * shape.mlp_width * self._tokens
        return self._kept + saved + temporary + self._in_attention + weights

    @property
    def _after_the_layers(self) -> float:
        """FSDP gathers the embeddings and the head as one unit, and scatters their gradients in float32."""
        if self.shards == 1:
            return 0
        shape, width = self.model.shape, self._root_width
        if shape.adapter:
            return 2 * width * shape.outside_layers + 2 * self.width * shape.largest_layer
        return (width + 4 + 4 / self.shards) * shape.outside_layers + 4 * shape.largest_layer

    @property
    def _kept(self) -> float:
        """What the forward pass leaves for the backward pass."""
        shape = self.model.shape
        residual = self.width if self.shards > 1 else self.model.base_width
        if self.model.recomputes:
            return shape.layers * shape.hidden * residual * self._tokens
        casts = shape.largest_layer * self._is_cast + shape.adapted_experts
        return shape.layers * (self._saved_by_a_layer + self.width * casts)

    @property
    def _saved_by_a_layer(self) -> float:
        shape, width = self.model.shape, self.width
        attention = (shape.heads + shape.key_heads) * shape.head_size
        inputs = shape.hidden * (5 + 2 * shape.experts_per_token)
        if shape.adapter and self.shards == 1:  # each adapter keeps its own copy of its input
            inputs += shape.mlp_width + 3 * shape.hidden
        in_norms = 4 * (2 * shape.hidden + attention)  # which compute in float32
        keys = 2 * shape.key_heads * shape.head_size * width * self._keys
        return ((4 * shape.mlp_width + 3 * attention + inputs) * width + in_norms) * self._tokens + keys + self._scores

    @property
    def _in_attention(self) -> float:
        """The gradients of the keys and values, for every head, and any mask."""
        shape, kind = self.model.shape, self.model.path.kind
        copies = 4 if kind == "masked" else 2
        mask = 0 if kind == "varlen" else self._pairs * (2 * self.width + 3)
        return copies * shape.heads * shape.head_size * self.width * self._keys + mask + 2 * self._scores

    @property
    def _keys(self) -> float:
        """Where prompts are shared, each row of a pass still attends to its own copy of them."""
        if self.model.path.kind == "padded":
            return 0
        rows = math.ceil(self.batch.completions / self.count)
        return min(KEYS_PER_TOKEN * self._tokens, self._tokens + rows * self.batch.longest_prompt)

    @property
    def _pairs(self) -> float:
        """Of a query and a key, in a mask."""
        return self._tokens * 1.25 * self.batch.longest

    @property
    def _scores(self) -> float:
        shape = self.model.shape
        attention = shape.source.attn_implementation or shape.skeleton.config._attn_implementation
        return 4 * shape.heads * self._pairs if attention == "eager" else 0

    def _gathered(self, layers: int) -> float:
        shape = self.model.shape
        whole = self._root_width * shape.outside_layers + layers * self.width * shape.largest_layer
        return whole if self.shards > 1 else 0

    @property
    def _tokens(self) -> int:
        """In the largest pass. A sample that is longer than the budget goes alone."""
        return max(self.batch.longest, min(self.micro_batch_tokens, self.batch.completions * self.batch.longest))

    @property
    def shards(self) -> int:
        return self.count if self.strategy == "fsdp" else 1

    @property
    def trained(self) -> int:
        return self.model.shape.in_adapter or self.model.shape.parameters - self.model.frozen

    @property
    def width(self) -> int:
        return self.model.shape.width(self.model.arithmetic)

    @property
    def _root_width(self) -> int:
        """Of the embeddings and the head, and of their gradients."""
        return self.width if self.shards > 1 and not self.model.spec.options.cast_lm_head_to_fp32 else 4

    @property
    def _is_cast(self) -> bool:
        """Whether autocast narrows the weights in each pass. FSDP gathers them narrow."""
        return self.shards == 1 and self.model.base_width > self.width
