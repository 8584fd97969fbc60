"""The driver's side of an attempt: start its coordinator, and follow it to the end."""

import logging
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from actors.errors import RunError, StoppedError
from pipeline.cluster.connect import survey
from pipeline.cluster.hardware import misfit
from pipeline.driver.coordinator_runner import LocalCoordinator
from pipeline.driver.script_rewards import ScriptRewards
from pipeline.events import Asking, Callback, Control, Ended, Notice, Scoring, Trained
from pipeline.rollout.spec import RunSpec

log = logging.getLogger("grpo")

_POLL_S = 0.5
_END_WAIT_S = 30
_QUIET_S = 60  # without an event, before the cluster is looked at
_START_S = 900  # for a coordinator to import its libraries and fetch the rewards' files
_GRACE_S = 600  # for a lost node to be put back by hand


def new_host(spec: RunSpec) -> Any:
    return LocalCoordinator()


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
