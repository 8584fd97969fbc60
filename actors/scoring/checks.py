"""Finding out before a run that a reward cannot work."""

import functools
import logging
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ray import cloudpickle

from actors.errors import InputError, sentence, suggest, summary
from actors.scoring.built_ins import as_scored
from actors.scoring.calls import KEYWORDS, OUR_KEYWORDS
from actors.scoring.config import RewardConfig
from actors.scoring.loading import is_built_in, temporary_imports
from actors.scoring.reward import Reward

log = logging.getLogger("grpo")

Rows = Mapping[str, Mapping[str, Any]]  # a row's columns, by where it stands

_MOST_CHECKS = 50_000  # of one built-in on one dataset; reading a gold answer takes tens of microseconds


def check_rewards(
    configs: Sequence[RewardConfig], search_path: Sequence[str], datasets: Sequence[Rows]
) -> list[Reward]:
    """Import each reward and compare what it asks for with its `args` and the data. No user's function is called."""
    rewards = []
    with temporary_imports(search_path):
        for config in configs:
            try:
                scored = as_scored(config)
                rewards.append(reward := _load(scored))
                _check_args(reward, strictly=is_built_in(scored.fn))
                for rows in datasets:
                    _check_columns(reward, rows, try_it=is_built_in(scored.fn))
                    _check_rows(reward, rows, is_built_in(scored.fn))
            except InputError as error:
                label = config.fn if isinstance(config.fn, str) else config.function_name
                raise InputError(f"reward {label!r}: {error}") from None
    return rewards


def _load(config: RewardConfig) -> Reward:
    try:
        cloudpickle.dumps(config)
    except Exception as error:
        raise InputError(
            f"it cannot be sent to a worker ({summary(error)}). Open connections and locks inside the function, "
            "or put it in a file and name it as 'file.py:function'."
        ) from None
    if config.stateful and is_built_in(config.fn):
        raise InputError("it keeps no state. Remove stateful.")
    try:
        return Reward(config)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ValueError) and is_built_in(config.fn):
            raise InputError(sentence(error)) from None
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f" ({frame.filename}, line {frame.lineno})" if frame.name == "<module>" else ""
        fix = "Install or correct what it imports." if isinstance(error, ImportError) else "Correct it and run again."
        raise InputError(f"it does not load: {summary(error)}{place}. {fix}") from None


def _check_args(reward: Reward, strictly: bool) -> None:
    """Built-ins take any keyword, as TRL requires, so a misspelt option has to be caught here."""
    kinds = ("KEYWORD_ONLY",) if strictly else ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
    options = [name for name, p in reward.parameters.items() if p.kind.name in kinds and name not in KEYWORDS]
    for key, value in reward.args.items():
        if key in KEYWORDS or (key not in options and (strictly or not reward.takes_any_keyword)):
            raise InputError(f"it has no option {key!r}. {suggest(key, options)}")
        if strictly:
            try:
                TypeAdapter(typing.get_type_hints(reward.function)[key]).validate_python(value, strict=True)
            except ValidationError as error:
                raise InputError(f"args.{key}: {error.errors()[0]['msg']}, not {value!r}.") from None


def _check_columns(reward: Reward, rows: Rows, try_it: bool) -> None:
    where, row = next(iter(rows.items()))
    for name, parameter in reward.parameters.items():
        if parameter.default is not parameter.empty or parameter.kind.name.startswith("VAR_"):
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise InputError(f"{name!r} is positional-only, and rewards are called with keywords. Remove the '/'.")
        if parameter.kind is parameter.KEYWORD_ONLY and try_it and name not in reward.args:
            raise InputError(f"it needs args.{name}. Add that.")
        if name not in (*KEYWORDS, *row, *reward.args, *OUR_KEYWORDS, *(["state"] if reward.stateful else [])):
            advice = suggest(name, [*KEYWORDS, *row])
            raise InputError(f"it needs {name!r}, which is not a column of the data ({where}) or in args. {advice}")
    try:
        if check := reward.hook("check"):  # for a built-in that is too dear to try
            check(list(row))
        elif try_it:
            columns = {key: [value] for key, value in row.items()}
            reward(columns | {"prompts": [""], "completions": [""], "completion_ids": [[0]], "finish_reasons": [None]})
    except (ValueError, RuntimeError) as error:
        columns_help = f" The columns of {where} are: {', '.join(row)}." if "column" in str(error) else ""
        raise InputError(sentence(error) + columns_help) from None


def _check_rows(reward: Reward, rows: Rows, is_ours: bool) -> None:
    """A reward may have a `check_row` attribute that says why it cannot score a row."""
    if not hasattr(reward.function, "check_row"):
        return
    check = functools.partial(reward.function.check_row, **reward.args)
    verdicts = list(_once_each(check, rows) if is_ours else map(check, rows.values()))
    if len(verdicts) < len(rows):
        log.info("Reward %r was checked against the first %d of %d rows.", reward.name, len(verdicts), len(rows))
    if not any(verdicts):
        return
    faults = [(where, fault) for where, fault in zip(rows, verdicts, strict=False) if fault]
    if len(faults) == len(rows):
        raise InputError(f"in every row, from {faults[0][0]} on, {faults[0][1]}. Correct the data or the args.")
    places = "; ".join(where for where, _ in faults[:5])
    message = "Reward %r will skip %d of %d rows: %s (%s)."
    log.warning(message, reward.name, len(faults), len(verdicts), faults[0][1], places)


def _once_each(check: Callable[[Mapping[str, Any]], str | None], rows: Rows) -> Iterator[str | None]:
    """Rows that agree in the columns that the check reads share a verdict. It ends early if too few do."""
    read: dict[str, None] = {}
    verdicts: dict[str, str | None] = {}
    for row in rows.values():
        if (key := repr([row.get(name) for name in read])) not in verdicts:
            if len(verdicts) == _MOST_CHECKS:
                return
            verdict = check(_Watched(row, read))
            verdicts[key := repr([row.get(name) for name in read])] = verdict
        yield verdicts[key]


class _Watched(Mapping[str, Any]):
    def __init__(self, row: Mapping[str, Any], read: dict[str, None]) -> None:
        self._row, self._read = row, read

    def __getitem__(self, name: str) -> Any:
        self._read[name] = None
        return self._row[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)
