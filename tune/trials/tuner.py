"""Runs Ray Tune, which decides which trial comes next and which trials stop early."""

import logging
import math
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import ray
from ray import tune as ray_tune
from ray.tune.schedulers import ASHAScheduler

from actors.errors import RunError, summary
from actors.runtime.driver_files import on_node, this_node
from actors.runtime.scratch import scratch_folder
from tune.definition.config import TuneConfig
from tune.trials import trainable

_POLL_S = 0.2
_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner at any verbosity.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),  # A sweep resumes from its own folder instead.
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": str(10**9),
}


@dataclass(frozen=True)
class SearchPlan:
    """Either `names` lists the trials, or `searcher` suggests `count` points."""

    at_once: int
    scheduler: Any = None
    names: Sequence[str] = ()
    searcher: Any = None
    count: int = 1


def asha_scheduler(tune: TuneConfig, evaluations: int) -> Any:
    if tune.early_stopping == "none" or tune.min_evaluations >= evaluations:
        return None
    return ASHAScheduler("evaluation", "score", tune.mode, evaluations, tune.min_evaluations, tune.reduction_factor)


class _StopWhenClosing(ray_tune.Stopper):
    _is_closing = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._is_closing |= result["closing"]
        return False

    def stop_all(self) -> bool:
        return self._is_closing


def run_search(
    search: SearchPlan, trial_of: Callable[[dict[str, Any]], Any], closing: threading.Event, tick: Callable[[], None]
) -> None:
    """Answers Ray Tune's questions until it ends, which it does soon after `closing` is set. Polls `tick`."""
    ray.cloudpickle.register_pickle_by_value(trainable)
    mailbox = ray.remote(trainable.Mailbox).options(num_cpus=0, **on_node(this_node())).remote()
    ended: Future[None] = Future()

    def answer(ticket: int, kind: str, about: Any) -> None:
        reply = {"score": math.nan, "evaluation": 0, "done": True}
        try:
            if kind == "stop":
                trial_of(about).stop()
            elif kind == "close":
                closing.set()
            else:
                reply = trial_of(about[0]).result(about[1])
        except Exception as error:
            failures.append(error)
            closing.set()
        mailbox.answer.remote(ticket, reply | {"closing": closing.is_set()})

    def fit() -> None:
        try:
            _fit(search, mailbox)
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    failures: list[BaseException] = []
    threading.Thread(target=fit, daemon=True).start()
    question = mailbox.question.remote()
    try:
        while not ended.done():
            try:
                if ray.wait([question], timeout=_POLL_S)[0]:
                    asked, question = ray.get(question), mailbox.question.remote()
                    threading.Thread(target=answer, args=asked, daemon=True).start()
                tick()
            except BaseException as error:  # On the first Ctrl-C too, the trials save before it is raised.
                is_second = closing.is_set() and isinstance(error, KeyboardInterrupt)
                if is_second or isinstance(error, ray.exceptions.RayError):
                    raise
                failures.append(error)
                closing.set()
    except ray.exceptions.RayError as error:
        raise RunError(f"the sweep lost touch with Ray Tune ({summary(error)}). The same command resumes it.") from None
    finally:
        ray.kill(mailbox)
    if failures:
        raise failures[0]
    if cause := ended.exception():
        raise RunError(f"Ray Tune failed: {summary(cause)}. The same command resumes the sweep.")


def _fit(search: SearchPlan, mailbox: Any) -> None:
    # A trainable takes no CPU, so it always fits. It runs on the driver's node, where Tune's storage folder is.
    resources = ray_tune.PlacementGroupFactory([{"memory": 1}], bundle_label_selector=[{"ray.io/node-id": this_node()}])
    attributes = {"mailbox": mailbox, "default_resource_request": lambda *_: resources}
    kind = type("GrpoTrial", (trainable.GrpoTrial,), attributes)
    with scratch_folder() as storage, patch.dict(os.environ, _TUNE_ENVIRONMENT):
        logging.getLogger("ray.tune").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"ray\.tune")
        results = ray_tune.Tuner(
            kind,
            param_space={"name": ray_tune.grid_search(list(search.names))} if search.names else None,
            tune_config=ray_tune.TuneConfig(
                search_alg=search.searcher,
                scheduler=search.scheduler,
                num_samples=search.count,
                max_concurrent_trials=search.at_once,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=ray_tune.RunConfig(
                name=storage.name,
                storage_path=str(storage),
                stop=_StopWhenClosing(),
                callbacks=[trainable.TrialEndCallback(mailbox)],
                failure_config=ray_tune.FailureConfig(max_failures=3),
                checkpoint_config=ray_tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
    if results.errors:
        raise results.errors[0]
