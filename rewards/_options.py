"""The options of the built-ins that are objects."""

import difflib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        """Raises a ValueError of one line. It quotes no value, in case that is a key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first.get("ctx", {}).get("error") or first["msg"]
            raise ValueError(f"args.{first['loc'][0]}: {problem}" if first["loc"] else str(problem)) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in map(str, values if isinstance(values, dict) else ()):
            if key not in cls.model_fields:
                near = difflib.get_close_matches(key, cls.model_fields, n=1)
                advice = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(cls.model_fields)}"
                raise ValueError(f"it has no option {key!r}. {advice}")
        return values
