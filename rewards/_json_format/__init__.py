"""A reward for valid JSON. `check_schema` checks a completion against the schema, in a subprocess."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

from .._checker import Checker, CpuBudget, seconds_needed
from .._reasoning import Prompts, PromptTexts, final_turns_opened, with_opening
from .._text import Completion, FinishReasons, cut_off, final_turns, tagged, text_of, validate_tags
from .._traits import Traits

_MAX_DEPTH = 100  # The parser recurses in C, so deeper nesting could overflow the stack.
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
_FENCE = re.compile(r"```(\w*+)(.*?)(^[ \t]*+```|```[ \t\r]*+$|\Z)", re.DOTALL | re.MULTILINE)
_SCHEMAS = Checker(Path(__file__).with_name("check_schema.py"))


@Traits(files=("schema",))
def json_format(
    completions: Sequence[Completion],
    prompts: Prompts = None,
    prompt_texts: PromptTexts = None,
    finish_reasons: FinishReasons = None,
    *,
    schema: dict[str, Any] | str | None = None,
    fenced: bool = False,
    tag: str | None = None,
    **_: Any,
) -> list[float]:
    """1 if the completion, after any `<think>` section, is valid JSON that meets `schema` (a mapping or a file).

    With `tag`, the JSON stands in the one section of that name. With `fenced`, it may stand in one Markdown code block.
    """
    if tag is not None:
        validate_tags(tag=tag)
    schema_json = None if schema is None else _schema_text(schema)

    def score(completion: Completion, opened: bool | None, is_cut: bool) -> float:
        text = text_of(completion)
        if tag or not _is_json(text):  # A JSON string may contain what looks like a tag or a fence.
            text = _after_thinking(text, opened)
            text = _only(tagged(text, tag)) if tag else text
        if is_cut and not tag and _is_json(text) and not text.rstrip().endswith(("}", "]", '"')):
            return 0.0  # Unlike an object, a bare number does not show that it is complete.
        if fenced and not _is_json(text):
            blocks = _FENCE.findall(text)
            text = _only([body for language, body, closed in blocks if closed and language.lower() in ("", "json")])
        return float(_is_json(text) and (schema_json is None or _SCHEMAS.passes(CpuBudget(), schema_json, text)))

    opened = final_turns_opened("<think>", completions, prompts, prompt_texts)
    return list(map(score, final_turns(completions, finish_reasons), opened, cut_off(finish_reasons, len(completions))))


json_format.seconds_needed = seconds_needed  # type: ignore[attr-defined]


def _after_thinking(text: str, opened: bool | None) -> str:
    text = with_opening(text, "think", opened)
    return text.partition("</think>")[2] if text.lstrip().startswith("<think>") else text


def _only(texts: list[str]) -> str:
    return texts[0] if len(texts) == 1 else ""


def _is_json(text: str) -> bool:
    brackets = re.findall(r"[\[\]{}]", _STRING.sub("", text))
    if max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0) > _MAX_DEPTH:
        return False
    try:
        json.loads(text, parse_constant=_reject_constant, parse_int=str)  # int() refuses thousands of digits.
    except ValueError:
        return False
    return True


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _schema_text(schema: Mapping[str, Any] | str) -> str:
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
