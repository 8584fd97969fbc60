"""Finding out before a run that a reward cannot work."""

import functools
import hashlib
import logging
import pickle
import time
import traceback
import typing
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ray import cloudpickle

from actors.errors import InputError, errors_under, sentence, suggest, summary
from actors.scoring.built_ins import as_scored
from actors.scoring.calls import KEYWORDS, OUR_KEYWORDS
from actors.scoring.config import RewardConfig
from actors.scoring.loading import is_built_in, temporary_imports
from actors.scoring.reward import Reward

log = logging.getLogger("grpo")

Rows = Mapping[str, Mapping[str, Any]]  # each row's columns, by the row's place in its file

_CHECK_SECONDS = 10  # of processor time, per built-in and dataset


def check_rewards(
    configs: Sequence[RewardConfig], search_path: Sequence[str], datasets: Sequence[Rows], has_environment: bool = False
) -> list[Reward]:
    """Import each reward and compare what it asks for with its `args` and the data. No user's function is called."""
    rewards = []
    with temporary_imports(search_path):
        for config in configs:
            label = config.fn if isinstance(config.fn, str) else config.function_name
            with errors_under(f"reward {label!r}"):
                scored = as_scored(config)
                built_in = is_built_in(scored.fn)
                reward = _load(scored)
                _check_args(reward, built_in)
                try:
                    for rows in datasets:
                        _check_columns(reward, rows, built_in, has_environment)
                        _check_rows(reward, rows, built_in)
                except OSError as error:
                    fix = "Check the paths in its args, and this machine's limits on disk, memory and processes."
                    raise InputError(f"trying it on the data failed ({summary(error)}). {fix}") from None
                rewards.append(reward)
    return rewards


def check_can_be_sent(code: Any) -> None:
    """Refuse a reward, a tool or an environment that cannot be pickled for a worker."""
    try:
        cloudpickle.dumps(code)
    except Exception as error:
        raise InputError(
            f"it cannot be sent to a worker ({summary(error)}). Open connections and locks inside the function, "
            "or put it in a file and name it as 'file.py:function'."
        ) from None


def _load(config: RewardConfig) -> Reward:
    check_can_be_sent(config)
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


def _check_args(reward: Reward, built_in: bool) -> None:
    """Check the names and types of args. Built-ins take any keyword, so only this catches a misspelt option."""
    kinds = ("KEYWORD_ONLY",) if built_in else ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
    options = [name for name, p in reward.parameters.items() if p.kind.name in kinds and name not in KEYWORDS]
    for key, value in reward.args.items():
        if key in KEYWORDS or (key not in options and (built_in or not reward.takes_any_keyword)):
            raise InputError(f"it has no option {key!r}. {suggest(key, options)}")
        if built_in:
            try:
                TypeAdapter(typing.get_type_hints(reward.function)[key]).validate_python(value, strict=True)
            except ValidationError as error:
                raise InputError(f"args.{key}: {error.errors()[0]['msg']}, not {value!r}.") from None


def _check_columns(reward: Reward, rows: Rows, built_in: bool, has_environment: bool) -> None:
    """Check that every required parameter gets a value, and try a built-in on the first row."""
    where, row = next(iter(rows.items()))
    for name, parameter in reward.parameters.items():
        if parameter.default is not parameter.empty or parameter.kind.name.startswith("VAR_"):
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise InputError(f"{name!r} is positional-only, and rewards are called with keywords. Remove the '/'.")
        if parameter.kind is parameter.KEYWORD_ONLY and built_in and name not in reward.args:
            raise InputError(f"it needs args.{name}. Add that.")
        if name == "environments" and name not in row:
            if not has_environment:
                raise InputError("it needs 'environments', and there are none. Give the run an environment.")
        elif name not in (*KEYWORDS, *row, *reward.args, *OUR_KEYWORDS, *(["state"] if reward.stateful else [])):
            advice = suggest(name, [*KEYWORDS, *row])
            raise InputError(f"it needs {name!r}, which is not a column of the data ({where}) or in args. {advice}")
    try:
        if check := reward.hook("check"):  # a built-in has this if it is too costly to call
            check(list(row))
        elif built_in:
            columns = {key: [value] for key, value in row.items()}
            reward(columns | {"prompts": [""], "completions": [""], "completion_ids": [[0]], "finish_reasons": [None]})
    except (ValueError, RuntimeError) as error:
        columns_help = f" The columns of {where} are: {', '.join(row)}." if "column" in str(error) else ""
        raise InputError(sentence(error) + columns_help) from None


def _check_rows(reward: Reward, rows: Rows, built_in: bool) -> None:
    """Report the rows that a reward cannot score, if it has a `check_row` attribute that gives the reason."""
    if not hasattr(reward.function, "check_row"):
        return
    check = functools.partial(reward.function.check_row, **reward.args)
    warn_about = getattr(reward.function, "warn_about", None) if built_in else None
    if warn_about and (warning := warn_about(rows, **reward.args)):  # These rows are scored, but less well.
        log.warning("Reward %r: %s.", reward.name, warning)
    verdicts = list(_once_each(check, rows) if built_in else map(check, rows.values()))
    if len(verdicts) < len(rows):
        message = "Reward %r was checked against only the first %d of %d rows, in the %d s allowed."
        log.warning(message, reward.name, len(verdicts), len(rows), _CHECK_SECONDS)
    if not any(verdicts):
        return
    faults = [(where, fault) for where, fault in zip(rows, verdicts, strict=False) if fault]
    if len(faults) == len(rows):
        raise InputError(f"in every row, from {faults[0][0]} on, {faults[0][1]}. Correct the data or the args.")
    by_cause = defaultdict(list)
    for where, fault in faults:
        by_cause[fault].append(where)
    commonest = sorted(by_cause.items(), key=lambda item: -len(item[1]))[:3]
    causes = ". Also, ".join(f"{fault} ({'; '.join(places[:5])})" for fault, places in commonest)
    log.warning("Reward %r will skip %d of %d rows: %s.", reward.name, len(faults), len(verdicts), causes)


def _once_each(check: Callable[[Mapping[str, Any]], str | None], rows: Rows) -> Iterator[str | None]:
    """Check each row, reusing the verdict of a row with equal values in the columns read.

    Stop after _CHECK_SECONDS, but not before a row has passed, so that a slow machine refuses no data that a fast one
    accepts.
    """
    read: dict[str, None] = {}
    verdicts: dict[bytes, str | None] = {}

    def key_of(row: Mapping[str, Any]) -> bytes:  # a digest, because a row's tests can take megabytes
        return hashlib.blake2b(pickle.dumps([row.get(name) for name in read]), digest_size=16).digest()

    deadline, any_passed = time.thread_time() + _CHECK_SECONDS, False
    for row in rows.values():
        key = key_of(row)
        if key not in verdicts:
            if time.thread_time() > deadline and any_passed:
                return
            verdict = check(_RecordingRow(row, read))
            key = key_of(row)  # the check may have read further columns
            verdicts[key] = verdict
            any_passed |= not verdict
        yield verdicts[key]


class _RecordingRow(UserDict[str, Any]):
    """A row that records which of its columns are read."""

    def __init__(self, row: Mapping[str, Any], read: dict[str, None]) -> None:
        self.data, self._read = dict(row), read

    def __getitem__(self, name: str) -> Any:
        self._read[name] = None
        return self.data[name]
