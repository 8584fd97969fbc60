"""The `tune` section of the config."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from actors.config import Section

Seed = Annotated[int, Field(ge=0, lt=2**32)]


class TuneConfig(Section):
    space: dict[str, Any] | None = None
    metric: str = "eval/reward"
    mode: Literal["max", "min"] = "max"

    search: Literal["auto", "grid", "random", "optuna"] = "auto"
    seed: Seed = 0
    trials: PositiveInt | None = None
    time_budget_s: PositiveFloat | None = None

    early_stopping: Literal["halving", "asha", "none"] = "halving"
    reduction_factor: float = Field(default=2.0, gt=1)
    min_evaluations: PositiveInt = 1

    seeds: PositiveInt | list[Seed] = 1
    leaders: PositiveInt = 2

    max_concurrent: PositiveInt | None = None
    max_gpus: NonNegativeInt | None = None
    retry_failed: bool = False

    @field_validator("early_stopping", mode="plain")
    @classmethod
    def _named_or_switched(cls, given: Any) -> str:
        """Also accepts true, false and null, because users write this key as a switch."""
        name = {True: "halving", False: "none", None: "none"}[given] if isinstance(given, bool | None) else given
        if str(name).lower() not in ("halving", "asha", "none"):
            raise ValueError(f"should be halving, asha or none, not {given!r:.80}")
        return str(name).lower()

    @property
    def states_rungs(self) -> bool:
        return bool(self.model_fields_set & {"reduction_factor", "min_evaluations"})

    def finalists(self, own_seed: int) -> int:
        """Returns the number of trials that successive halving takes to the end, at the least."""
        return self.leaders if "leaders" in self.model_fields_set or self.other_seeds(own_seed) else 1

    def other_seeds(self, own: int) -> list[int]:
        """Returns the seeds for the repeats of a leader that trained with the seed `own`."""
        seeds = self.seeds if isinstance(self.seeds, list) else [(own + n) % 2**32 for n in range(self.seeds)]
        return [seed for seed in dict.fromkeys(seeds) if seed != own]
