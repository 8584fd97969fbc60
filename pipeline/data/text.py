"""From a file's bytes to its lines."""

import codecs
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from actors.errors import InputError
from pipeline.data.limits import MAX_ROW, too_large

log = logging.getLogger("grpo")

_SAVE = "Save the file as UTF-8, or set encoding beside its path."


def find_encoding(path: Path, given: str | None) -> str:
    """One that decodes the whole file."""
    with path.open("rb") as file:
        start = file.read(4)
    if start in (b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0") or start.startswith(b"\x1f\x8b"):
        raise InputError(f"{path.name} is a workbook, an archive or Parquet, not text. Unpack it or correct its name.")
    marked = json.detect_encoding(start)
    encoding = given if given and marked == "utf-8" else marked
    if (line := _bad_line(path, encoding)) is None:
        return encoding
    if given or encoding != "utf-8":
        raise InputError(f"{path.name} line {line} is not {encoding.removesuffix('-sig').upper()}. {_SAVE}")
    # With UTF-8 elsewhere in it, the file is damaged or of two kinds, and either reading would garble some of it.
    with path.open(encoding="utf-8", errors="ignore") as text:
        is_mixed = any(not part.isascii() for part in iter(lambda: text.read(2**20), ""))
    if is_mixed or _bad_line(path, "cp1252"):
        raise InputError(f"{path.name} line {line} is not UTF-8, and the file is not Windows-1252 either. {_SAVE}")
    log.warning("%s line %d is not UTF-8, so the file is read as Windows-1252. If not so: %s", path.name, line, _SAVE)
    return "cp1252"


def lines(path: Path, encoding: str) -> Iterator[str]:
    """With their ends. No more than a row's limit is ever read at once."""
    with path.open(encoding=encoding, newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
            if len(line) > MAX_ROW:
                raise too_large(f"{path.name} line {number}")
            yield line


def _bad_line(path: Path, encoding: str) -> int | None:
    try:
        with path.open("rb") as file:
            for _ in codecs.iterdecode(iter(lambda: file.read(2**20), b""), encoding):
                pass
    except UnicodeError:
        try:
            path.read_bytes().decode(encoding)
        except UnicodeDecodeError as error:
            return len(re.findall(r"\r\n?|\n", error.object[: error.start].decode(encoding, "replace"))) + 1
        return 1
    return None
