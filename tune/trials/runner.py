"""A running sweep: its trials, the actors that they share, and the conditions that end it early."""

import logging
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

from actors.errors import RunError, TrainingError, advice, summary
from pipeline.cluster.shipping import RewardPoolSpec
from pipeline.driver.event_loop import Background, LoopThread
from pipeline.driver.supervisor import as_run_error
from pipeline.inputs.prepare import PreparedRun
from pipeline.monitor.notices import trial_label
from pipeline.run import RunContext
from pipeline.run_folder.lease import Lease
from tune.definition.spec import SweepSpec
from tune.results.leaderboard import as_text
from tune.results.outcome import Outcome
from tune.results.report import write_results
from tune.results.state import SweepState
from tune.results.sweep_file import TrialRecord
from tune.trials.resources import SweepPlan
from tune.trials.scheduler import Scheduler
from tune.trials.shared_actors import SharedActors
from tune.trials.shared_rewards import OutageCheck, for_trial
from tune.trials.trial import Trial, TrialContext
from tune.trials.tuner import TuneTrial, run_tuner

log = logging.getLogger("grpo")

_CHECK_REWARDS_EVERY_S = 10
_POLL_S = 0.2


@dataclass
class SweepRunner:
    """Runs the scheduler's jobs, each in a thread, and rewrites the sweep's files whenever a trial changes."""

    _spec: SweepSpec
    _state: SweepState
    _scheduler: Scheduler
    _lease: Lease
    _plan: SweepPlan
    _reward_spec: RewardPoolSpec
    _closing: threading.Event  # set when no trial may continue

    def __post_init__(self) -> None:
        self._context = TrialContext(self._spec, self._state.summary, self._run_context, self._changed, self._is_fatal)
        self._lock = threading.RLock()  # for the state and the scheduler
        self._busy: dict[str, Trial] = {}
        self._may_have_a_job = True  # false from the time that the scheduler has none until a trial changes
        self._announced: dict[str, str] = {}
        self._rewards_checked = time.monotonic()
        self.error: Exception | None = None
        self.is_out_of_time = False
        self.board = self._scheduler.board()

        self._thread = LoopThread()
        outages = OutageCheck(self._spec, self._reward_spec.rewards)
        self._actors = SharedActors(self._plan, self._spec.widest.config, self._reward_spec, outages)
        self._serving = Background(self._thread, self._actors.serve())

    def run(self, deadline: float) -> None:
        """Blocks until no job is left, or until the sweep has to stop and the running trials have saved."""
        tuner: Future[None] = Future()

        def run_to_end() -> None:
            try:
                run_tuner(self._spec, self._plan.concurrent_trials, self._start_job, self._is_over)
            except Exception as error:
                self._is_fatal(error)
            finally:
                tuner.set_result(None)

        self._release_idle_actors()
        threading.Thread(target=run_to_end, daemon=True).start()
        try:
            while not wait([tuner], _POLL_S).done:
                self._check_for_an_end(deadline)
        except BaseException:
            self._closing.set()
            raise
        finally:
            while self._busy:
                time.sleep(_POLL_S)

    def used(self) -> dict[str, int]:
        return {name: trial.used for name, trial in list(self._busy.items())}

    def close(self) -> None:
        self._serving.end()
        self._thread.close()

    def _check_for_an_end(self, deadline: float) -> None:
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

    def _start_job(self, tune_trial: TuneTrial) -> bool:
        with self._lock:
            has_room = len(self._busy) < self._plan.concurrent_trials
            if self._closing.is_set() or not has_room or not self._may_have_a_job:
                return False
            job = self._scheduler.take(self._busy)
            if not job:
                self._may_have_a_job = False
                return False
            trial = Trial(job, self._scheduler.outcome(job.record), self._context, tune_trial.goes_on)
            self._busy[job.record.name] = trial
        threading.Thread(target=self._advance, args=(job.record.name, trial, tune_trial), daemon=True).start()
        return True

    def _advance(self, name: str, trial: Trial, tune_trial: TuneTrial) -> None:
        trial_label.set(name)
        try:
            trial.advance()
        except Exception as error:  # The sweep folder cannot be read or written.
            self._is_fatal(RunError(f"cannot keep the sweep's records: {summary(error)}.{advice(error, '')}"))
        finally:
            with self._lock:
                del self._busy[name]
                self._may_have_a_job = True
            tune_trial.end()

    def _is_over(self) -> bool:
        with self._lock:
            return not self._busy and (self._closing.is_set() or not self._may_have_a_job)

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

    def _changed(self, record: TrialRecord, outcome: Outcome) -> None:
        with self._lock:
            self._lease.check()
            self._scheduler.update(record, outcome)
            self._may_have_a_job = True
            self._state.write()
            self.board = self._scheduler.board()
            write_results(self._spec, self._state, self.board)
            self._announce(record, outcome)
            self._release_idle_actors()

    def _release_idle_actors(self) -> None:
        """Gives back the learners that the remaining jobs will not need."""
        Background(self._thread, self._actors.need(self._scheduler.work_left()))

    def _announce(self, record: TrialRecord, outcome: Outcome) -> None:
        if record.error:
            log.warning("%s: %s The sweep goes on.", record.status, record.error)
        elif self._announced.get(record.name) != record.status:
            values = ", ".join(f"{key}={as_text(value)}" for key, value in record.masked_values.items())
            seed = "" if record.seed is None else f", as {record.repeats} with seed {record.seed}"
            log.info("%s", f"running with {values}{seed}" if record.status == "running" else record.status)
        elif (value := outcome.held_out.get(outcome.evaluated_at)) is not None:
            log.info("%s %.3f at %d completions", self._spec.tune.metric, value, outcome.evaluated_at)
        self._announced[record.name] = record.status
