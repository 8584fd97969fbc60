"""A running sweep: its trials, the actors that they share, and the conditions that end it early."""

import logging
import threading
import time
from dataclasses import dataclass, replace
from typing import Any

from actors.errors import RunError, TrainingError
from pipeline.cluster.shipping import RewardPoolSpec
from pipeline.driver.event_loop import Background, LoopThread
from pipeline.driver.supervisor import as_run_error
from pipeline.inputs.prepare import PreparedRun
from pipeline.run import RunContext
from pipeline.run_folder.lease import Lease
from tune.definition.spec import SweepSpec
from tune.results.leaderboard import Leaderboard, as_text
from tune.results.report import write_results
from tune.results.state import SweepState, TrialRecord
from tune.trials.resources import SweepPlan
from tune.trials.shared_actors import SharedActors
from tune.trials.shared_rewards import OutageCheck, for_trial
from tune.trials.trial import Trial, TrialContext
from tune.trials.tuner import SearchPlan, run_search

log = logging.getLogger("grpo")

_CHECK_REWARDS_EVERY_S = 10


@dataclass
class SweepRunner:
    """Runs trials as Ray Tune asks for them, and rewrites the sweep's files whenever a trial changes."""

    _spec: SweepSpec
    _state: SweepState
    _lease: Lease
    _plan: SweepPlan
    _reward_spec: RewardPoolSpec
    _closing: threading.Event  # set when no trial may continue

    def __post_init__(self) -> None:
        self._context = TrialContext(self._spec, self._run_context, self._closing, self._changed, self._is_fatal)
        self._lock = threading.RLock()
        self._trials = {record.name: Trial(record, self._context) for record in self._state.trials}
        self._announced: dict[str, str] = {}
        self._total = 0
        self._rewards_checked = time.monotonic()
        self.error: Exception | None = None
        self.is_out_of_time = False
        self.board = self._board()

        self._thread = LoopThread()
        outages, coordinator = OutageCheck(self._spec, self._reward_spec.rewards), self._spec.base.coordinator
        self._actors = SharedActors(self._plan, self._reward_spec, outages, coordinator.resources_timeout_s)
        self._serving = Background(self._thread, self._actors.serve())

    def run(self, search: SearchPlan, total: int, deadline: float) -> None:
        """Blocks until the search has ended. `total` is the number of trials that the sweep will have by then."""

        def tick() -> None:
            if self._serving.outcome.done():
                self.error = self.error or as_run_error(self._serving.outcome.exception())
            if time.monotonic() > self._rewards_checked + _CHECK_REWARDS_EVERY_S:
                self.error = self.error or self._edit_to_rewards()
                self._rewards_checked = time.monotonic()
            if not self._closing.is_set() and not self.error and time.monotonic() > deadline:
                log.info("tune.time_budget_s is spent. The running trials save and stop.")
                self.is_out_of_time = True
            if self.error or self.is_out_of_time:
                self._closing.set()

        self._total = total
        self._release_idle_actors()
        try:
            run_search(search, self._trial_of, self._closing, tick)
        except BaseException:
            self._closing.set()
            raise
        finally:
            for trial in list(self._trials.values()):
                trial.join()

    def used(self) -> dict[str, int]:
        return {name: trial.used for name, trial in list(self._trials.items())}

    def close(self) -> None:
        self._serving.end()
        self._thread.close()

    def _trial_of(self, config: dict[str, Any]) -> Trial:
        """Returns the trial for Ray Tune's `config`, which holds a trial's name or the values that Optuna chose."""
        with self._lock:
            if "name" in config:
                (record,) = (record for record in self._state.trials if record.name == config["name"])
            else:
                record = self._state.get_or_add(dict(zip(self._spec.keys, config["values"], strict=True)))
            if record.name not in self._trials:
                self._trials[record.name] = Trial(record, self._context)
            return self._trials[record.name]

    def _edit_to_rewards(self) -> RunError | None:
        """Returns an error if a reward's file was edited, because a new reward worker would load the edited file."""
        edited = ", ".join(self._state.edited_rewards())
        problem = "changed while the sweep ran, and trials that are scored by different rewards cannot be ranked"
        return RunError(f"{edited} {problem}. Undo the edit.") if edited else None

    def _run_context(self, prepared: PreparedRun) -> RunContext:
        if error := self._edit_to_rewards():
            raise error
        rewards = for_trial(prepared.rewards, self._spec.widest.rewards, self._reward_spec.rewards)
        return RunContext(
            self._plan.for_trial(prepared),
            replace(self._reward_spec, rewards=rewards),
            self._closing,
            self._actors.attempt,
            self._thread,
            f"{self._spec.folder.name}-{self._state.id}",
        )

    def _is_fatal(self, error: Exception) -> bool:
        """Ends the sweep on any error that the trial's own settings did not cause. Returns whether it is ending."""
        if not isinstance(error, TrainingError) or self._actors.error:
            self.error = self.error or error
            self._closing.set()
        return self._closing.is_set()

    def _changed(self, record: TrialRecord) -> None:
        with self._lock:
            self._lease.check()
            self._state.write()
            self.board = self._board()
            write_results(self._spec, self.board)
            self._announce(record)
        self._release_idle_actors()

    def _release_idle_actors(self) -> None:
        """Gives back the learners that neither the remaining trials nor the leaders' repeats will need."""
        left = self._total - sum(record.has_ended for record in self._state.trials)
        tune = self._spec.tune
        is_repeating = any(record.repeats for record in self._state.trials)
        repeats = 0 if is_repeating else tune.leaders * len(tune.other_seeds(self._spec.base.trl.seed))
        Background(self._thread, self._actors.need(max(left, repeats)))

    def _board(self) -> Leaderboard:
        return Leaderboard.of_sweep(self._spec, [(trial.record, trial.outcome) for trial in self._trials.values()])

    def _announce(self, record: TrialRecord) -> None:
        outcome, metric = self._trials[record.name].outcome, self._spec.tune.metric
        if record.error:
            log.warning("%s: %s The sweep goes on.", record.status, record.error)
        elif self._announced.get(record.name) != record.status:
            values = ", ".join(f"{key}={as_text(value)}" for key, value in record.masked_values.items())
            seed = "" if record.seed is None else f", as {record.repeats} with seed {record.seed}"
            log.info("%s", f"running with {values}{seed}" if record.status == "running" else record.status)
        elif (value := outcome.held_out.get(outcome.evaluated_at)) is not None:
            log.info("%s %.3f at %d completions", metric, value, outcome.evaluated_at)
        self._announced[record.name] = record.status
