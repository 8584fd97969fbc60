"""Reading a JSON schema, and validating the schema itself."""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any


def schema_text(schema: Mapping[str, Any] | str) -> str:
    """Return the schema as JSON text, given a mapping or the path of a file."""
    try:
        text = json.dumps(dict(schema)) if isinstance(schema, Mapping) else Path(schema).read_text("utf-8-sig")
        json.loads(text)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"schema cannot be read ({error}); give a mapping, or the path of a JSON file") from None
    _validate_schema(text)
    return text


@lru_cache(maxsize=16)
def _validate_schema(text: str) -> None:
    from jsonschema import Draft202012Validator, SchemaError, validators  # type: ignore[import-untyped, unused-ignore]
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped, unused-ignore]
    from referencing import Resource
    from referencing.jsonschema import DRAFT202012

    schema = json.loads(text)
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise ValueError("schema is not a valid JSON schema; it must be an object, and its $schema must be a string")
    try:
        validators.validator_for(schema, default=Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"schema is not a valid JSON schema; correct {error.json_path}: {error.message}") from None
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    _validate_references(root, REGISTRY.resolver_with_root(root))


def _validate_references(resource: Any, resolver: Any) -> None:
    from referencing.exceptions import Unresolvable

    for key in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and isinstance(target := resource.contents.get(key), str):
            try:
                resolver.lookup(target)
            except Unresolvable:
                message = f"the schema's {key} {target!r} is not within it, and nothing is fetched; put it under $defs"
                raise ValueError(message) from None
    for part in resource.subresources():
        _validate_references(part, resolver.in_subresource(part))
