"""The environment variables that the rewards name, which must be the command's wherever a reward runs."""

import importlib.util
import os
import pickletools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray import cloudpickle

from actors.scoring.built_ins import as_scored
from actors.scoring.config import RewardConfig
from actors.scoring.loading import is_built_in
from pipeline.inputs.reward_files import module_of, quoted_texts

# These describe a machine or a process, so the driver's would be wrong on another.
_A_NODES_OWN = re.compile(
    r"_|PATH|HOME|USER|LOGNAME|SHELL|SHLVL|TERM|DISPLAY|PWD|OLDPWD|HOSTNAME|TMPDIR|TE?MP|VIRTUAL_ENV|JAVA_HOME"
    r"|PYTHON(PATH|HOME|EXECUTABLE)|(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|(TORCH|HF)_HOME"
    r"|(HF_\w+|TRANSFORMERS|TRITON)_CACHE(_DIR)?|\w+_(VISIBLE_DEVICES|NUM_THREADS)"
    r"|(LD|DYLD|CONDA|CUDA|NVIDIA|NCCL|GLOO|RAY|SLURM|KUBERNETES|XDG|SSH)_\w+"
)


def named_variables(rewards: Sequence[RewardConfig], source_files: Sequence[Path]) -> dict[str, str]:
    """A name may stand in quotes or as `$NAME`, in the source or in `args`. `"APP_"` stands for all that it begins."""
    own = [reward for reward in map(as_scored, rewards) if not is_built_in(reward.fn)]
    files = {*source_files, *(file for reward in own for file in _installed_source(reward.fn))}
    texts = {text for file in files for text in quoted_texts(file)}
    texts |= {text for reward in own for text in _pickled_texts((reward.fn, reward.args))}
    texts |= {name for text in texts for name in re.findall(r"\$\{?(\w+)", text)}
    beginnings = tuple(text for text in texts if re.fullmatch(r"[A-Z]\w+_", text))
    return {
        name: value
        for name, value in os.environ.items()
        if (name in texts or name.startswith(beginnings)) and not _A_NODES_OWN.fullmatch(name)
    }


def _installed_source(fn: Any) -> list[Path]:
    """The reward's module, even if it is not beside the config."""
    with suppress(ImportError, ValueError, AttributeError):
        spec = importlib.util.find_spec(module_of(fn))
        if spec and spec.origin and spec.origin.endswith(".py"):
            return [Path(spec.origin)]
    return []


def _pickled_texts(value: Any) -> Iterator[str]:
    """A function from a notebook has no file, but its constants are pickled with it."""
    return (text for _, text, _ in pickletools.genops(cloudpickle.dumps(value)) if isinstance(text, str))
