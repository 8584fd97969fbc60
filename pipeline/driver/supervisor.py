"""The driver's side of an attempt: start its coordinator, and follow it to the end."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from actors.errors import LostError, RunError, StoppedError, summary
from actors.runtime.placement import cannot_start
from pipeline.cluster.connect import survey
from pipeline.cluster.hardware import misfit
from pipeline.driver.coordinator_runner import CoordinatorActor, LocalCoordinator
from pipeline.driver.script_rewards import Answer, ScriptRewards
from pipeline.events import Asking, Callback, Control, Ended, Event, Notice, Scoring, Trained
from pipeline.rollout.spec import RunSpec

log = logging.getLogger("grpo")

_POLL_S = 0.5
_END_WAIT_S = 30
_QUIET_S = 60  # without an event, before the cluster is looked at
_START_S = 900  # for a coordinator to import its libraries and fetch the rewards' files
_GRACE_S = 600  # for a lost node to be put back by hand


def new_host(spec: RunSpec) -> Any:
    return LocalCoordinator() if spec.plan.hardware.is_own else RemoteCoordinator()


def supervise(host: Any, spec: RunSpec, watchers: Sequence[Callback], stop: threading.Event) -> None:
    """Raises what the attempt ended with."""
    orders, is_stopping = Control(), False
    has_trained, quiet_since, short_for_s = False, time.monotonic(), 0
    is_fixed = not spec.plan.hardware.is_own and spec.plan.hardware.most_gpus is None
    script = ScriptRewards(spec.reward_spec.rewards)
    try:
        host.begin(spec)
        while True:
            if stop.is_set() and not is_stopping:
                if not has_trained:
                    raise StoppedError("Stopped, with nothing new to save. The same command resumes the run.")
                log.info("Saving a checkpoint, and then stopping. Ctrl-C now stops at once, without it.")
                host.ask_to_stop()
                is_stopping = True
            for event in host.events():
                if isinstance(event, Notice):
                    log.log(event.level, "%s", event.text)
                elif isinstance(event, Ended):
                    if event.error:
                        raise event.error
                    return
                elif isinstance(event, Asking):
                    host.order(orders)
                    orders = Control()
                elif isinstance(event, Scoring):
                    script.score(event.reward, event.call, partial(host.answer, event.number))
                else:
                    for watch in watchers:
                        orders |= watch(event) or Control()
                    has_trained, quiet_since, short_for_s = (
                        has_trained or isinstance(event, Trained),
                        time.monotonic(),
                        0,
                    )
            if is_fixed and time.monotonic() - quiet_since > _QUIET_S:
                quiet_since, short_for_s = (
                    time.monotonic(),
                    short_for_s + _QUIET_S if _has_shrunk(spec, short_for_s) else 0,
                )
    finally:
        script.close()
        host.end()


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, and so does SIGTERM, which `ray job stop`, Kubernetes and Slurm send.

    A stop that Ctrl-C asked for ends in KeyboardInterrupt, as a caller expects.
    """
    stop, was_interrupted = threading.Event(), False

    def interrupt(*_: object) -> None:
        nonlocal was_interrupted
        if stop.is_set():
            raise KeyboardInterrupt
        was_interrupted = True
        stop.set()

    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    before = {signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: stop.set())}
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # or the caller ignores or handles it
        before[signal.SIGINT] = signal.signal(signal.SIGINT, interrupt)
    try:
        yield stop
    except StoppedError as error:
        if was_interrupted:
            raise KeyboardInterrupt(str(error)) from None
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _has_shrunk(spec: RunSpec, for_s: float) -> bool:
    if problem := misfit(spec.plan.roles, survey().possible):
        message = f"the cluster has shrunk, and has no autoscaler to mend that. This run needs {problem}"
        if for_s >= _GRACE_S:
            raise RunError(f"{message}. Add a node, and the same command resumes the run.")
        log.warning("Waiting for a node: %s.", message)
    return bool(problem)


class RemoteCoordinator:
    """A `CoordinatorActor`, with the methods of a `LocalCoordinator`."""

    def begin(self, spec: RunSpec) -> None:
        place, reward_spec = spec.plan.coordinator, spec.reward_spec
        self._actor = ray.remote(CoordinatorActor).options(num_cpus=place.cpus, **place.nodes()).remote()
        self._placed, self._waiting_for = self._actor.__ray_ready__.remote(), (place, time.monotonic() + 15)
        self._silent_s, self._timeout_s = 0.0, spec.plan.recovery.timeout_s
        self._limit_s = max(self._timeout_s, _START_S)
        search_path = [*reward_spec.search_path, *filter(None, sys.path)]
        self._call = self._actor.unpack_and_begin.remote(cloudpickle.dumps(spec), reward_spec.driver_files, search_path)

    def events(self) -> list[Event]:
        self._call = self._call or self._actor.events.remote()  # only now, or orders would queue behind it
        try:
            events = ray.get(self._call, timeout=_POLL_S)
        except GetTimeoutError:
            place, due = self._waiting_for
            if ray.wait([self._placed], timeout=0)[0]:
                self._silent_s += _POLL_S
                if self._silent_s >= self._limit_s:
                    silence = f"{self._limit_s:g} s (coordinator.timeout_s)"
                    raise LostError(f"the coordinator did not answer for {silence}") from None
            elif time.monotonic() > due:
                log.info("Waiting for the cluster to provide the coordinator: %s.", place)
                self._waiting_for = (place, due + _QUIET_S)
            return []
        except RayTaskError as error:
            raise RunError(f"the coordinator cannot start: {summary(error.cause)}") from None
        except RayError as error:
            if cause := cannot_start(error):
                raise RunError(f"the coordinator cannot start: {cause}") from None
            raise LostError("the coordinator's process or node died") from None
        self._call, self._silent_s, self._limit_s = None, 0.0, self._timeout_s
        return events or []

    def order(self, orders: Control) -> None:
        self._actor.order.remote(orders)

    def answer(self, number: int, answer: Answer) -> None:
        self._actor.answer.remote(number, answer)

    def ask_to_stop(self) -> None:
        self._actor.ask_to_stop.remote()
        self._limit_s = self._timeout_s = min(self._timeout_s, _QUIET_S)

    def end(self) -> None:
        if actor := getattr(self, "_actor", None):
            with suppress(RayError):
                if ray.wait([self._placed], timeout=0)[0]:
                    ray.get(actor.end.remote(), timeout=_END_WAIT_S)
            ray.kill(actor)
