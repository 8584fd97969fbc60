"""The `environment_pool` section of the config."""

from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from actors.scoring.config import DEFAULT_TIMEOUT_S, WorkerPoolConfig


class EnvironmentPoolConfig(WorkerPoolConfig):
    usual_max_workers: ClassVar[int] = 64  # a plain tool takes a whole worker, even while it only waits

    timeout_s: PositiveFloat = DEFAULT_TIMEOUT_S  # of one call
    # An instance cannot move, so the workers have to be there when a batch starts, however long the last one trained.
    idle_timeout_s: PositiveFloat = 900.0
    max_instances: PositiveInt | None = None
