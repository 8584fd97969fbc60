"""Getting the rewards, with their files, API keys and variables, to workers on any node."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from actors.runtime.driver_files import DriverFiles, FileBundle, this_node
from actors.scoring.built_ins import as_scored, judges
from actors.scoring.code_snapshot import CodeSnapshot
from actors.scoring.config import RewardConfig, RewardPoolConfig
from actors.scoring.loading import traits
from pipeline.cluster.judge_storage import judge_storage
from pipeline.cluster.reward_variables import named_variables
from pipeline.cluster.secrets import keys, model_bundles
from pipeline.config.schema import Config
from pipeline.inputs.reward_files import named_data, option_files, remember_secrets_of, sources


@dataclass(frozen=True)
class RewardPoolSpec:
    """What the reward pool is made from."""

    rewards: list[RewardConfig]
    pool: RewardPoolConfig
    search_path: list[str]
    driver_files: DriverFiles
    code: CodeSnapshot


def pack(config: Config, rewards: Sequence[RewardConfig]) -> RewardPoolSpec:
    """Take a snapshot of the rewards' files, so that a worker which starts later cannot read a later edit."""
    code = sources(rewards, [*config.search_path, str(Path(sys.argv[0]).absolute().parent)])
    remember_secrets_of(rewards, code)
    files = FileBundle.of({*code, *named_data(code, Path.cwd()), *option_files(rewards)})
    # A judge's model is loaded by the generators that serve it, and not by a reward worker.
    in_workers = [reward for reward in map(as_scored, rewards) if not traits(reward.fn).is_judge]
    named = [reward.args.get(traits(reward.fn).model or "") for reward in in_workers]
    folders = [name for value in named for name in (value if isinstance(value, list) else [value])]
    variables = [str(endpoint.key_variable) for judge in judges(rewards).values() for endpoint in judge.endpoints]
    environment = keys(r".*_API_KEY", *map(re.escape, variables)) | named_variables(rewards, code)
    driver_files = DriverFiles(None, environment, (files, *model_bundles(folders)))
    snapshot = CodeSnapshot({str(file): file.read_bytes() for file in code}, os.getcwd())
    return RewardPoolSpec(list(rewards), config.reward_pool, config.search_path, driver_files, snapshot)


@contextmanager
def sent_from_here(reward_spec: RewardPoolSpec) -> Iterator[RewardPoolSpec]:
    """Ray must be running. While it is open, judges' files are kept in step with any URI that they live at."""
    with judge_storage(reward_spec.rewards) as with_local_files:
        yield replace(
            reward_spec, rewards=with_local_files, driver_files=replace(reward_spec.driver_files, node=this_node())
        )
