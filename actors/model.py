"""Loading the policy. Generators and learners both do it here, so their weights have the same names."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from actors.quantization import Quantization
from actors.supplies import Supplies

# When peft imports it, bitsandbytes asks for a kernel that `load_base` turns off anyway.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))


@dataclass(frozen=True)
class ModelSource:
    """Where the policy starts."""

    base: str  # Hub id or folder
    adapter: str | None = None  # an existing adapter to go on training
    revision: str | None = None  # of the base
    trust_remote_code: bool = False
    attn_implementation: str | None = None
    supplies: Supplies = field(default_factory=Supplies)
    quantization: Quantization | None = None
    adapter_revision: str | None = None

    def here(self) -> "ModelSource":
        """For an actor: gives it the driver's keys, and a copy of any folder that its node lacks."""
        self.supplies.set_keys()
        return replace(
            self, base=self.supplies.here(self.base), adapter=self.adapter and self.supplies.here(self.adapter)
        )

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


def load_config(source: ModelSource) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(source.base, **source.hub_options)


def load_base(source: ModelSource, dtype: str, packed: bool = False) -> Any:
    """The base model, without its adapter.

    A quantised one stays in 4 bits if `packed`. Otherwise it is an ordinary model with the same rounded weights.
    """
    config = load_config(source)
    options = {"dtype": dtype, "attn_implementation": source.attn_implementation, **source.hub_options}
    if source.quantization and not saved_quantization(config):
        from transformers import BitsAndBytesConfig

        options["quantization_config"] = BitsAndBytesConfig(**source.quantization.model_dump())
    in_4_bits = source.quantization or saved_quantization(config)
    if in_4_bits and not packed:
        options["device_map"] = {"": "cpu"}
    model = _model_class(config).from_pretrained(source.base, **options)
    if in_4_bits and not packed:
        return model.dequantize()
    for module in model.modules() if in_4_bits else ():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # a kernel for inference only, which rounds more than training
    return model


def saved_quantization(config: Any) -> dict[str, Any] | None:
    """The options of a model that bitsandbytes had put in 4 bits when it was saved."""
    options = getattr(config, "quantization_config", None)
    return options if isinstance(options, dict) and options.get("load_in_4bit") else None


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
    logging.getLogger("trl").setLevel(logging.ERROR)


def _model_class(config: Any) -> Any:
    import transformers

    # The class that wrote the checkpoint keeps its weight names, which is what vLLM and TRL's reference expect.
    name = (config.architectures or [""])[0]
    return getattr(transformers, name, None) or transformers.AutoModelForCausalLM
