"""Tokenises a table of prompts in batches, and stores the ids without a Python object for each."""

import os
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.config.schema import Config
from pipeline.data.table import Table
from pipeline.inputs.prompts import adds_special_tokens, prompt_ids, template_input
from pipeline.inputs.templating import RowOptions, render

BLOCK_SIZE = 4096  # prompts that are tokenised and stored together


class TokenIds:
    """The token ids of many prompts. A prefix that a block shares, such as a system prompt, is stored once."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        # Each block has its shared prefix, the rest of its prompts end to end, and the bounds of each prompt in those.
        self._blocks: list[tuple[list[int], NDArray[Any], NDArray[np.int64]]] = []

    def add_block(self, prompts: list[list[int]]) -> None:
        prefix = list(os.path.commonprefix(prompts))  # noqa: RUF071 (it compares lists item by item)
        suffixes = [np.array(ids[len(prefix) :], np.int32) for ids in prompts]
        joined = np.concatenate(suffixes)
        smallest_type = np.min_scalar_type(int(joined.max(initial=0)))
        self._blocks.append((prefix, joined.astype(smallest_type), np.cumsum([0, *map(len, suffixes)])))
        self.lengths += map(len, prompts)

    def __getitem__(self, row: int) -> tuple[int, ...]:
        block, index = divmod(row, BLOCK_SIZE)
        prefix, joined, bounds = self._blocks[block]
        return (*prefix, *joined[bounds[index] : bounds[index + 1]].tolist())


def encode(table: Table, options: dict[str, Any], by_row: RowOptions, config: Config, tokenizer: Any) -> TokenIds:
    """Tokenise every row. The chat template gets `options`, and on top of them each row's own."""
    values = table.columns[config.data.prompt_column]
    token_ids = TokenIds()
    for start in range(0, len(values), BLOCK_SIZE):
        rows = range(start, min(start + BLOCK_SIZE, len(values)))
        contents = {row: template_input(values[row], table.where(row), config.data) for row in rows}
        ids: dict[int, list[int]] = {}
        with suppress(Exception):  # The rows are then tokenised singly below, which names the one at fault.
            texts = {row: render(contents[row], tokenizer, options | by_row.get(row, {})) for row in rows}
            for add_special in (True, False):
                batch = [row for row in rows if adds_special_tokens(contents[row], tokenizer) == add_special]
                if batch:
                    encoded = tokenizer([texts[row] for row in batch], add_special_tokens=add_special, verbose=False)
                    ids.update(zip(batch, encoded["input_ids"], strict=True))
        for row in rows:
            if not ids.get(row):
                row_options = options | by_row.get(row, {})
                ids[row] = list(prompt_ids(contents[row], table.where(row), config, tokenizer, row_options))
        token_ids.add_block([ids[row] for row in rows])
    return token_ids
