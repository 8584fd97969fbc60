"""The base of every config section."""

from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator

from actors.errors import suggest


class UnknownKeyError(ValueError):
    """An unknown config key. It carries the key so that the message can give its whole path."""

    def __init__(self, key: str, advice: str) -> None:
        super().__init__(f"unknown key. {advice}")
        self.key = key


class Section(BaseModel):
    """A frozen config section that refuses unknown keys, NaN, and `true` where a number belongs."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and cls.model_config["extra"] == "forbid":
            for key in map(str, values):
                if key not in cls.model_fields:
                    raise UnknownKeyError(key, suggest(key, cls.model_fields))
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _validate_bools(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and not {bool, Any} & {annotation, *get_args(annotation)}:
            raise ValueError(f"cannot be {str(value).lower()}; give a value of this key's type, and quote text")
        return value
