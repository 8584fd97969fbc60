"""A base model in 4 bits, for QLoRA."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from actors.config import Section

DTYPE_BY_NAME = BeforeValidator(lambda dtype: str(dtype).removeprefix("torch."))  # scripts give torch's own objects
_Float = Literal["float32", "bfloat16", "float16"]
# `BitsAndBytesConfig.to_dict` also returns these keys, which do not matter in 4 bits.
_BOOKKEEPING = {"quant_method", "_load_in_4bit", "_load_in_8bit"}
_INT8_DEFAULTS = {
    "load_in_8bit": False,
    "llm_int8_threshold": 6.0,
    "llm_int8_enable_fp32_cpu_offload": False,
    "llm_int8_has_fp16_weight": False,
}


class Quantization(Section):
    """The 4-bit options of `transformers.BitsAndBytesConfig`, with its defaults."""

    load_in_4bit: bool = False
    bnb_4bit_quant_type: Literal["fp4", "nf4"] = "fp4"
    bnb_4bit_compute_dtype: Annotated[_Float, DTYPE_BY_NAME] = "float32"
    bnb_4bit_use_double_quant: bool = False
    bnb_4bit_quant_storage: Annotated[Literal["uint8", _Float], DTYPE_BY_NAME] = "uint8"
    llm_int8_skip_modules: list[str] | None = None  # despite its name, this applies in 4 bits too

    @model_validator(mode="after")
    def _four_bits(self) -> Self:
        if not self.load_in_4bit:
            raise ValueError("needs load_in_4bit: true. Add that, or remove quantization_config")
        return self


def four_bit_options(given: Any) -> Any:
    """The 4-bit options of a `BitsAndBytesConfig` or a mapping. Any other value is left for validation to refuse."""
    options = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(options, dict):
        return options
    if options.get("quant_method", "bitsandbytes") != "bitsandbytes":
        raise ValueError("only bitsandbytes is supported. Use the options of BitsAndBytesConfig")
    for key, default in _INT8_DEFAULTS.items():
        if options.get(key, default) != default:
            raise ValueError(f"{key} is for 8-bit weights, and only 4 bits are supported. Use load_in_4bit instead")
    return {key: value for key, value in options.items() if key not in {*_BOOKKEEPING, *_INT8_DEFAULTS}}
