"""`grpo eval`: is the trained model better than the one it started from?"""

import json
import logging
import math
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from actors.errors import InputError, RunError, suggest
from actors.scoring.built_ins import as_scored
from actors.storage import write_whole
from pipeline.commands.comparison import Passing, as_rows, caption, compare
from pipeline.commands.text import escaped, table
from pipeline.commands.trained_run import TrainedRun
from pipeline.config import Config
from pipeline.scored import ScoredBatch

log = logging.getLogger("grpo")

_FILE, _FORMAT_VERSION = "evaluation.json", 1


def evaluate_run(run: TrainedRun, ks: Sequence[int], pass_reward: str | None, pass_score: float) -> dict[str, Any]:
    """The result is kept in the run folder too."""
    config = run.config
    samples = config.trl.num_generations_eval or 1
    if max(ks, default=1) > samples:
        raise InputError(f"pass@{max(ks)} takes at least that many completions a prompt. Add --samples {max(ks)}.")
    if not math.isfinite(pass_score):
        raise InputError("--pass-score should be a finite number.")
    passing = Passing(_pass_reward(config, pass_reward), pass_score)
    _refuse_what_is_missing(config)
    from pipeline.evaluation import evaluate

    base, trained = evaluate(config, [None, run.weights], run.cursor, run.reward_states)
    _point_out_failures([base, trained])
    ks = sorted(set(ks) or {samples, *(2**power for power in range(samples.bit_length()))})
    result = {
        "format_version": _FORMAT_VERSION,
        "step": run.cursor.step,
        "weights": run.fingerprint(),
        "prompts": len(base.groups),
        "samples": samples,
        "temperature": config.trl.temperature if config.trl.num_generations_eval else 0.0,
        "pass": asdict(passing),
        "measures": compare(base.records(), trained.records(), passing, ks),
    }
    try:
        write_whole(run.place / _FILE, json.dumps(result, indent=2).encode())
    except OSError as error:
        log.warning("The result cannot be kept in %s, so a model card will lack it: %s.", run.place, error)
    if samples == 1:
        log.info("For pass@k above 1, add --samples 8.")
    return result


def describe(result: dict[str, Any]) -> str:
    return f"{table(as_rows(result))}\n\n{escaped(textwrap.fill(caption(result), 100))}"


def kept_result(run: TrainedRun) -> dict[str, Any] | None:
    """The last one, if it is of these weights."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        result = json.loads((run.place / _FILE).read_bytes())
        if result["format_version"] == _FORMAT_VERSION and result["weights"] == run.fingerprint():
            return result
    return None


def _pass_reward(config: Config, given: str | None) -> str:
    names = [str(reward.name) for reward in config.rewards]
    if given is not None and given not in names:
        raise InputError(f"--pass-reward {given!r} is no reward of this run. {suggest(given, names)}")
    likeliest = max(
        config.rewards,
        key=lambda r: (
            as_scored(r).fn in ("correctness", "code"),
            bool(re.search("correct|accura", str(r.name))),
            r.weight,
        ),
    )
    return given or str(likeliest.name)


def _refuse_what_is_missing(config: Config) -> None:
    plain, data = config.plain(), "train" if config.data.eval_fraction else "eval"
    used = dict(_leaves({"data": {data: plain["data"][data]}, "rewards": plain["rewards"]}))
    objects = [
        f"{key.removesuffix('.path')}={'FILE.py:FUNCTION' if key.endswith('.fn') else 'FILE'}"
        for key, text in used.items()
        if re.fullmatch(r"data\.\w+\.path|rewards\.\d+\.fn", key) and re.fullmatch("<.+>", text)
    ]
    if objects:
        raise InputError(
            "this run got rewards or data as Python objects, which its folder cannot hold. Save them in files, and "
            f"add: {' '.join(objects)}"
        )
    paths = {"model": config.model} | {key: text for key, text in used.items() if key.endswith(".path")}
    if gone := {key: path for key, path in paths.items() if os.path.isabs(path) and not os.path.exists(path)}:
        keys = " ".join(f"{key.removesuffix('.path')}=PATH" for key in gone)
        raise InputError(f"cannot find {', '.join(gone.values())}. Say where it is now, by adding: {keys}")


def _leaves(value: Any, *keys: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, *keys, str(key))
    elif isinstance(value, str):
        yield ".".join(keys), value


def _point_out_failures(batches: list[ScoredBatch]) -> None:
    size = sum(batch.size for batch in batches)
    for name in batches[0].failures():
        if failures := [failure for batch in batches for failure in batch.failures()[name]]:
            cause, _ = Counter(failure.cause for failure in failures).most_common(1)[0]
            if len(failures) == size or any(failure.stops_the_run for failure in failures):
                raise RunError(f"reward {name!r} failed on {len(failures)} of {size} completions: {cause}.")
            log.warning(
                "Reward %r failed on %d of %d completions, which are left out: %s.", name, len(failures), size, cause
            )
