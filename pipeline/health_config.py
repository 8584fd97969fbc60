"""The `health` section of the config."""

from typing import Any, Literal, get_args

from pydantic import Field, PositiveFloat, model_validator

from actors.section import Section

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

    @model_validator(mode="before")
    @classmethod
    def _off_is_a_word(cls, values: Any) -> Any:
        """YAML reads `off` as false, and `on` as true."""
        if not isinstance(values, dict):
            return values
        rules = [name for name, field in cls.model_fields.items() if "off" in get_args(field.annotation)]
        words = {name: "on" if values[name] else "off" for name in rules if isinstance(values.get(name), bool)}
        return values | words
