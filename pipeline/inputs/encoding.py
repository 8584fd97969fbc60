"""Many prompts' token ids: made quickly, and stored without an object for each."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actors.types import Content
from pipeline.config.schema import Config
from pipeline.data.table import Table
from pipeline.inputs.prompts import adds_special_tokens, content_for, prompt_ids
from pipeline.inputs.templating import Frames, dated, render
from pipeline.inputs.word_ids import WordIds, encode_all, shared_start, splits_at_spaces

RowOptions = dict[int, dict[str, Any]]  # for the template, by the index of each row that has its own

BLOCK = 4096  # prompts
_SHORTCUTS_FROM = 20_000  # prompts
_COMPARED = 8  # of each block, besides its longest and shortest


@dataclass(frozen=True)
class Block:
    head: tuple[int, ...]  # what all its prompts start with, such as a system prompt and examples
    tails: NDArray[Any]  # the rest of each, end to end
    bounds: NDArray[np.int64]  # [prompts + 1]

    @classmethod
    def of(cls, prompts: list[bytes]) -> "Block":
        """From each prompt's ids as int32."""
        return cls((), _narrow(np.frombuffer(b"".join(prompts), np.int32)), np.cumsum([0, *map(len, prompts)]) // 4)

    def ids(self, index: int) -> tuple[int, ...]:
        return (*self.head, *self.tails[self.bounds[index] : self.bounds[index + 1]].tolist())

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.bounds) + len(self.head)


def _narrow(ids: NDArray[np.int32]) -> NDArray[Any]:
    return ids.astype(np.min_scalar_type(int(ids.max(initial=0))))


def as_json(blocks: list[Block]) -> Iterator[str]:
    """What `json.dumps` makes of each prompt's ids."""
    import pyarrow.compute

    for block in blocks:
        head = ", ".join(map(str, block.head))
        tails = pyarrow.LargeListArray.from_arrays(block.bounds, pyarrow.array(block.tails).cast("string"))
        for tail in pyarrow.compute.binary_join(tails, ", ").to_pylist():
            yield f"[{head}, {tail}]" if head and tail else f"[{head}{tail}]"


def encode(table: Table, by_row: RowOptions, now: datetime.datetime, config: Config, tokenizer: Any) -> list[Block]:
    """`now` is the time for a template that writes it. A shortcut that errs or fails in any block is given up."""
    values = table.columns[config.data.prompt_column]
    batches = [range(start, min(start + BLOCK, len(values))) for start in range(0, len(values), BLOCK)]
    encoder = _Encoder(table, by_row, now, config, tokenizer)
    ways: list[tuple[Frames | None, WordIds | None]] = [(None, None)]
    if len(values) >= _SHORTCUTS_FROM:
        frames = Frames(tokenizer, encoder.options)
        ways.insert(0, (frames, None))
        if splits_at_spaces(tokenizer):
            ways.insert(0, (frames, WordIds(tokenizer)))
    for way in ways:
        blocks = []
        for rows in batches:
            if (block := encoder.checked(rows, *way)) is None:
                break
            blocks.append(block)
        else:
            return blocks
    return list(map(encoder.one_by_one, batches))


class _Encoder:
    def __init__(
        self, table: Table, by_row: RowOptions, now: datetime.datetime, config: Config, tokenizer: Any
    ) -> None:
        self._table, self._by_row, self._config, self._tokenizer = table, by_row, config, tokenizer
        self._values, self._lead = table.columns[config.data.prompt_column], config.data.leading_messages
        self.options = dated(now) | (config.trl.chat_template_kwargs or {})

    def one_by_one(self, rows: range) -> Block:
        return Block.of([np.array(self._ids(row), np.int32).tobytes() for row in rows])

    def checked(self, rows: range, frames: Frames | None, words: WordIds | None) -> Block | None:
        try:
            block = self._block(*self._texts(rows, frames), words)
        except Exception:
            self.one_by_one(rows)  # names the row, if one is at fault
            return None
        lengths = block.lengths()
        compared = {int(lengths.argmin()), int(lengths.argmax()), *range(0, len(rows), BLOCK // _COMPARED)}
        return block if all(block.ids(index) == self._ids(rows[index]) for index in compared) else None

    def _content(self, row: int) -> Content:
        return content_for(self._values[row], self._table.where(row), self._config.data)

    def _ids(self, row: int) -> tuple[int, ...]:
        options = self.options | self._by_row.get(row, {})
        return prompt_ids(self._content(row), self._table.where(row), self._config, self._tokenizer, options)

    def _texts(self, rows: range, frames: Frames | None) -> tuple[list[str], list[bool]]:
        """And whether the tokenizer adds its special tokens to each."""
        values, lead, bos = self._values[rows.start : rows.stop], self._lead, self._tokenizer.bos_token
        are_questions = self._config.data.makes_text_a_chat and set(map(type, values)) == {str}
        if frames and are_questions and not self._by_row and (texts := frames.questions(lead, values)):
            return texts, [False] * len(rows)

        def text(row: int, content: Content) -> str:
            if isinstance(content, str):
                return content
            if frames is None or row in self._by_row:
                return render(content, self._tokenizer, self.options | self._by_row.get(row, {}))
            return frames.text(content, len(lead) if content[: len(lead)] == lead else 0)

        contents = list(map(self._content, rows))
        return list(map(text, rows, contents)), [adds_special_tokens(content, bos) for content in contents]

    def _block(self, texts: list[str], adds: list[bool], words: WordIds | None) -> Block:
        if words is None or len(set(adds)) > 1:
            kinds = {kind: [text for text, add in zip(texts, adds, strict=True) if add == kind] for kind in set(adds)}
            encoded = {kind: iter(encode_all(some, self._tokenizer, kind)) for kind, some in kinds.items()}
            return Block.of([next(encoded[kind]) for kind in adds])
        start = shared_start(texts)
        head = self._tokenizer(start, add_special_tokens=adds[0], verbose=False)["input_ids"]
        tails, bounds = words.encode([text[len(start) :] for text in texts])
        return Block(tuple(head), _narrow(tails), bounds)
