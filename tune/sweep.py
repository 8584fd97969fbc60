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
from pipeline.inputs.prepare import Job
from pipeline.monitor.notices import console, each_notice_once, labelled_notices
from pipeline.run import storage_errors
from pipeline.run_folder.lease import Lease
from tune.definition.checks import check_points, read_blueprint
from tune.definition.idle import point_out_idle_keys
from tune.definition.spec import Blueprint, planned_points, trial_count
from tune.results.files import write_results
from tune.results.leaderboard import Leaderboard
from tune.results.outcome import updated_outcome
from tune.results.state import Entry, Ledger
from tune.results.tables import shown
from tune.results.terminal import live_table, plain_table
from tune.trials.resources import plan_sweep, within
from tune.trials.runner import Director
from tune.trials.shared_rewards import patient
from tune.trials.tuner import Search, asha

log = logging.getLogger("grpo")


def sweep(source: str, overrides: Sequence[str], write: Callable[[str], None]) -> None:
    began = time.monotonic()
    with labelled_notices(), ExitStack() as stack:
        with each_notice_once():
            blueprint = read_blueprint(source, overrides)
            count = trial_count(blueprint.tune, blueprint.space)
            points = planned_points(blueprint.tune, blueprint.space, count)
            kinds = check_points(blueprint, points)
            point_out_idle_keys(blueprint, overrides)

        stack.enter_context(storage_errors(InputError))
        lease = stack.enter_context(Lease(blueprint.folder).claimed())
        ledger = Ledger(blueprint)
        repeated = len(ledger.entries) - len(_searched(ledger))
        for point in points:
            if len(ledger.entries) - repeated < count:
                ledger.entry(point)
        is_left = len(_searched(ledger)) < count or not all(entry.has_ended for entry in _searched(ledger))
        if is_left or _repeats(blueprint, ledger):
            deadline = began + (blueprint.tune.time_budget_s or math.inf)
            _carry_out(blueprint, ledger, lease, kinds, max(count, len(_searched(ledger))), deadline)
        else:
            log.info("This sweep is finished. A higher tune.trials or tune.seeds takes it further.")
            ledger.write()

        board = _board(blueprint, ledger)
        write_results(blueprint, board)
    write(f"{plain_table(*shown(board, list(blueprint.keys)))}\n\n{board.verdict()}")
    if not board.first:
        raise RunError(f"no trial has a result. {board.why_no_result()}")
    write(str(blueprint.folder))


def _carry_out(
    blueprint: Blueprint, ledger: Ledger, lease: Lease, kinds: list[Job], count: int, deadline: float
) -> None:
    tune, shared = blueprint.tune, blueprint.widest
    packed = pack(shared.config, patient(shared.rewards))
    with ExitStack() as stack:
        hardware = stack.enter_context(ray_cluster())
        with each_notice_once():
            plan = plan_sweep(shared, tune, count, hardware)
            for job in kinds:
                make_plan(job, within(tune, hardware))
        kit, stop = stack.enter_context(sent_from_here(packed)), stack.enter_context(stop_requests())

        # Nothing is refused from here on, and nothing in the folder has changed before.
        stack.enter_context(storage_errors(RunError))
        ledger.write()
        log.info("%s", plan.describe())
        budget = blueprint.budget
        log.info("%d trials of up to %d completions, evaluated every %d.", count, budget.total, budget.interval)
        director = stack.enter_context(closing(Director(blueprint, ledger, lease, plan, kit, stop)))
        if console.is_terminal and not blueprint.base.trl.disable_tqdm:
            keys = list(blueprint.keys)
            table = lambda: live_table(*shown(director.board, keys, director.used()), *console.size)  # noqa: E731
            stack.enter_context(Live(console=console, get_renderable=table, refresh_per_second=1, transient=True))

        searched, scheduler = _searched(ledger), asha(tune, budget.evaluations)
        if tune.search == "optuna":
            from tune.trials.optuna_search import Suggestions

            searcher = Suggestions(blueprint.space, tune, count, [entry.values for entry in searched])
            search = Search(plan.seats, scheduler, searcher=searcher, count=count)
        else:
            search = Search(plan.seats, scheduler, [entry.name for entry in searched])
        director.run(search, len(ledger.entries) - len(searched) + count, deadline)
        if not stop.is_set() and (repeats := _repeats(blueprint, ledger)):
            director.run(Search(plan.seats, names=[entry.name for entry in repeats]), len(ledger.entries), deadline)

        if director.error:
            raise RunError(_why_it_stopped(director.error))
        if stop.is_set() and not director.is_out_of_time:
            raise StoppedError("Stopped, with the running trials saved. The same command resumes the sweep.")


def _searched(ledger: Ledger) -> list[Entry]:
    return [entry for entry in ledger.entries if not entry.repeats]


def _repeats(blueprint: Blueprint, ledger: Ledger) -> list[Entry]:
    """Those still to run. Leaders are chosen on the first seed alone, so that repeats do not change the choice."""
    rows = _board(blueprint, ledger, with_repeats=False).rows
    leaders = [row.entry for row in rows if row.rank and row.entry.status == "completed"][: blueprint.tune.leaders]
    for leader in leaders:
        own = blueprint.job(leader.values, leader.name).config.trl.seed
        for seed in blueprint.tune.other_seeds(own):
            ledger.entry(leader.values, seed, leader.name)
    return [entry for entry in ledger.entries if entry.repeats and not entry.has_ended]


def _board(blueprint: Blueprint, ledger: Ledger, with_repeats: bool = True) -> Leaderboard:
    trials = [(entry, updated_outcome(blueprint, entry.name, entry.has_ended)) for entry in ledger.entries]
    return Leaderboard.of_sweep(blueprint, trials, with_repeats)


def _why_it_stopped(error: Exception) -> str:
    cause = str(error) if isinstance(error, InputError | RunError) else f"{summary(error)}."
    cause = cause.replace("resumes the run", "resumes the sweep")
    return cause if "same command" in cause else f"{cause} The same command resumes the sweep."
