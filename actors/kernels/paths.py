"""Which forward pass a model takes. The plan asks too, so this needs neither weights nor torch."""

from dataclasses import dataclass
from typing import Any, Literal

# In these architectures, tokens interact only through `position_ids` and transformers' attention interface, which is
# told of any sliding window.
SHAREABLE = (
    *("gemma", "gemma2", "gemma3_text", "gemma4_text", "glm4", "glm4_moe", "gpt_oss", "granite", "llama", "ministral"),
    *("ministral3", "mistral", "mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
MULTIMODAL = ("gemma3", "gemma4", "mistral3")  # these hand text to their language model as it is
_WITH_SINKS = ("gpt_oss",)

# Variable-length attention reads a copy of each row's keys and values. A pass holds at most this many for each token
# of its budget.
KEYS_PER_TOKEN = 8

PathKind = Literal["varlen", "masked", "padded"]


@dataclass(frozen=True)
class ForwardPath:
    """`varlen` and `masked` compute a shared prompt once, with FlashAttention or with a mask. `padded` does not."""

    kind: PathKind
    reason: str | None = None  # a sentence for the user, if this hardware has a faster path


def forward_path(config: Any, dtype: str, attn_implementation: str | None, on_gpu: bool) -> ForwardPath:
    """`config` is the model's, and `dtype` is that of the learner's arithmetic."""
    attention, text = attn_implementation or "sdpa", config.get_text_config()
    if unshareable := why_unshareable(config):
        return ForwardPath("padded", f"Each completion computes its prompt again, because {unshareable}.")
    if text.model_type in _WITH_SINKS:
        obstacle = "this model has attention sinks"
    elif getattr(text, "attn_logit_softcapping", None):
        obstacle = "this model caps its attention scores"
    elif dtype == "float32":
        obstacle = "the learner computes in float32"
    elif attention != "sdpa" and "flash" not in attention:
        obstacle = f"attn_implementation is {attention}"
    elif on_gpu:
        return ForwardPath("varlen")
    else:
        obstacle = "there is no GPU"
    if attention not in ("sdpa", "eager"):
        reason = f"Each completion computes its prompt again, because attn_implementation is {attention}."
        return ForwardPath("padded", reason)
    reason = f"Prompts are shared through a mask, which is slower than FlashAttention, because {obstacle}."
    return ForwardPath("masked", reason if on_gpu else None)


def why_unshareable(config: Any) -> str | None:
    """Why a prefix tree might not be exact for this architecture, if so."""
    text = config.get_text_config()
    if getattr(config, "auto_map", None):  # then its model_type says nothing about its attention
        return "this model has its own code"
    if text.model_type in SHAREABLE and (text is config or config.model_type in MULTIMODAL):
        return None
    if {"linear_attention", "conv", "mamba"} & set(getattr(text, "layer_types", None) or ()):
        return f"{config.model_type} has recurrent layers"
    return f"sharing is not known to be exact for {config.model_type}"
