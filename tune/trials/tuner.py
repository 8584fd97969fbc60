"""The bridge to Ray Tune, which runs each job as one of its trials, limits how many run at once, and applies ASHA."""

import logging
import math
import os
import queue
import warnings
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import ray
from ray import tune as ray_tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from actors.errors import RunError, summary
from actors.runtime.driver_files import on_node, this_node
from actors.runtime.scratch import scratch_folder
from tune.definition.spec import SweepSpec
from tune.trials import trainable

_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner at any verbosity.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),  # A sweep resumes from its own folder instead.
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": str(10**9),
}


class TuneTrial:
    """A job's side of one of Ray Tune's trials."""

    def __init__(self, trial_id: str, results: Any) -> None:
        self._id, self._results = trial_id, results
        self.decisions: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_lost = False

    def goes_on(self, completions: int, score: float | None) -> bool:
        """Reports an evaluation, and waits for ASHA's decision."""
        self._results.put.remote(self._id, {"completions": completions, "score": math.nan if score is None else score})
        return self._is_lost or self.decisions.get()

    def lose(self) -> None:
        """Ray Tune will decide nothing more. Its trial held no state, so the job loses nothing, and goes on."""
        self._is_lost = True
        self.decisions.put(True)

    def end(self) -> None:
        self._results.put.remote(self._id, {"completions": 0, "score": math.nan, "done": True})


class _JobSearcher(Searcher):
    """Ray Tune asks it for a trial whenever there is room for one, and tells it what the scheduler has decided."""

    def __init__(self, start: Callable[[TuneTrial], bool], is_over: Callable[[], bool], results: Any) -> None:
        super().__init__("score", "max")
        self._start, self._is_over, self._results = start, is_over, results
        self.live: dict[str, TuneTrial] = {}

    def suggest(self, trial_id: str) -> Any:
        trial = TuneTrial(trial_id, self._results)
        if not self._start(trial):
            return self.FINISHED if self._is_over() else None
        self.live[trial_id] = trial
        return {"id": trial_id}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.live[trial_id].decisions.put(True)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        trial = self.live.pop(trial_id)
        if error:
            trial.lose()
        else:
            trial.decisions.put(False)

    def __getstate__(self) -> dict[str, Any]:
        """Ray Tune stores its searcher, but a sweep resumes from its own folder."""
        return {}


def run_tuner(spec: SweepSpec, at_once: int, start: Callable[[TuneTrial], bool], is_over: Callable[[], bool]) -> None:
    """Calls `start`, which says whether it has started a job, until `is_over`."""
    ray.cloudpickle.register_pickle_by_value(trainable)
    results = ray.remote(trainable.Results).options(num_cpus=0, **on_node(this_node())).remote()
    searcher = _JobSearcher(start, is_over, results)
    try:
        _fit(searcher, _asha(spec), at_once, results)
    except Exception as error:
        raise RunError(f"Ray Tune failed: {summary(error.__cause__ or error)}.") from None
    finally:
        for trial in searcher.live.values():
            trial.lose()
        ray.kill(results)


def _asha(spec: SweepSpec) -> Any:
    tune, budget = spec.tune, spec.budget
    first = tune.min_evaluations * budget.interval
    if tune.early_stopping != "asha" or first >= budget.total:
        return None
    return ASHAScheduler("completions", "score", tune.mode, budget.total, first, tune.reduction_factor)


def _fit(searcher: Searcher, scheduler: Any, at_once: int, results: Any) -> None:
    # A trainable takes no CPU, so it always fits. It runs on the driver's node, where Tune's storage folder is.
    resources = ray_tune.PlacementGroupFactory([{"memory": 1}], bundle_label_selector=[{"ray.io/node-id": this_node()}])
    attributes = {"results": results, "default_resource_request": lambda *_: resources}
    with scratch_folder() as storage, patch.dict(os.environ, _TUNE_ENVIRONMENT):
        logging.getLogger("ray.tune").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"ray\.tune")
        ray_tune.Tuner(
            type("GrpoTrial", (trainable.GrpoTrial,), attributes),
            tune_config=ray_tune.TuneConfig(
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=ray_tune.RunConfig(
                name=storage.name,
                storage_path=str(storage),
                checkpoint_config=ray_tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
