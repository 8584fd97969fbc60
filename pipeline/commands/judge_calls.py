"""How often a run will ask its judges."""

import itertools
import logging
from collections import Counter

from actors.scoring.built_ins import as_scored
from pipeline.inputs.prepare import Job
from pipeline.inputs.schedule import Cursor

log = logging.getLogger("grpo")


def judge_calls(job: Job) -> dict[str, tuple[int, int]]:
    """By reward, the most in training and in evaluation. Retries add to them, and the cache takes some away."""
    config, schedule = job.config, job.schedule
    judges = {str(each.name): each.args for each in map(as_scored, job.rewards) if each.fn == "judge"}
    if not judges:
        return {}
    turns = schedule.turns(Cursor())
    batches = Counter(schedule.stage(turn.start.position) for turn in turns)
    by_stage = [stage.rewards(job.rewards) for stage in job.stages] or [job.rewards]
    evaluations = sum(itertools.chain([schedule.evaluates_at(Cursor())], (turn.evaluate for turn in turns)))
    evaluated = evaluations * len(job.held_out) * job.eval_sampling.count

    calls = {}
    for name, args in judges.items():
        each = args.get("samples", 1) * len(args.get("judges") or [None])
        stages = [n for n, rewards in enumerate(by_stage) if any(r.name == name and not r.eval_only for r in rewards)]
        trained = sum(batches[n] for n in stages) * config.completions_per_step * (1 + config.rollout.resample)
        calls[name] = (each * trained, each * evaluated * any(reward.name == name for reward in config.rewards))
        if (budget := args.get("budget_calls")) is not None and budget < sum(calls[name]):
            log.warning("Reward %r may use up its budget_calls of %d, which stops the run.", name, budget)
    return calls
