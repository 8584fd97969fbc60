"""Many prompts' token ids: made quickly, and stored without an object for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.config import Config
from pipeline.data.table import Table
from pipeline.prompts import adds_special_tokens, content_for, prompt_ids
from pipeline.templating import Content, Frames, render
from pipeline.word_ids import WordIds, encode_all, shared_start, splits_at_spaces

BLOCK = 4096  # prompts
_SHORTCUTS_FROM = 20_000  # prompts
_COMPARED = 8  # of each block, besides its longest and shortest


@dataclass(frozen=True)
class Block:
    head: tuple[int, ...]  # what all its prompts start with, such as a system prompt and examples
    tails: NDArray[Any]  # the rest of each, end to end
    bounds: NDArray[np.int64]  # [prompts + 1]

    @classmethod
    def of(cls, tails: list[bytes], head: tuple[int, ...] = ()) -> "Block":
        ids = np.frombuffer(b"".join(tails), np.int32)
        smallest = np.min_scalar_type(int(ids.max(initial=0)))
        return cls(head, ids.astype(smallest), np.cumsum([0, *map(len, tails)]) // ids.itemsize)

    def ids(self, index: int) -> tuple[int, ...]:
        return (*self.head, *self.tails[self.bounds[index] : self.bounds[index + 1]].tolist())

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.bounds) + len(self.head)


def as_json(blocks: list[Block]) -> Iterator[str]:
    """What `json.dumps` makes of each prompt's ids."""
    names = np.array(
        [f", {n}" for n in range(max((int(b.tails.max(initial=0)) for b in blocks), default=0) + 1)], dtype=object
    )
    for block in blocks:
        head, tails, bounds = "".join(f", {n}" for n in block.head), names[block.tails].tolist(), block.bounds.tolist()
        for start, end in pairwise(bounds):
            yield f"[{(head + ''.join(tails[start:end]))[2:]}]"


def encode(table: Table, values: list[Any], config: Config, tokenizer: Any) -> list[Block]:
    """A shortcut that errs or fails in any block is given up for all of them."""
    ways = [(False, False)]
    if len(values) >= _SHORTCUTS_FROM:
        ways = [*([(True, True)] * splits_at_spaces(tokenizer)), (True, False), *ways]
    for by_frame, by_word in ways:
        encoder, blocks = _Encoder(config, tokenizer, by_frame, by_word), []
        for contents, wheres in _batches(table, values, config):
            if (block := encoder.checked(contents, wheres)) is None:
                break
            blocks.append(block)
        else:
            return blocks
    return [_one_by_one(contents, wheres, config, tokenizer) for contents, wheres in _batches(table, values, config)]


def _batches(table: Table, values: list[Any], config: Config) -> Iterator[tuple[list[Content], list[str]]]:
    for start in range(0, len(values), BLOCK):
        batch = values[start : start + BLOCK]
        wheres = [table.where(start + index) for index in range(len(batch))]
        yield [content_for(value, where, config.data) for value, where in zip(batch, wheres, strict=True)], wheres


def _one_by_one(contents: list[Content], wheres: list[str], config: Config, tokenizer: Any) -> Block:
    each = (prompt_ids(content, where, config, tokenizer) for content, where in zip(contents, wheres, strict=True))
    return Block.of([np.array(ids, np.int32).tobytes() for ids in each])


class _Encoder:
    def __init__(self, config: Config, tokenizer: Any, by_frame: bool, by_word: bool) -> None:
        self._config, self._tokenizer, self._options = config, tokenizer, config.trl.chat_template_kwargs or {}
        self._frames = Frames(tokenizer, self._options) if by_frame else None
        self._words = WordIds(tokenizer) if by_word else None
        self._lead = config.data.leading_messages

    def checked(self, contents: list[Content], wheres: list[str]) -> Block | None:
        try:
            block = self._block(contents)
        except Exception:
            _one_by_one(contents, wheres, self._config, self._tokenizer)  # names the row, if one is at fault
            return None
        lengths = block.lengths()
        for index in {int(lengths.argmin()), int(lengths.argmax()), *range(0, len(contents), BLOCK // _COMPARED)}:
            if block.ids(index) != prompt_ids(contents[index], wheres[index], self._config, self._tokenizer):
                return None
        return block

    def _block(self, contents: list[Content]) -> Block:
        texts, bos = list(map(self._text, contents)), self._tokenizer.bos_token
        adds = [adds_special_tokens(content, bos) for content in contents]
        if len(set(adds)) > 1:
            kinds = {
                kind: iter(
                    encode_all([t for t, a in zip(texts, adds, strict=True) if a == kind], self._tokenizer, kind)
                )
                for kind in (False, True)
            }
            return Block.of([next(kinds[kind]) for kind in adds])
        if self._words is None:
            return Block.of(encode_all(texts, self._tokenizer, adds[0]))
        start = shared_start(texts)
        head = self._tokenizer(start, add_special_tokens=adds[0], verbose=False)["input_ids"]
        return Block.of(self._words.encode([text[len(start) :] for text in texts], bool(start)), tuple(head))

    def _text(self, content: Content) -> str:
        if isinstance(content, str):
            return content
        if self._frames is None:
            return render(content, self._tokenizer, self._options)
        return self._frames.text(content, len(self._lead) * (content[: len(self._lead)] == self._lead))
