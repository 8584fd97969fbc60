"""The base class for the options of the built-ins that are classes."""

import difflib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        """Validate the options, or raise a one-line ValueError. It quotes no value, because one might be a secret."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first.get("ctx", {}).get("error") or first["msg"]
            raise ValueError(f"args.{first['loc'][0]}: {problem}" if first["loc"] else str(problem)) from None

    @model_validator(mode="before")
    @classmethod
    def _validate_option_names(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name in map(str, values):
            if name not in cls.model_fields:
                near = difflib.get_close_matches(name, cls.model_fields, n=1)
                advice = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(cls.model_fields)}"
                raise ValueError(f"it has no option {name!r}. {advice}")
        return values
