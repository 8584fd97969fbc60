"""The README of a trained model. It is meant to be published, so no secret, URL or local path may get into it."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from actors.masking import masked
from pipeline.config import yaml_text
from pipeline.text import escaped


def model_card(base: str, title: str, blocks: Sequence[str], tags: Sequence[str] = (), **metadata: Any) -> str:
    """Return the whole card: the Hub's metadata, the title, and the blocks of Markdown."""
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": [*tags, "grpo", "ray-grpo"]}
    metadata["base_model"] = base if public_name(base) == base else None
    header |= {name: value for name, value in metadata.items() if value}
    return "\n\n".join([f"---\n{yaml_text.dump(header)}---", f"# {markdown_text(title)}", *blocks]) + "\n"


def public_name(name: str | list[str]) -> str:
    """Return a Hub id or a built-in's name as it is, and only the last part of a path or a URI."""
    if isinstance(name, list):
        return ", ".join(map(public_name, name))
    return name if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) else PurePath(name.partition("?")[0]).name


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!#~$]", r"\\\g<0>", escaped(" ".join(masked(text).split())))


def markdown_table(rows: list[list[str]]) -> str:
    header, *lines = [f"| {' | '.join(map(markdown_text, row))} |" for row in rows]
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])


def markdown_code(text: str, language: str = "text") -> str:
    """Fence the text with more backticks than it contains in a row, so that it cannot close its own block."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{escaped(masked(text))}\n{fence}"
