"""`FastLanguageModel`, which returns ordinary transformers and peft models with Unsloth's methods added."""

import dataclasses
import logging
import os
import re
from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from transformers.pytorch_utils import Conv1D

from actors.errors import InputError, suggest
from pipeline.drop_in import model_io
from pipeline.drop_in.unsloth import generation, saving
from pipeline.drop_in.user_model import describes, with_adapter
from pipeline.monitor.notices import notices

log = logging.getLogger("grpo")

# These set up Unsloth's own vLLM engine, its patches and its use of memory. None changes what is trained.
_NOT_NEEDED = {
    *("fast_inference", "max_lora_rank", "gpu_memory_utilization", "float8_kv_cache", "disable_log_stats"),
    *("enforce_eager", "max_num_seqs", "enable_prefix_caching", "compilation_config", "conservativeness"),
    *("offload_embedding", "fix_tokenizer", "use_exact_model_name", "fullgraph", "return_logits", "use_cache"),
    *("float32_mixed_precision", "temporary_location", "auto_model", "low_cpu_mem_usage", "use_kernels"),
}
_FOR_TRANSFORMERS = (*model_io.HUB_OPTIONS, "attn_implementation", "device_map", "max_memory")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")


def is_bfloat16_supported() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def PatchFastRL(algorithm: str | None = None, FastLanguageModel: Any = None) -> None:
    """Older Unsloth scripts call this to patch TRL. Nothing needs patching here."""


class FastLanguageModel:
    """Takes what Unsloth's `FastLanguageModel`, `FastModel` and `FastVisionModel` take. Bad input raises ValueError."""

    @staticmethod
    @notices()
    def from_pretrained(
        model_name: str | os.PathLike[str],
        max_seq_length: int | None = 2048,
        dtype: Any = None,
        load_in_4bit: bool = True,
        load_in_8bit: bool = False,
        load_in_16bit: bool = False,
        full_finetuning: bool = False,
        token: str | None = None,
        *,
        load_in_fp8: bool | str = False,
        quantization_config: Any = None,
        tokenizer_name: str | None = None,
        resize_model_vocab: int | None = None,
        use_gradient_checkpointing: bool | str = "unsloth",
        random_state: int = 3407,
        **more: Any,
    ) -> tuple[Any, Any]:
        """Returns the model and its tokenizer. `model_name` may also be an adapter, or a model saved in 4 bits."""
        dtype = more.pop("torch_dtype", None) or dtype
        options = {key: more.pop(key) for key in _FOR_TRANSFORMERS if key in more}
        _drop_unneeded("from_pretrained", more, _FOR_TRANSFORMERS)
        if isinstance(token, str) and token:
            os.environ["HF_TOKEN"] = token  # The workers download the model too.
        if load_in_8bit or load_in_fp8:
            log.warning("load_in_8bit and load_in_fp8 are read as load_in_16bit. To save memory, use load_in_4bit.")
        options |= model_io.with_usable_dtype({"dtype": dtype or _default_dtype()})
        if load_in_4bit and not (load_in_8bit or load_in_16bit or load_in_fp8 or full_finetuning):
            quantization_config = quantization_config or model_io.nf4(
                _default_dtype() if dtype == "auto" else options["dtype"]
            )
        if quantization_config:
            options["quantization_config"] = model_io.four_bits(quantization_config)
            if not find_spec("bitsandbytes"):
                raise InputError("load_in_4bit needs bitsandbytes. Install this package's extra 'qlora'.")

        name = model_io.location(os.fspath(model_name))
        model = model_io.load_model(name, options)
        base = model_io.base_of(model)
        is_quantized = getattr(base, "is_quantized", False)
        if is_quantized and full_finetuning:
            raise InputError(f"full_finetuning cannot train the 4-bit weights of {name}. Give its 16-bit edition.")
        if is_quantized != bool(quantization_config):
            form = "stays in 4 bits" if is_quantized else "is dequantised, since its own format cannot train"
            log.warning("%s was saved quantised. Whatever load_in_4bit says, it %s.", name, form)
        if resize_model_vocab:
            torch.manual_seed(random_state)
            model.resize_token_embeddings(resize_model_vocab)
        _set_checkpointing(model, use_gradient_checkpointing)

        tokenizer = model_io.tokenizer_for(tokenizer_name or name, None, model_io.hub_options_in(options))
        tokenizer.apply_chat_template = MethodType(apply_chat_template, tokenizer)
        base.max_seq_length, base.full_finetuning, base.fast_tokenizer = max_seq_length, full_finetuning, tokenizer
        _add_methods(base)
        return _add_methods(model), tokenizer

    @staticmethod
    @notices()
    def get_peft_model(
        model: Any,
        r: int = 16,
        target_modules: Any = None,
        lora_alpha: float = 16,
        lora_dropout: float = 0.0,
        bias: str = "none",
        *,
        finetune_vision_layers: bool = False,
        finetune_language_layers: bool = True,
        finetune_attention_modules: bool = True,
        finetune_mlp_modules: bool = True,
        use_gradient_checkpointing: bool | str = "unsloth",
        random_state: int = 3407,
        max_seq_length: int | None = None,
        **more: Any,
    ) -> Any:
        """Returns the model with a LoRA adapter. Any other option of `peft.LoraConfig` can be given too."""
        if getattr(model, "full_finetuning", False):
            log.warning("get_peft_model adds no adapter, because full_finetuning trains every weight.")
            return model
        if finetune_vision_layers:
            log.warning("finetune_vision_layers is read as False: training here is text-only.")
        if not finetune_language_layers:
            raise InputError("finetune_language_layers=False leaves nothing to train on text. Remove it.")
        lora_keys = [field.name for field in dataclasses.fields(LoraConfig)]
        options = {key: more.pop(key) for key in lora_keys if key in more}
        options = {key: value for key, value in options.items() if value is not None}
        _drop_unneeded("get_peft_model", more, lora_keys)

        base = model_io.base_of(model)
        if target_modules is None:
            target_modules = _linear_layers(base, finetune_attention_modules, finetune_mlp_modules)
        config = LoraConfig(
            r=r,
            target_modules=target_modules if isinstance(target_modules, str) else list(target_modules),
            lora_alpha=lora_alpha,
            lora_dropout=lora_dropout,
            bias=bias,
            **{"task_type": "CAUSAL_LM", "exclude_modules": _outside_the_language_model(base)} | options,
        )
        if isinstance(model, PeftModel) and not describes(config, model):
            raise InputError(
                "the model already has an adapter with other options. Remove get_peft_model to train that adapter, "
                "or pass model.merge_and_unload()."
            )
        model = with_adapter(model, config, random_state)
        base.max_seq_length = max_seq_length or getattr(base, "max_seq_length", None)
        _set_checkpointing(model, use_gradient_checkpointing)
        return _add_methods(model)

    @staticmethod
    def for_inference(model: Any) -> Any:
        return model.eval()

    @staticmethod
    def for_training(model: Any, use_gradient_checkpointing: bool | str = True) -> Any:
        _set_checkpointing(model, use_gradient_checkpointing)
        return model.train()


FastModel = FastVisionModel = FastLanguageModel
is_bf16_supported = is_bfloat16_supported


def apply_chat_template(tokenizer: Any, *arguments: Any, **options: Any) -> Any:
    """Unsloth's notebooks count the tokens of a chat, so they expect the list that transformers 4 returned."""
    if not options.get("return_assistant_tokens_mask"):
        options.setdefault("return_dict", options.get("return_tensors") is not None)
    return type(tokenizer).apply_chat_template(tokenizer, *arguments, **options)


def _add_methods(model: Any) -> Any:
    modes = (FastLanguageModel.for_inference, FastLanguageModel.for_training)
    for method in (*generation.METHODS, *saving.METHODS, *modes):
        setattr(model, method.__name__, MethodType(method, model))
    return model.eval()


def _drop_unneeded(call: str, options: dict[str, Any], others: Any) -> None:
    given = [key for key, value in options.items() if value is not None and value is not False]
    for key in given:
        if key not in _NOT_NEEDED and not key.startswith("unsloth_"):
            raise InputError(f"{call} has no option {key!r} here. {suggest(key, {*_NOT_NEEDED, *others})}")
    if given:
        message = "Not needed: %s. Unsloth's kernels and engine are not used, and the run sets up its own generators."
        log.warning(message, ", ".join(given))


def _default_dtype() -> str:
    if not torch.cuda.is_available():
        return "float32"
    return "bfloat16" if is_bfloat16_supported() else "float16"


def _set_checkpointing(model: Any, wanted: bool | str) -> None:
    """This serves training in the script's own process. The learners follow `GRPOConfig.gradient_checkpointing`."""
    if wanted not in (True, False, None, "unsloth"):
        raise InputError(f"use_gradient_checkpointing should be True, False or 'unsloth', not {wanted!r}.")
    if wanted and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif model.is_gradient_checkpointing:
        model.gradient_checkpointing_disable()


def _linear_layers(model: Any, attention: bool, mlp: bool) -> list[str]:
    """Returns the names of the language model's projections, without the routers of a mixture of experts."""
    chosen: set[str] = set()
    others: set[str] = set()
    for path, module in model.get_decoder().named_modules():
        inside_block = re.fullmatch(r".*?\.\d+\.(.+?)(\.base_layer)?", path)
        if inside_block and isinstance(module, torch.nn.Linear | Conv1D) and ".lora_" not in path:
            name = inside_block[1]
            is_wanted = (attention if _ATTENTION.search(name) else mlp) and not _ROUTER.search(name)
            (chosen if is_wanted else others).add(name)
    if not chosen:
        raise InputError("finetune_attention_modules and finetune_mlp_modules leave nothing to train. Set one to True.")
    ambiguous = {name.rpartition(".")[2] for name in others}
    return sorted({name if (last := name.rpartition(".")[2]) in ambiguous else last for name in chosen})


def _outside_the_language_model(model: Any) -> str | None:
    """Returns a pattern for the vision and audio towers, whose layers have the same names but never see text."""
    if model.config.get_text_config() is model.config:
        return None
    decoder = model.get_decoder()
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    return rf"(?!{re.escape(prefix)}\.).*" if prefix else None
