"""Which trial trains next, and how far. It needs no Ray, so a sweep that has nothing to do starts none."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from pipeline.run_folder.remote import open_run_folder
from tune.definition.spec import SweepSpec
from tune.results.leaderboard import Leaderboard
from tune.results.outcome import Outcome, comparable_outcomes, updated_outcome
from tune.results.state import SweepState
from tune.results.sweep_file import TrialRecord
from tune.trials.halving import due_trials

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class Job:
    record: TrialRecord
    until: int  # training completions
    is_contested: bool = False  # ASHA sees its evaluations, and may stop it at one


class Scheduler:
    def __init__(self, spec: SweepSpec, state: SweepState) -> None:
        self._spec, self._state = spec, state
        self._count = max(spec.count, len(state.searched))
        self._outcomes: dict[str, Outcome] = {}
        # ASHA starts anew with each command, and learns the cutoffs from the trials that have ended.
        self._to_replay = [record for record in state.searched if record.has_ended and self._uses_asha]

    def outcome(self, record: TrialRecord) -> Outcome:
        if record.name not in self._outcomes:
            self._outcomes[record.name] = updated_outcome(self._state.summary, record)
        return self._outcomes[record.name]

    def update(self, record: TrialRecord, outcome: Outcome) -> None:
        self._outcomes[record.name] = outcome

    def board(self, with_repeats: bool = True) -> Leaderboard:
        trials = [(record, self.outcome(record)) for record in self._state.trials]
        return Leaderboard.of_sweep(self._state.summary, trials, with_repeats)

    def work_left(self) -> int:
        """The most jobs that are likely to run at once from here on, which is 0 only if the sweep is finished."""
        spec, jobs = self._spec, self._search_jobs()
        searching = len(jobs) + self._count - len(self._state.searched)
        if not searching:
            return len(self._repeat_jobs())
        until = min((job.until for job in jobs), default=0)
        later = [rung.places for rung in spec.rungs if rung.at > until]
        return max(searching, *later, spec.tune.leaders * len(spec.tune.other_seeds(spec.base.trl.seed)))

    def take(self, busy: Collection[str]) -> Job | None:
        """Returns a job for a trial that is not `busy`, or None if all that is due is under way."""
        if self._to_replay:
            return Job(self._to_replay.pop(0), 0, is_contested=True)
        jobs = self._search_jobs()
        if all(job.record.name in busy for job in jobs) and len(self._state.searched) < self._count:
            self._add_suggestion()
            jobs = self._search_jobs()
        job = next((job for job in jobs or self._repeat_jobs() if job.record.name not in busy), None)
        if job and self._has_lost_its_checkpoint(job):
            new = self._state.replace(job.record)
            log.warning("%s has no checkpoint to go on from, so %s trains its values anew.", job.record.name, new.name)
            return self.take(busy)
        return job

    def settle(self) -> None:
        """Once nothing is due, no trial that is waiting will go on."""
        if not self.work_left():
            for record in self._state.trials:
                if not record.has_ended:
                    record.status = "stopped"

    @property
    def _uses_asha(self) -> bool:
        return self._spec.tune.early_stopping == "asha"

    def _search_jobs(self) -> list[Job]:
        spec, searched = self._spec, self._state.searched
        total = spec.budget.total
        if spec.tune.early_stopping != "halving":
            due = [r for r in searched if not r.has_ended or (r.status == "stopped" and not self._uses_asha)]
            return [Job(record, total, self._uses_asha) for record in due]
        rungs = spec.rungs if len(searched) >= self._count else spec.rungs[:1]
        due, until = due_trials(self._comparable(), rungs, spec.metric.sign)
        # A trial that was killed after its last evaluation has yet to write its model.
        unwritten = [r for r in searched if not r.has_ended and self.outcome(r).evaluated_at == total]
        return [*(Job(record, total) for record in unwritten), *(Job(record, until) for record in due)]

    def _repeat_jobs(self) -> list[Job]:
        """Leaders are chosen on their first seed alone, so that the repeats cannot change the choice."""
        spec = self._spec
        rows = self.board(with_repeats=False).rows if spec.tune.seeds != 1 else []
        leaders = [row.record for row in rows if row.rank and row.record.status == "completed"][: spec.tune.leaders]
        jobs = []
        for leader in leaders:
            for seed in spec.tune.other_seeds(spec.trial_config(leader.values).trl.seed):
                repeat = self._state.get_or_add(leader.values, seed, leader.name)
                if repeat.status != "completed" and not repeat.has_failed:
                    jobs.append(Job(repeat, spec.budget.total))
        return jobs

    def _add_suggestion(self) -> None:
        """Optuna learns from the first rung, which is the last one that every trial reaches."""
        from tune.trials.optuna_search import suggest

        spec, tried = self._spec, []
        for record, outcome in self._comparable():
            at = outcome.first_evaluation_from(spec.rungs[0].at)
            score = outcome.held_out.get(at) if at and not record.has_failed else None
            tried.append((record.values, score, record.has_failed))
        point = suggest(spec.space, spec.tune, self._count, tried)
        if point is None:
            self._count = len(self._state.searched)
        else:
            self._state.get_or_add(point)

    def _comparable(self) -> list[tuple[TrialRecord, Outcome]]:
        searched = self._state.searched
        outcomes = comparable_outcomes([self.outcome(record) for record in searched], self._spec.metric)
        return list(zip(searched, outcomes, strict=True))

    def _has_lost_its_checkpoint(self, job: Job) -> bool:
        """A trial that has never paused starts over in its own folder. One that has would pass for a finished run."""
        record, folder = job.record, open_run_folder(self._spec.folder / job.record.name)
        if not 0 < self.outcome(record).evaluated_at < job.until:
            return False
        return (record.status in ("paused", "stopped") or folder.model.exists()) and not folder.checkpoints()
