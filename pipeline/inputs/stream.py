"""Training prompts that are read from a stream as the run needs them."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from typing import Any

from actors.errors import InputError, PromptLimitError, summary
from pipeline.config.schema import Config
from pipeline.data.config import DataSource
from pipeline.data.held_out import PromptTable
from pipeline.data.table import Rows, Table
from pipeline.inputs.encoding import prompt_ids, row_options
from pipeline.inputs.prompt_sets import Prompts, length_limit, limit_for_unseen, validate_template, warn_unlikely_forms
from pipeline.inputs.prompts import PromptRow, named_columns, prompt_content, reward_columns, template_input
from pipeline.inputs.tables import with_prompts
from pipeline.inputs.toolset import Toolset

log = logging.getLogger("grpo")

_MOST_DROPPED = 1000  # in a row


class PromptStream(Prompts):
    """The prompts that have been read so far. They are kept, because a run that loses a worker goes back.

    The first batch is read at once, for the checks before the run. The engines are sized before any other prompt is
    known, so `longest` is the length above which a prompt is dropped.
    """

    def __init__(self, config: Config, tokenizer: Any, context_length: int | None, toolset: Toolset | None) -> None:
        super().__init__()
        if config.trl.max_steps < 1:
            raise InputError("data.train is a stream, with no length to count epochs by. Set trl.max_steps.")
        self._config, self._tokenizer, self._toolset = config, tokenizer, toolset
        self.has_environment = config.data.has_environment
        self._wanted = [config.data.prompt_column, *named_columns(config.all_rewards)]
        self._rows: list[PromptRow] = []
        self._tables = self._read_rows()
        self._has_dropped = False
        self._cause, self._max_tokens = length_limit(config, context_length)

        groups = config.completions_per_step // config.trl.num_generations
        tables = list(itertools.islice(self._tables, groups))
        self._tables = itertools.chain(tables, self._tables)
        self.read_to(groups)
        first = PromptTable(Table.of("data.train row", enumerate((t.row(0) for t in tables), 1)), self._wanted[0])
        validate_template([first], config, tokenizer)
        warn_unlikely_forms(first.table, first.prompts, config.data, tokenizer)

        self._cause, self.longest = limit_for_unseen(config, context_length, max(self.lengths))
        self._max_tokens = self.longest
        self.has_chat = any(row.is_chat for row in self._rows)
        self._digest = hashlib.sha256(json.dumps([row.ids for row in self._rows]).encode()).hexdigest()

    def read_to(self, count: int) -> None:
        """Read on until there are `count` prompts. This runs the user's code, so call it in the driver's thread."""
        dropped = 0
        while len(self._rows) < count:
            row = self._prompt(next(self._tables))
            if len(row.ids) <= self._max_tokens:
                self._rows.append(row)
                self.lengths.append(len(row.ids))
                dropped = 0
                continue
            self._warn_dropped(row)
            dropped += 1
            if dropped == _MOST_DROPPED:
                kind = PromptLimitError if self._cause == "data.max_prompt_tokens" else InputError
                limit = f"{self._max_tokens} tokens ({self._cause})"
                raise kind(f"data.train: {dropped} prompts in a row are longer than {limit}. Make more room.")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> PromptRow:
        return self._rows[index]

    def reward_rows(self) -> Rows:
        return {row.where: row.columns for row in self._rows}

    def explain(self, *_: Any, **__: Any) -> str:
        return "The stream begins with other prompts than before. The run skips as many as it has trained on."

    def _read_rows(self) -> Iterator[Table]:
        """Yield each row as a table. As in TRL, a stream that ends is started again."""
        source, trl = self._config.data.train, self._config.trl
        assert isinstance(source, DataSource)
        stream = source.path
        is_arrow = hasattr(stream, "features")
        if trl.shuffle_dataset and is_arrow and hasattr(stream, "shuffle"):
            stream = stream.shuffle(seed=trl.seed if trl.data_seed is None else trl.data_seed)
        once: list[Table] = []  # the rows of an iterator, which cannot be started again
        for epoch in itertools.count():
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(epoch)
            number = 0
            for number, row in enumerate(_reported(stream), 1):
                table = Table.of_unchecked("data.train", [row], number, is_arrow).also_named(self._wanted)
                table = with_prompts(table, self._config.data)
                if isinstance(stream, Iterator):
                    once.append(table)
                yield table
            if not number:
                yield from itertools.cycle(once)
                raise InputError(f"data.train: the stream has no {'more ' if epoch else ''}rows.")

    def _prompt(self, table: Table) -> PromptRow:
        data, where, row = self._config.data, table.where(0), table.row(0)
        (value,) = table.prompts(data.prompt_column)
        content = template_input(value, where, data)
        options = None if isinstance(content, str) else row_options(row, where, table.has_filled_keys)
        if self._toolset:
            options = (options or {}) | self._toolset.template_options(row, where)
        ids = prompt_ids(content, where, self._config, self._tokenizer, options)
        return PromptRow(where, prompt_content(value, where, data), ids, reward_columns(row))

    def _warn_dropped(self, row: PromptRow) -> None:
        if not self._has_dropped:
            message = "Dropped %s as longer than %d tokens (%s). Later prompts of that length are dropped too."
            log.warning(message, row.where, self._max_tokens, self._cause)
        self._has_dropped = True


def _reported(stream: Any) -> Iterator[Any]:
    try:
        yield from stream
    except Exception as error:
        raise InputError(f"data.train: the stream failed ({summary(error)}).") from error
