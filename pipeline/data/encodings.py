"""Finds a text file's encoding, and reads its lines."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from actors.errors import InputError
from pipeline.data.table import MAX_ROW, too_large

log = logging.getLogger("grpo")

_SAVE = "Save the file as UTF-8, or for data set encoding beside its path, as in encoding: cp1251."
# These letter sequences occur in no Western word, but appear when UTF-8 or another code page is read as Windows-1252.
# charset_normalizer accepts most of them, because they consist of Western letters.
_GARBLED = re.compile(
    r"[ÂÃ][^\x00-\x7fÀ-ÿ]|â€|\b[À-ÖØ-öø-ý]{2,}\b|[a-z][¹³£¥¿º][a-z]|\b[¹³£º][a-z]{2}|[êœ]æ|œ[cmnrw]"
    r"|[ìù][a-z]|ø[íáì]|\bè(?!re|me)[a-z]|õ(?![eE])|ã(?![oes]|\b)|[a-z]ý\b|‚[^\x00-\x7f]"  # noqa: RUF001
)


def encoding_of(data: bytes, name: str, given: str | None = None) -> str:
    """Return an encoding that decodes all of the data."""
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{name} is a workbook, an archive or Parquet, not text. Unpack it or correct its name.")
    marked = json.detect_encoding(data)
    encoding = given if given and marked == "utf-8" else marked
    try:
        data.decode(encoding)
        return encoding
    except UnicodeDecodeError as error:
        line = len(re.findall(r"\r\n?|\n", error.object[: error.start].decode(encoding, "replace"))) + 1
    if given or encoding != "utf-8":
        raise InputError(f"{name} line {line} is not {encoding.removesuffix('-sig').upper()}. {_SAVE}")
    # charset_normalizer only samples its input, and mistakes some valid UTF-8 for Windows-1252. So it is asked only
    # after UTF-8 has failed, and gets just the first lines and the lines that are not ASCII.
    in_doubt = b"\n".join(text for index, text in enumerate(data.splitlines()) if index < 2 or not text.isascii())
    match = charset_normalizer.from_bytes(in_doubt, cp_isolation=["cp1252"], threshold=0.3).best()
    if match is None or _GARBLED.search(str(match)):
        raise InputError(f"{name} line {line} is not UTF-8, and the file does not look like Windows-1252. {_SAVE}")
    log.warning("%s line %d is not UTF-8, so the file is read as Windows-1252. If that is wrong: %s", name, line, _SAVE)
    return "cp1252"


def lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield the lines with their line ends, never reading more than one row's limit at once."""
    with path.open(encoding=encoding, newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
            if len(line) > MAX_ROW:
                raise too_large(f"{path.name} line {number}")
            yield line
