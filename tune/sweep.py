"""One sweep from start to end: check every point, search, repeat the leaders, and rank."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from rich.live import Live
from rich.text import Text

from actors.errors import InputError, RunError, StoppedError, summary
from pipeline.cluster.connect import ray_cluster
from pipeline.cluster.shipping import pack, sent_from_here
from pipeline.driver.supervisor import stop_requests
from pipeline.inputs.prepare import PreparedRun
from pipeline.monitor.notices import console, each_notice_once
from pipeline.report import cost
from pipeline.run import storage_errors
from pipeline.run_folder.lease import Lease
from pipeline.text import table
from tune.definition.checks import check_points, read_sweep_spec, warn_unused_keys
from tune.definition.space import Point
from tune.definition.spec import SweepSpec, planned_points
from tune.results.effects import edges
from tune.results.leaderboard import leaderboard_cells, live_table
from tune.results.report import write_results
from tune.results.state import SweepState
from tune.trials.resources import plan_sweep
from tune.trials.runner import SweepRunner
from tune.trials.scheduler import Scheduler
from tune.trials.shared_rewards import with_long_outage_wait

log = logging.getLogger("grpo")


def sweep(source: str, overrides: Sequence[str], write: Callable[[str], None]) -> None:
    """Runs or resumes the sweep in the config file `source`, and passes the leaderboard to `write`."""
    began = time.monotonic()
    with ExitStack() as stack:
        with each_notice_once():
            spec = read_sweep_spec(source, overrides)
            points = planned_points(spec.tune, spec.space, spec.count)
            learner_variants = check_points(spec, points)
            warn_unused_keys(spec, overrides)

        stack.enter_context(storage_errors(InputError))
        lease = stack.enter_context(Lease(spec.folder).claimed())
        state = SweepState(spec)
        stack.callback(lambda: cost.log_costs(cost.of_run(spec.folder)))
        _add_trials(spec, state, points)
        scheduler = Scheduler(spec, state)
        if scheduler.work_left():
            _run_trials(spec, state, scheduler, lease, learner_variants, began)
        else:
            log.info("This sweep is finished. More values, tune.trials, trl.max_steps or tune.seeds take it further.")

        scheduler.settle()
        state.write()
        board = scheduler.board()
        write_results(spec, state, board)
    header, rows = leaderboard_cells(board, list(spec.keys))
    write(f"{table([header, *rows], gap=2)}\n\n{' '.join([board.verdict(), *edges(spec.space, board)])}")
    if not board.first:
        raise RunError(f"no trial has a result. {board.why_no_result()}")
    write(str(spec.folder))


def _add_trials(spec: SweepSpec, state: SweepState, points: Sequence[Point]) -> None:
    """Without `tune.trials`, a grid is completed whatever other trials the sweep has from before it grew."""
    room = math.inf if spec.space.is_lists and not spec.tune.trials else spec.count - len(state.searched)
    if state.has_grown and room <= 0:
        message = "tune.space has grown, but no new value is tried until tune.trials is above %d."
        log.warning(message, len(state.searched))
    before = len(state.trials)
    for point in points:
        if len(state.trials) - before < room:
            state.get_or_add(point)


def _run_trials(
    spec: SweepSpec, state: SweepState, scheduler: Scheduler, lease: Lease, variants: list[PreparedRun], began: float
) -> None:
    """Starts Ray, and runs the scheduler's jobs. `variants` has a run for each distinct learner."""
    tune, shared = spec.tune, spec.widest
    packed = pack(shared.config, [with_long_outage_wait(reward) for reward in shared.rewards])
    with ExitStack() as stack:
        hardware = stack.enter_context(ray_cluster())
        with each_notice_once():
            plan = plan_sweep(shared, tune, spec.count, hardware)
            for prepared in variants:
                plan.check(prepared)
        reward_spec = stack.enter_context(sent_from_here(packed))
        stop = stack.enter_context(stop_requests())

        # All input has been checked by now, and this is the first write to the sweep folder.
        stack.enter_context(storage_errors(RunError))
        state.count_time(began, plan.gpus)
        state.write()
        log.info("%s", plan.describe())
        log.info("%s", spec.describe())
        runner = stack.enter_context(closing(SweepRunner(spec, state, scheduler, lease, plan, reward_spec, stop)))
        if console.is_terminal and not spec.base.trl.disable_tqdm:

            def render() -> Text:
                return live_table(*leaderboard_cells(runner.board, list(spec.keys), runner.used()), *console.size)

            stack.enter_context(Live(console=console, get_renderable=render, refresh_per_second=1, transient=True))

        runner.run(began + (tune.time_budget_s or math.inf))
        error = runner.error
        if error:
            cause = str(error) if isinstance(error, InputError | RunError) else f"{summary(error)}."
            raise RunError(f"{cause} No trial is blamed for this. Running the command again resumes the sweep.")
        if stop.is_set() and not runner.is_out_of_time:
            raise StoppedError("Stopped, with the running trials saved. The same command resumes the sweep.")
