"""The `health` section of the config."""

from typing import Literal

from pydantic import Field, PositiveFloat

from actors.config import Section

Action = Literal["off", "warn", "stop"]


class HealthConfig(Section):
    reward_std: Action = "warn"
    kl: Action = "warn"
    flat_reward: Action = "warn"
    identical: Action = "warn"
    cut_off: Action = "warn"
    constant_reward: Action = "warn"
    failing_reward: Action = "stop"
    held_out: Action = "warn"
    sampler: Action = "warn"

    min_reward_std: float = Field(default=0.001, ge=0)
    max_kl: PositiveFloat = 0.5
    flat_steps: int = Field(default=50, ge=4)
    max_cut_off: float = Field(default=0.7, ge=0, lt=1)
    max_sampler_gap: PositiveFloat = 0.1
