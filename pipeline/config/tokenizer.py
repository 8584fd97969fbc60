"""The `tokenizer` section of the config, which gives a model another chat template or a parser for its replies."""

import json
from pathlib import Path
from typing import Any

from pydantic import field_validator

from actors.config import Section

FILE_ENDINGS = {"chat_template": (".jinja", ".j2", ".jinja2"), "response_template": (".json",)}


class TokenizerConfig(Section):
    """A file is read at once, so that the stored config holds all that the run used."""

    chat_template: str | None = None
    response_template: dict[str, Any] | str | None = None  # text is the name of one of TRL's

    @field_validator("chat_template")
    @classmethod
    def _read_template(cls, template: str | None) -> str | None:
        if template and template.lower().endswith(FILE_ENDINGS["chat_template"]):
            template = _read(template)
        if template is not None and "{" not in template:
            raise ValueError("should be a Jinja template, or a file whose name ends in .jinja")
        return template

    @field_validator("response_template")
    @classmethod
    def _read_parser(cls, template: Any) -> Any:
        if not (isinstance(template, str) and template.lower().endswith(FILE_ENDINGS["response_template"])):
            return template
        parsed = json.loads(_read(template))
        if not isinstance(parsed, dict):
            raise ValueError(f"{template} should hold one JSON object")
        return parsed


def _read(file: str) -> str:
    try:
        return Path(file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read {file} as UTF-8 text: {getattr(error, 'strerror', error)}") from None
