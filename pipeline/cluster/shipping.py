"""Getting the driver's rewards, models, secrets and variables to actors on any node. They travel as arguments."""

import importlib.util
import os
import pickletools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from actors.model.loading import ModelSource
from actors.runtime.driver_files import DriverFiles, FileBundle, this_node
from actors.scoring.built_ins import as_scored, judges
from actors.scoring.config import RewardConfig, RewardPoolConfig
from actors.scoring.loading import CodeSnapshot, is_built_in, traits
from pipeline.cluster.judge_storage import judge_storage
from pipeline.config.schema import Config
from pipeline.inputs.reward_files import module_of, named_data, option_files, quoted_texts, remember_secrets_of, sources

# These describe a machine or a process, so the driver's would be wrong on another.
_A_NODES_OWN = re.compile(
    r"_|PATH|HOME|USER|LOGNAME|SHELL|SHLVL|TERM|DISPLAY|PWD|OLDPWD|HOSTNAME|TMPDIR|TE?MP|VIRTUAL_ENV|JAVA_HOME"
    r"|PYTHON(PATH|HOME|EXECUTABLE)|(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|(TORCH|HF)_HOME"
    r"|(HF_\w+|TRANSFORMERS|TRITON)_CACHE(_DIR)?|\w+_(VISIBLE_DEVICES|NUM_THREADS)"
    r"|(LD|DYLD|CONDA|CUDA|NVIDIA|NCCL|GLOO|RAY|SLURM|KUBERNETES|XDG|SSH)_\w+"
)
STORAGE_SECRETS = r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|REGION|DEFAULT_REGION|ENDPOINT_URL(_S3)?)"


@dataclass(frozen=True)
class RewardPoolSpec:
    """What the reward pool is made from. The environment pool gets the same files and code."""

    rewards: list[RewardConfig]
    pool: RewardPoolConfig
    search_path: list[str]
    driver_files: DriverFiles
    code: CodeSnapshot


def pack(config: Config, rewards: Sequence[RewardConfig]) -> RewardPoolSpec:
    """Take a snapshot of the user's files, so that a worker which starts later cannot read a later edit."""
    user_code = [*rewards, *config.tool_code]
    code = sources(user_code, [*config.search_path, str(Path(sys.argv[0]).absolute().parent)])
    remember_secrets_of(user_code, code)
    files = FileBundle.of({*code, *named_data(code, Path.cwd()), *option_files(rewards)})
    # A judge's model is loaded by the generators that serve it, and not by a reward worker.
    in_workers = [reward for reward in map(as_scored, rewards) if not traits(reward.fn).is_judge]
    named = [reward.args.get(traits(reward.fn).model or "") for reward in in_workers]
    folders = [name for value in named for name in (value if isinstance(value, list) else [value])]
    variables = [str(endpoint.key_variable) for judge in judges(rewards).values() for endpoint in judge.endpoints]
    environment = _secrets(r".*_API_KEY", *map(re.escape, variables)) | named_variables(user_code, code)
    driver_files = DriverFiles(None, environment, (files, *_model_bundles(folders)))
    snapshot = CodeSnapshot({str(file): file.read_bytes() for file in code}, os.getcwd())
    return RewardPoolSpec(list(rewards), config.reward_pool, config.search_path, driver_files, snapshot)


@contextmanager
def sent_from_here(reward_spec: RewardPoolSpec) -> Iterator[RewardPoolSpec]:
    """Ray must be running. While it is open, judges' files are kept in step with any URI that they live at."""
    driver_files = replace(reward_spec.driver_files, node=this_node())
    with judge_storage(reward_spec.rewards) as with_local_files:
        yield replace(reward_spec, rewards=with_local_files, driver_files=driver_files)


def named_variables(rewards: Sequence[RewardConfig], source_files: Sequence[Path]) -> dict[str, str]:
    """The variables that the rewards' source or `args` name, in quotes or as `$NAME`. `"APP_"` counts as a prefix."""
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


def _secrets(*patterns: str) -> dict[str, str]:
    """The driver's variables that match, and its Hub token wherever that is kept."""
    from huggingface_hub import get_token

    found = {name: value for name, value in os.environ.items() if any(re.fullmatch(p, name) for p in patterns)}
    token = get_token()
    return found | ({"HF_TOKEN": token} if token else {})


def _model_bundles(names: Iterable[object]) -> tuple[FileBundle, ...]:
    folders = {Path(name) for name in names if isinstance(name, str) and name.startswith("/")}
    return tuple(FileBundle.of_model(folder) for folder in sorted(folders) if folder.is_dir())


def with_driver_files(source: ModelSource, *secret_patterns: str) -> ModelSource:
    node = this_node() if ray.is_initialized() else None
    files = DriverFiles(node, _secrets(*secret_patterns), _model_bundles([source.base, source.adapter]))
    return replace(source, driver_files=files)
