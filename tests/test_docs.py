"""The docs' tables of config keys, against the config's own classes."""

import re
from pathlib import Path
from typing import get_args, get_origin

import pytest
import yaml

from actors.config import Section
from actors.runtime.placement import PlacementConfig
from pipeline.config.schema import Config
from pipeline.data.config import DataSet, DataSource
from tune.definition.config import TuneConfig

ROOT = Path(__file__).parents[1]


def fields(section, prefix="", seen=None):
    """By dotted key. A class is spelled out where it is first used, and is one key wherever else."""
    found, seen = {}, set() if seen is None else seen
    seen.add(section)
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation), DataSource if name == "train" else None)
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section) and kind not in seen]
        if name == "train" and inner:  # a source, or a list of sets that have more keys
            more = DataSet.model_fields.keys() - DataSource.model_fields.keys()
            found |= {f"{prefix}train.N.{key}": DataSet.model_fields[key] for key in more}
        if inner:
            found |= fields(inner[0], f"{prefix}{name}.{'N.' * (get_origin(field.annotation) is list)}", seen)
        else:
            found[f"ROLE.{name}" if name in PlacementConfig.model_fields else prefix + name] = field
    return found


def documented(page):
    """The text of each key's default. A heading that is a key stands before the keys under it."""
    found, prefix, in_table = {}, "", False
    for line in (ROOT / "docs" / page).read_text().splitlines():
        if line.startswith("## "):
            prefix = f"{line[4:-1]}." if line.startswith("## `") else ""
        elif re.match(r"\| Key[^|]*\| Default \|", line) or not line.startswith("|"):
            in_table = line.startswith("|")
        elif in_table and line.startswith("| `"):
            keys, default = (cell.strip() for cell in line.split("|")[1:3])
            keys, each = re.findall(r"`(.+?)`", keys), default.split(", ")
            defaults = each if len(each) == len(keys) else [default] * len(keys)
            found |= {prefix + key: text.strip("`") for key, text in zip(keys, defaults, strict=True)}
    return found


@pytest.mark.parametrize(("page", "section"), [("configuration.md", Config), ("sweeps.md", TuneConfig)])
def test_every_key_is_listed_with_its_default_and_no_other(page, section):
    in_code, in_docs = fields(section), documented(page)
    assert in_docs.keys() == in_code.keys()
    for key, field in in_code.items():
        if isinstance(field.default, bool):
            assert yaml.safe_load(in_docs[key]) is field.default, key
        elif isinstance(field.default, str | int | float):
            assert type(field.default)(in_docs[key]) == field.default, key


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target
