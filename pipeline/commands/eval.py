"""`grpo eval`: is the trained model better than the one it started from?"""

import glob
import json
import logging
import math
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from actors.errors import InputError, RunError, suggest
from actors.masking import leaves
from actors.runtime.storage import atomic_write
from actors.scoring.built_ins import as_scored
from actors.scoring.loading import traits
from pipeline.commands.comparison import PassRule, as_rows, caption, compare
from pipeline.commands.trained_run import TrainedRun
from pipeline.config.schema import Config
from pipeline.report import cost
from pipeline.rollout.batch import ScoredBatch
from pipeline.text import escaped, table

log = logging.getLogger("grpo")

_FILE = "evaluation.json"
_FORMAT_VERSION = 1


@contextmanager
def evaluated_run(
    run: TrainedRun, ks: Sequence[int], pass_reward: str | None, pass_score: float | None
) -> Iterator[dict[str, Any]]:
    """Evaluate both models. The result is stored and yielded before Ray shuts down, so a crash there loses nothing."""
    config = run.config
    samples = config.trl.num_generations_eval or 1
    if max(ks, default=1) > samples:
        raise InputError(f"pass@{max(ks)} takes at least that many completions per prompt. Add --samples {max(ks)}.")
    passing = _pass_rule(config, pass_reward, pass_score, is_needed=bool(ks))
    _validate_inputs_exist(config)
    from pipeline.driver.evaluate import evaluating

    ks = sorted(set(ks) or {samples, *(2**power for power in range(samples.bit_length()))})
    recorded = run.saved["run"].get("model_identity")
    with evaluating(config, [None, run.weights], run.cursor, run.reward_states, recorded) as (held_out, batches):
        base, trained = batches
        result = {
            "format_version": _FORMAT_VERSION,
            "step": run.cursor.step,
            "weights": run.fingerprint(),
            "prompts": len(base.groups),
            "left_out": held_out.left_out,
            "on_training_prompts": held_out.is_trained_on,
            "samples": samples,
            "temperature": config.trl.temperature if config.trl.num_generations_eval else 0.0,
            "pass": passing and asdict(passing),
            "failures": _failures(base, trained),
            "judges": cost.in_metrics(batch.metrics() for batch in batches),
            "measures": compare(list(base.records()), list(trained.records()), config.rewards, passing, ks),
        }
        try:
            atomic_write(run.folder / _FILE, json.dumps(result, indent=2).encode())
        except OSError as error:
            log.warning("The result cannot be kept in %s, so a model card will lack it: %s.", run.folder, error)
        if passing and samples == 1:
            log.info("For pass@k above 1, add --samples 8.")
        yield result


def describe(result: dict[str, Any]) -> str:
    return f"{table(as_rows(result))}\n\n{escaped(textwrap.fill(caption(result), 100))}"


def stored_result(run: TrainedRun) -> dict[str, Any] | None:
    """Return the result of the last `grpo eval`, if it was made with these weights."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        result = json.loads((run.folder / _FILE).read_bytes())
        if result["format_version"] == _FORMAT_VERSION and result["weights"] == run.fingerprint():
            return result
    return None


def _pass_rule(config: Config, given: str | None, at_least: float | None, is_needed: bool) -> PassRule | None:
    """Choose the reward that decides a pass: the given one, or else the only built-in that checks the answer."""
    names = [str(reward.name) for reward in config.rewards]
    if given is not None and given not in names:
        raise InputError(f"--pass-reward {given!r} is not a reward of this run. {suggest(given, names)}")
    if at_least is not None and not math.isfinite(at_least):
        raise InputError("--pass-score should be a finite number.")
    checks = [str(reward.name) for reward in config.rewards if traits(as_scored(reward).fn).checks_answer]
    if given or len(checks) == 1:
        return PassRule(given or checks[0], 1.0 if at_least is None else at_least)
    question = f"say which reward decides a pass: add --pass-reward with one of {', '.join(checks or names)}."
    if is_needed or at_least is not None:
        raise InputError(question)
    log.warning("There is no pass@k unless you %s", question)
    return None


def _validate_inputs_exist(config: Config) -> None:
    """Refuse a run whose model, data or rewards are gone, and name the overrides that would supply them."""
    plain = config.plain()
    data = "train" if config.data.eval_fraction else "eval"
    sections = {"data": {data: plain["data"][data]}, "rewards": plain["rewards"]}
    used = {".".join(keys): value for keys, value in leaves(sections) if isinstance(value, str)}
    objects = [
        f"{key.removesuffix('.path')}={'FILE.py:FUNCTION' if key.endswith('.fn') else 'FILE'}"
        for key, text in used.items()
        if re.fullmatch(r"data\.\w+(\.\d+)?\.path|rewards\.\d+\.fn", key) and re.fullmatch("<.+>", text)
    ]
    if objects:
        raise InputError(
            "this run got rewards or data as Python objects, which its folder cannot hold. Save them in files, and "
            f"add: {' '.join(objects)}"
        )
    paths = {"model": config.model} | {key: text for key, text in used.items() if key.endswith(".path")}
    missing = {key: path for key, path in paths.items() if os.path.isabs(path) and not os.path.exists(path)}
    gone = {key: path for key, path in missing.items() if not glob.glob(path, recursive=True)}  # it may be a pattern
    if gone:
        keys = " ".join(f"{key.removesuffix('.path')}=PATH" for key in gone)
        raise InputError(f"cannot find {', '.join(gone.values())}. Say where it is now, by adding: {keys}")


def _failures(base: ScoredBatch, trained: ScoredBatch) -> dict[str, dict[str, int]]:
    """Count each reward's failures. A broken reward is an error, or it would look like a model that is always wrong."""
    size = base.size + trained.size
    counts = {}
    for name, of_base in base.failures().items():
        failures = [*of_base, *trained.failures()[name]]
        if not failures:
            continue
        fatal = [failure for failure in failures if failure.stops_the_run]
        cause, _ = Counter(failure.cause for failure in fatal or failures).most_common(1)[0]
        problem = f"{name!r} failed on {len(failures)} of {size} completions"
        if fatal or len(failures) == size:
            raise RunError(f"reward {problem}: {cause}.")
        log.warning("Reward %s, which get its worst score: %s.", problem, cause)
        counts[name] = {"base": len(of_base), "trained": len(failures) - len(of_base)}
    return counts
