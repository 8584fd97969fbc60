"""GRPO fine-tuning on Ray. The public interface of this package is `train`, and the names that scripts import.

Imports point down this list:
- `cli.py`: the arguments of the `grpo` command.
- `commands/`, `drop_in/` and `chat_templates.py`: what the commands do, and the layer for TRL and Unsloth scripts.
- `run.py`: one run, from its config to its model.
- `driver/`: starts each attempt, and records what it reports.
- `coordinator.py`: the GRPO loop. Read this first.
- `monitor/` and `report/`: health rules, progress and tracking, and `report.html`.
- `rollout/`: from prompts to scored groups with advantages.
- `cluster/`, `run_folder/` and `events.py`: the hardware, the stored run, and the coordinator's messages.
- `inputs/`: the model, the prompts and the schedule, checked before anything starts.
- `config/` and `data/`: the settings, and the readers of data files.
- `name_clash.py` and `text.py`: a user's file that hides one of our packages, and text for a terminal.
"""

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.name_clash import validate_package_names

if TYPE_CHECKING:
    from pipeline.drop_in.arguments import GRPOConfig
    from pipeline.drop_in.trainer import GRPOTrainer
    from pipeline.drop_in.unsloth.models import FastLanguageModel, is_bf16_supported

__all__ = ["FastLanguageModel", "GRPOConfig", "GRPOTrainer", "is_bf16_supported", "train"]

# The names that TRL and Unsloth scripts import, by the module that defines them.
_FOR_SCRIPTS = {
    "pipeline.drop_in.arguments": ("GRPOConfig",),
    "pipeline.drop_in.trainer": ("GRPOTrainer",),
    "pipeline.drop_in.unsloth.models": (
        *("FastLanguageModel", "FastModel", "FastVisionModel", "PatchFastRL"),
        *("is_bfloat16_supported", "is_bf16_supported"),
    ),
    "pipeline.drop_in.unsloth.generation": ("SamplingParams", "vLLMSamplingParams"),
    "pipeline.drop_in.unsloth.sft": ("SFTConfig", "SFTTrainer"),
    "pipeline.drop_in.unsloth.code_tools": (
        *("check_python_modules", "create_locked_down_function", "execute_with_time_limit"),
    ),
    "pipeline.chat_templates": ("get_chat_template",),
    "trl": (  # Scripts import these on the same line as the trainer.
        *("ModelConfig", "ScriptArguments", "TrlParser", "DatasetMixtureConfig", "get_dataset", "get_peft_config"),
        *("get_quantization_config", "apply_chat_template", "maybe_apply_chat_template", "clone_chat_template"),
    ),
}


def __getattr__(name: str) -> Any:
    """These load torch and TRL, so they are imported on first use."""
    for module, names in _FOR_SCRIPTS.items():
        if name in names:
            validate_package_names()
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def train(config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Path | str:
    """Train, or resume the run in `output_dir`, and return the run folder: a Path, or a URI as text.

    `config` is a YAML file or a mapping with the same keys, in which rewards may be callables and data may be
    datasets or lists of rows. `overrides` are `section.key=value` strings. Bad input raises ValueError before any
    model loads, and a failed run raises RuntimeError.
    """
    validate_package_names()
    # Imported here so that `grpo --help` does not wait for Ray and torch.
    from pipeline.cluster.early_start import starting_while_importing
    from pipeline.config.load import load_config
    from pipeline.monitor.notices import notices

    with notices():
        loaded = load_config(config, overrides)
        with starting_while_importing(loaded, "pipeline.run") as learners:
            from pipeline.run import run

            folder = run(loaded, learners)
    return folder if isinstance(folder, Path) else str(folder)
