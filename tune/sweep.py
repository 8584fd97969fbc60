"""One sweep from start to end: check every point, search, repeat the leaders, and rank."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from rich.live import Live

from actors.errors import InputError, RunError, StoppedError, summary
from pipeline.cluster.connect import ray_cluster
from pipeline.cluster.plan import make_plan
from pipeline.cluster.shipping import pack, sent_from_here
from pipeline.driver.supervisor import stop_requests
from pipeline.inputs.prepare import PreparedRun
from pipeline.monitor.notices import console, each_notice_once
from pipeline.run import storage_errors
from pipeline.run_folder.lease import Lease
from tune.definition.checks import check_points, read_sweep_spec
from tune.definition.idle import warn_unused_keys
from tune.definition.spec import SweepSpec, planned_points, trial_count
from tune.results.files import write_results
from tune.results.leaderboard import Leaderboard
from tune.results.outcome import updated_outcome
from tune.results.state import SweepState, TrialRecord
from tune.results.tables import shown
from tune.results.terminal import live_table, plain_table
from tune.trials.resources import plan_sweep, within
from tune.trials.runner import SweepRunner
from tune.trials.shared_rewards import with_long_outage_wait
from tune.trials.tuner import Search, asha

log = logging.getLogger("grpo")


def sweep(source: str, overrides: Sequence[str], write: Callable[[str], None]) -> None:
    began = time.monotonic()
    with ExitStack() as stack:
        with each_notice_once():
            spec = read_sweep_spec(source, overrides)
            count = trial_count(spec.tune, spec.space)
            points = planned_points(spec.tune, spec.space, count)
            kinds = check_points(spec, points)
            warn_unused_keys(spec, overrides)

        stack.enter_context(storage_errors(InputError))
        lease = stack.enter_context(Lease(spec.folder).claimed())
        state = SweepState(spec)
        repeated = len(state.trials) - len(_searched(state))
        for point in points:
            if len(state.trials) - repeated < count:
                state.entry(point)
        is_left = len(_searched(state)) < count or not all(entry.has_ended for entry in _searched(state))
        if is_left or _repeats(spec, state):
            deadline = began + (spec.tune.time_budget_s or math.inf)
            _run_trials(spec, state, lease, kinds, max(count, len(_searched(state))), deadline)
        else:
            log.info("This sweep is finished. A higher tune.trials or tune.seeds takes it further.")
            state.write()

        board = _board(spec, state)
        write_results(spec, board)
    write(f"{plain_table(*shown(board, list(spec.keys)))}\n\n{board.verdict()}")
    if not board.first:
        raise RunError(f"no trial has a result. {board.why_no_result()}")
    write(str(spec.folder))


def _run_trials(
    spec: SweepSpec, state: SweepState, lease: Lease, kinds: list[PreparedRun], count: int, deadline: float
) -> None:
    tune, shared = spec.tune, spec.widest
    packed = pack(shared.config, with_long_outage_wait(shared.rewards))
    with ExitStack() as stack:
        hardware = stack.enter_context(ray_cluster())
        with each_notice_once():
            plan = plan_sweep(shared, tune, count, hardware)
            for prepared in kinds:
                make_plan(prepared, within(tune, hardware))
        reward_spec, stop = stack.enter_context(sent_from_here(packed)), stack.enter_context(stop_requests())

        # Nothing is refused from here on, and nothing in the folder has changed before.
        stack.enter_context(storage_errors(RunError))
        state.write()
        log.info("%s", plan.describe())
        budget = spec.budget
        log.info("%d trials of up to %d completions, evaluated every %d.", count, budget.total, budget.interval)
        runner = stack.enter_context(closing(SweepRunner(spec, state, lease, plan, reward_spec, stop)))
        if console.is_terminal and not spec.base.trl.disable_tqdm:
            keys = list(spec.keys)
            table = lambda: live_table(*shown(runner.board, keys, runner.used()), *console.size)  # noqa: E731
            stack.enter_context(Live(console=console, get_renderable=table, refresh_per_second=1, transient=True))

        searched, scheduler = _searched(state), asha(tune, budget.evaluations)
        if tune.search == "optuna":
            from tune.trials.optuna_search import OptunaSearcher

            searcher = OptunaSearcher(spec.space, tune, count, [entry.values for entry in searched])
            search = Search(plan.concurrent_trials, scheduler, searcher=searcher, count=count)
        else:
            search = Search(plan.concurrent_trials, scheduler, [entry.name for entry in searched])
        runner.run(search, len(state.trials) - len(searched) + count, deadline)
        if not stop.is_set() and (repeats := _repeats(spec, state)):
            runner.run(
                Search(plan.concurrent_trials, names=[entry.name for entry in repeats]), len(state.trials), deadline
            )

        if runner.error:
            raise RunError(_why_it_stopped(runner.error))
        if stop.is_set() and not runner.is_out_of_time:
            raise StoppedError("Stopped, with the running trials saved. The same command resumes the sweep.")


def _searched(state: SweepState) -> list[TrialRecord]:
    return [entry for entry in state.trials if not entry.repeats]


def _repeats(spec: SweepSpec, state: SweepState) -> list[TrialRecord]:
    """Those still to run. Leaders are chosen on the first seed alone, so that repeats do not change the choice."""
    rows = _board(spec, state, with_repeats=False).rows
    leaders = [row.entry for row in rows if row.rank and row.entry.status == "completed"][: spec.tune.leaders]
    for leader in leaders:
        own = spec.prepared(leader.values, leader.name).config.trl.seed
        for seed in spec.tune.other_seeds(own):
            state.entry(leader.values, seed, leader.name)
    return [entry for entry in state.trials if entry.repeats and not entry.has_ended]


def _board(spec: SweepSpec, state: SweepState, with_repeats: bool = True) -> Leaderboard:
    trials = [(entry, updated_outcome(spec, entry.name, entry.has_ended)) for entry in state.trials]
    return Leaderboard.of_sweep(spec, trials, with_repeats)


def _why_it_stopped(error: Exception) -> str:
    cause = str(error) if isinstance(error, InputError | RunError) else f"{summary(error)}."
    cause = cause.replace("resumes the run", "resumes the sweep")
    return cause if "same command" in cause else f"{cause} The same command resumes the sweep."
