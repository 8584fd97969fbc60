"""TRL's own supervised trainer, for a warm-up before GRPO. It runs in the script's process, and not on Ray."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import trl

from pipeline.drop_in.unsloth.models import is_bfloat16_supported

# Older TRL took these options in the trainer, and Unsloth still does. The values are their names in `SFTConfig`.
_MOVED = {"max_seq_length": "max_length"} | {key: key for key in ("dataset_text_field", "dataset_num_proc", "packing")}


@dataclass
class SFTConfig(trl.SFTConfig):
    """Also takes two options that TRL has removed. By default, it uses the precision that the machine has."""

    max_seq_length: int | None = None
    warmup_ratio: float | None = None

    def __post_init__(self) -> None:
        values = self.__dict__
        if self.max_seq_length:
            values["max_length"] = self.max_seq_length
        if self.warmup_ratio and not values["warmup_steps"]:
            values["warmup_steps"] = self.warmup_ratio
        if not torch.cuda.is_available():
            values.update(bf16=False, fp16=False)
        elif values["bf16"] is None and not is_bfloat16_supported():
            values.update(bf16=False, fp16=True)
        super().__post_init__()


class SFTTrainer(trl.SFTTrainer):
    """Also takes `tokenizer`, and the options that older TRL took here instead of in `SFTConfig`."""

    def __init__(self, model: Any, args: Any = None, *arguments: Any, tokenizer: Any = None, **options: Any) -> None:
        if args is None:
            args = SFTConfig()
        elif not isinstance(args, trl.SFTConfig):
            args = SFTConfig(**{key: getattr(args, key) for key in args.to_dict().keys() & vars(SFTConfig())})
        args = copy.copy(args)
        if args.max_length == trl.SFTConfig.max_length:
            args.max_length = getattr(model, "max_seq_length", None) or args.max_length
        for key in _MOVED.keys() & options.keys():
            setattr(args, _MOVED[key], options.pop(key))
        if tokenizer is not None:
            options["processing_class"] = tokenizer
        super().__init__(model, args, *arguments, **options)

    def train(self, *arguments: Any, **options: Any) -> Any:
        """Leaves the model ready for `generate`, which has no cache while gradient checkpointing is at work."""
        try:
            return super().train(*arguments, **options)
        finally:
            self.model.eval()
