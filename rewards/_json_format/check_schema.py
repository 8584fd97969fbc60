"""Checking JSON against a schema. Only a `Checker` runs this file, because a `pattern` can backtrack forever."""

import json
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, validators  # type: ignore[import-untyped, unused-ignore]
from referencing import Registry


def check(schema: str, text: str) -> bool:
    return bool(_validator(schema).is_valid(json.loads(text)))


def warm_up() -> None:
    check("{}", "0")


@lru_cache(maxsize=16)
def _validator(schema: str) -> Any:
    contents = json.loads(schema)
    # The default registry downloads what a $ref names. This one does not.
    return validators.validator_for(contents, default=Draft202012Validator)(contents, registry=Registry())
