"""Each stage's busy and waiting time, from the generator to the summary at the end of a run."""

import asyncio
import re
from types import SimpleNamespace

import pytest

from actors.generation import actor
from actors.generation.completion_reader import CompletionReader
from actors.runtime.stopwatch import Stopwatch
from actors.types import Group, PolicyVersion, Request
from pipeline.inputs.schedule import BatchPlan, TrainingPosition
from pipeline.monitor.notices import notices
from pipeline.monitor.step_metrics import trained
from pipeline.report.bottleneck import summary, verdict
from pipeline.rollout.batch import ScoredRounds, with_advantages
from tests.recordings import attempt, config_for
from tests.scored import FINISHED, scored_batch
from tests.tiny import make_tokenizer

POLICY = PolicyVersion("run", 1, 0)


def timed(**seconds):
    usual = {"waiting": 3, "training": 6, "weights": 1, "generation": 2.5, "generator": 2, "scoring": 1, "learner": 5}
    times = usual | {"throughput": 150} | seconds
    step_time = times["waiting"] + times["training"] + times["weights"]
    return {"step_time": step_time, "staleness": 1} | {f"time/{name}": spent for name, spent in times.items()}


def test_calls_that_overlap_count_once_and_idle_time_not_at_all():
    now = [0.0]
    clock = Stopwatch(lambda: now[0])
    now[0] += 100
    with clock.timing("busy"):
        now[0] += 1
        with clock.timing("busy"):
            now[0] += 2
            assert clock.take()["busy"] == 3
        now[0] += 4
    now[0] += 100
    assert (clock.take()["busy"], clock.take()["busy"]) == (4, 0)


def test_a_group_carries_its_engines_time_and_not_that_of_whoever_takes_it(monkeypatch):
    now = [0.0]

    class Engine:
        async def serve_base(self, policy):
            now[0] += 0.5

        async def generate(self, policy, requests):
            for position in (request.id for request in requests):
                now[0] += position
                yield Group(position, (FINISHED,))

        def close(self):
            pass

    async def run():
        generator, groups = actor.Generator(), []
        generator._engine, generator._reader = Engine(), CompletionReader(make_tokenizer())
        await generator.load_files(POLICY)
        async for group in generator.generate(POLICY, [Request(n, FINISHED.prompt, None, 0) for n in (2, 3)]):
            groups.append(group)
            now[0] += 100
        await generator.close()
        return groups

    monkeypatch.setattr(actor, "Stopwatch", lambda: Stopwatch(lambda: now[0]))
    assert [group.busy_s for group in asyncio.run(run())] == [2.5, 3]


def test_a_batchs_times_are_divided_among_its_steps_and_generators():
    made = scored_batch([[[0.0, 1.0]], [[1.0, 0.0]]])
    for scored in made.groups:
        object.__setattr__(scored.group, "busy_s", 6.0)
    config = config_for(rewards=[{"fn": "length"}])
    batch = with_advantages(
        ScoredRounds([made.groups], config.rewards, {}, {"generation": 4.0, "scoring": 1.0}), config.trl
    )
    plan = SimpleNamespace(generators=SimpleNamespace(count=4))
    spec = SimpleNamespace(schedule=SimpleNamespace(epoch=float), prepared=SimpleNamespace(stages=[]), plan=plan)
    turn = BatchPlan(TrainingPosition(), TrainingPosition(2, 1, 2), evaluate=False, save=False)
    learned = [{"time/learner": 3.0}, {"time/learner": 2.0}]

    first, second = trained(spec, turn, batch, learned, {"waiting": 4.0, "training": 5.5, "weights": 0.5}).steps
    expected = {"generator": 1.5, "generator_waiting": 3.5, "scoring": 0.5, "scoring_waiting": 4.5}
    expected |= {"learner": 3, "learner_waiting": 2.5, "weights": 0.25, "throughput": 0.8}
    assert {name: first[f"time/{name}"] for name in expected} == expected
    assert second["time/learner"] == 2


@pytest.mark.parametrize(
    ("seconds", "said", "unsaid"),
    [
        ({"waiting": 13, "generation": 12, "generator": 11}, "generation, .* 65%.*generators.count", "idle"),
        ({"waiting": 13, "generation": 12, "generator": 3}, "idle for 75%.*completions_per_step", "generators.count"),
        # Three batches wait in line, so each is awaited for longer than a step.
        ({"waiting": 13, "generation": 55, "generator": 19}, "generators.count", "idle"),
        ({"waiting": 13, "generation": 12, "generator": 3, "tools": 9}, "tools.*environment_pool", "generators"),
        ({"reference": 1.5}, "training, .*trl.beta=0 spares, is 30%", "generators"),
        ({"reference": 0}, "training, .*learners.count", "reference"),
    ],
)
def test_the_key_to_raise_follows_from_who_is_busy(seconds, said, unsaid):
    text = verdict([timed(**seconds)])
    assert re.search(said, text)
    assert unsaid not in text


def test_an_evaluation_beside_the_steps_is_no_bottleneck():
    assert "bottleneck is evaluation" in verdict([timed(evaluation=99)])
    assert "bottleneck is training" in verdict([timed(evaluation=99, waiting_for_evaluation=0)])


def test_the_summary_weighs_steps_by_their_time():
    step_0 = {"time/evaluation": 1}
    text = summary([step_0, timed(), timed(training=26, learner=25, throughput=50)])
    assert "A step took 20.00 s, at 75 tokens per second and a mean staleness of 1.0." in text
    assert "Busy: generators 10%, reward pool 5%, learners 75%." in text
    assert summary([step_0]) is None


@pytest.mark.parametrize("quiet", [False, True])
def test_a_run_ends_by_naming_its_bottleneck_unless_it_is_a_trial(tmp_path, capsys, quiet):
    with notices(), attempt(config_for(tmp_path, trl={"max_steps": 2}), quiet=quiet) as made:
        made.train(timed())
        made.train(timed())
    said = capsys.readouterr().err
    assert said.count("The bottleneck is training") == said.count("step 2/2") == (not quiet)
    assert ("10.0 s/step  150 tokens/s" in said) != quiet
    assert "Reward pool" in (tmp_path / "report.html").read_text()
