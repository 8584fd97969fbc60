"""Loading the policy: its base, and any adapter that was saved earlier.

Generators and learners both load it here, so their weights have the same names.
"""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from actors.errors import RunError
from actors.model.quantization import Quantization
from actors.model.weight_files import Shapes
from actors.runtime.driver_files import DriverFiles

# When peft imports it, bitsandbytes asks for a kernel that `load_base` turns off anyway.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))

# These formats cannot be trained, so they are dequantised on loading, as in TRL. The values name transformers' classes.
DEQUANTIZED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class ModelSource:
    """Where the policy starts."""

    base: str  # Hub id or folder
    adapter: str | None = None  # an existing adapter to go on training
    revision: str | None = None  # of the base
    trust_remote_code: bool = False
    attn_implementation: str | None = None
    driver_files: DriverFiles = field(default_factory=DriverFiles)
    quantization: Quantization | None = None
    adapter_revision: str | None = None
    is_converted: bool = False  # whether `load_base` dequantises the base or adds the adapter's embeddings

    def on_this_node(self) -> "ModelSource":
        """Give this actor the driver's secrets, and return the source with paths that exist on its node."""
        self.driver_files.set_secrets()
        local_path = self.driver_files.local_path
        return replace(self, base=local_path(self.base), adapter=self.adapter and local_path(self.adapter))

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


def load_config(source: ModelSource) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(source.base, **source.hub_options)


def find_file(source: ModelSource, name: str) -> Path | None:
    """Find a file in the adapter or else in the base, and download it if need be."""
    from transformers.utils import cached_file

    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    for model, revision in ((source.adapter, source.adapter_revision), (source.base, source.revision)):
        file = cached_file(model, name, revision=revision, **optional) if model else None
        if file:
            return Path(file)
    return None


def load_base(source: ModelSource, dtype: str, packed: bool = False) -> Any:
    """Load the base model without its adapter, but with any embeddings that were saved with the adapter.

    A 4-bit model stays in 4 bits if `packed`. Otherwise it becomes an ordinary model with the same rounded weights.
    A model that was published in MXFP4 or FP8 is always dequantised.
    """
    config = load_config(source)
    in_4_bits = source.quantization or saved_quantization(config)
    unpacks = in_4_bits and not packed
    model = from_pretrained(source, config, dtype, device_map={"": "cpu"} if unpacks else None)
    if dequantizer_of(config):
        finish_dequantizing(model)
    elif unpacks:
        model = model.dequantize()
        finish_dequantizing(model)
    avoid_inference_kernel(model)
    load_embeddings(model, base_tensors(source))
    return model


def avoid_inference_kernel(model: Any) -> None:
    """On some CPUs, bitsandbytes would repack 4-bit layers for a kernel that cannot train and that rounds more."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def from_pretrained(source: ModelSource, config: Any, dtype: str, device_map: Any) -> Any:
    """Have transformers load the base, and refuse files that do not fit it."""
    import transformers

    options = {"dtype": dtype, "attn_implementation": source.attn_implementation, **source.hub_options}
    if dequantizer := dequantizer_of(config):
        options["quantization_config"] = getattr(transformers, dequantizer)(dequantize=True)
    elif source.quantization and not saved_quantization(config):
        options["quantization_config"] = transformers.BitsAndBytesConfig(**source.quantization.model_dump())
    model, report = _model_class(config).from_pretrained(
        source.base, device_map=device_map, output_loading_info=True, **options
    )
    if problem := _problem(report):
        raise RunError(f"the weights of {source.base} do not fit a {type(model).__name__}: {problem}.")
    if model.can_generate() and not model.generation_config.do_sample:
        for name in _SAMPLING_OPTIONS:  # they have no effect then, and transformers refuses to save them
            setattr(model.generation_config, name, None)
    return model


def dequantizer_of(config: Any) -> str | None:
    return DEQUANTIZED.get(quantization_of(config).get("quant_method", ""))


def finish_dequantizing(dequantized: Any) -> None:
    """Make a model ordinary. transformers leaves MXFP4 experts in bfloat16, and would repack or drop them on saving."""
    import torch

    dequantized._weight_conversions = None
    for parameter in dequantized.parameters():
        if parameter.dtype != torch.float32:
            parameter.data = parameter.data.to(dequantized.config.dtype)


def quantization_of(config: Any) -> dict[str, Any]:
    """The options that a model was quantised with before it was saved, if it was."""
    text_config = config.get_text_config()
    options = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
    return options if isinstance(options, dict) else {}


def saved_quantization(config: Any) -> dict[str, Any] | None:
    """The options of a model that bitsandbytes had put in 4 bits when it was saved."""
    options = quantization_of(config)
    return options if options.get("load_in_4bit") else None


def dtype_of(config: Any, given: str) -> str:
    """Resolve `auto` to the dtype that the model was saved in."""
    return str(config.dtype or "float32").removeprefix("torch.") if given == "auto" else given


def weight_mismatch(model: Any, stored: Shapes) -> str | None:
    """Describe how tensors of these shapes do not fit the model, if so. transformers finds out by loading blanks."""
    import torch
    from transformers.utils import logging as transformers_logging

    empty = {name: torch.empty(shape, device="meta") for name, shape in stored.items()}
    options = {"device_map": "meta", "ignore_mismatched_sizes": True, "output_loading_info": True}
    verbosity = transformers_logging.get_verbosity()
    quieten_libraries()
    try:
        _, report = type(model).from_pretrained(
            None, config=model.config, state_dict=empty, attn_implementation=None, **options
        )
    except RuntimeError:
        return "the tensors that are joined into one weight, such as a layer's experts, are incomplete or unequal"
    finally:
        transformers_logging.set_verbosity(verbosity)
    return _problem(report)


def _problem(report: dict[str, Any]) -> str | None:
    """Describe transformers' loading report, which leaves out the tensors that an architecture declares ignorable."""
    kinds = {
        "nothing is stored for": sorted(report["missing_keys"]),
        "it has no place for": sorted(report["unexpected_keys"]),
        "the shape differs for": sorted(name for name, *_ in report["mismatched_keys"]),
    }
    found = []
    for kind, names in kinds.items():
        if names:
            found.append(f"{kind} {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else ""))
    return "; ".join(found) or None


def load_skeleton(source: ModelSource) -> Any:
    """The base model's modules with no weights, to check a config against."""
    import torch

    config = load_config(source)
    model_class = _model_class(config)
    with torch.device("meta"):
        if hasattr(model_class, "from_config"):
            return model_class.from_config(config, trust_remote_code=source.trust_remote_code)
        return model_class(config)


def quieten_libraries() -> None:
    """Keep a worker's loading bars and advice out of the run's output."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    for name in ("trl", "httpx", "httpx2"):  # under Ray Train, every request to the Hub would be printed
        logging.getLogger(name).setLevel(logging.ERROR)


def _model_class(config: Any) -> Any:
    import transformers

    # The class that wrote the checkpoint keeps its weight names, which is what vLLM and TRL's reference expect.
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named
    if "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or ()):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_adapter(base: Any, name: str, revision: str | None = None, trains: bool = False) -> Any:
    """Load an adapter strictly. By default peft only warns of a tensor without a layer, or a layer without one."""
    from peft import PeftModel

    return PeftModel.from_pretrained(base, name, revision=revision, is_trainable=trains, strict_adapter_check="error")


def base_tensors(source: ModelSource) -> dict[str, Any]:
    """The tensors in the adapter's file that replace weights of the base, by their names in that file."""
    if not source.adapter:
        return {}
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(source.adapter, revision=source.adapter_revision)
    trained = getattr(config, "modules_to_save", None) or ()
    return {
        name: tensor
        for name, tensor in _adapter_tensors(source).items()
        if not is_adapter_tensor(name) and not any(f".{module}." in name for module in trained)
    }


def is_blank(source: ModelSource) -> bool:
    """Whether the adapter is untrained, like a new one that a TRL script hands over as a folder."""
    tensors = _adapter_tensors(source)
    return not any(tensors[name].any() for name in tensors if ".lora_B" in name or ".lora_embedding_A" in name)


def _adapter_tensors(source: ModelSource) -> dict[str, Any]:
    from peft import load_peft_weights

    return load_peft_weights(str(source.adapter), "cpu", revision=source.adapter_revision)


def is_adapter_tensor(name: str) -> bool:
    return ".lora_" in name or ".trainable_tokens_" in name


def load_embeddings(model: Any, tensors: dict[str, Any]) -> None:
    """Give the base the embeddings that an earlier fine-tune resized or changed. They stay frozen, as in peft."""
    if not tensors:
        return
    import torch

    given = {name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    modules = {name for name, module in model.named_modules() if module in layers}
    strays = [name for name in given if name.rpartition(".")[0] not in modules]
    if strays:
        raise RunError(f"it holds {strays[0]}, which is neither an adapter's weight nor this model's embeddings")
    model.resize_token_embeddings(len(next(iter(given.values()))), mean_resizing=False)
    with torch.no_grad():
        for name, tensor in given.items():
            model.get_parameter(name).copy_(tensor)
