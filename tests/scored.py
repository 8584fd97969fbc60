"""Scored batches from a table of scores."""

from actors.scoring.calls import RewardRequest, RewardResult
from actors.scoring.config import RewardConfig
from actors.types import Completion, Group, Prompt
from pipeline.config.schema import TrlConfig
from pipeline.rollout.batch import ScoredBatch, ScoredGroup

FINISHED = Completion(Prompt((0,)), (5, 1), (-1.0, -1.0), (True, True), "stop")


def scored_batch(table, samples=None, weights=None, evaluation=False, **trl):
    """`table[group][reward][completion]` is a score. The rewards are named r0, r1, …"""
    groups = []
    for index, by_reward in enumerate(table):
        size = len(by_reward[0])
        members = samples[index * size : (index + 1) * size] if samples else None
        completions = tuple(s.completion for s in members) if members else (FINISHED,) * size
        group = Group(index, completions)
        call = RewardRequest(
            f"row {index}", "prompt", {}, ["text"] * size, [list(c.ids) for c in completions], evaluation=evaluation
        )
        groups.append(ScoredGroup(group, call, [RewardResult(list(scores), [], [{}] * size) for scores in by_reward]))
    weights = weights or [1.0] * len(table[0])
    rewards = [RewardConfig(fn="length", name=f"r{i}", weight=weight) for i, weight in enumerate(weights)]
    return ScoredBatch(groups, rewards, TrlConfig(**trl))
