"""The driver's side of an attempt: run it in the background, and handle its messages until it ends."""

import logging
import queue
import signal
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from actors.errors import InputError, RunError, StoppedError, summary
from pipeline.cluster.connect import survey
from pipeline.cluster.hardware import misfit
from pipeline.cluster.plan import Plan
from pipeline.driver.event_loop import Background, LoopThread
from pipeline.driver.script_rewards import ScriptRewards
from pipeline.driver.script_tools import ScriptTools
from pipeline.events import (
    Callback,
    Control,
    ControlRequest,
    DriverChannel,
    ScriptRewardCall,
    ScriptToolCall,
    StreamRead,
    Trained,
)
from pipeline.inputs.stream import PromptStream
from pipeline.rollout.spec import RunSpec

log = logging.getLogger("grpo")

Attempt = Callable[[RunSpec, DriverChannel], Coroutine[Any, Any, None]]

_POLL_S = 0.2
_QUIET_S = 60  # without an event, before the driver looks whether the cluster has shrunk
_GRACE_S = 600  # for someone to put a lost node back


def supervise(
    attempt: Attempt,
    spec: RunSpec,
    callbacks: Sequence[Callback] = (),
    waits_for_callbacks: bool = False,
    stop: threading.Event | None = None,
    thread: LoopThread | None = None,
) -> None:
    """Raises the error that the attempt ended with. It runs in `thread` if that is given, or else in a new one."""
    with ExitStack() as stack:
        thread = thread or stack.enter_context(closing(LoopThread()))
        channel = DriverChannel(thread.loop, waits_for_callbacks)
        running = Background(thread, attempt(spec, channel))
        stack.callback(running.end)
        running.outcome.add_done_callback(lambda _: channel.close())
        script_rewards = stack.enter_context(closing(ScriptRewards(spec.reward_spec.rewards)))
        script_tools = stack.enter_context(closing(ScriptTools(spec.prepared.config)))
        cluster = _ShrinkWatch(spec.plan)
        control = Control()
        has_trained = is_stopping = False
        while True:
            if stop and stop.is_set() and not is_stopping:
                if not has_trained:
                    raise StoppedError("Stopped, with nothing new to save. The same command resumes the run.")
                log.info("Saving a checkpoint, and then stopping. Ctrl-C now stops at once, without it.")
                thread.call(lambda: channel.stop.set_result(None))
                is_stopping = True
            try:
                message = channel.receive(_POLL_S)
            except queue.Empty:
                cluster.check()
                continue
            match message:
                case None:
                    break
                case ControlRequest(answer):
                    if answer.set_running_or_notify_cancel():
                        answer.set_result(control)
                    control = Control()
                case ScriptRewardCall():
                    script_rewards.score(message)
                case ScriptToolCall():
                    script_tools.start(message)
                case StreamRead():
                    _read_stream(spec, message)
                case event:
                    for callback in callbacks:
                        control |= callback(event) or Control()
                    has_trained |= isinstance(event, Trained)
                    cluster.reset()
        if error := as_run_error(running.outcome.exception()):
            raise error


def _read_stream(spec: RunSpec, request: StreamRead) -> None:
    """A bad row fails the attempt, which saves its steps first."""
    assert isinstance(spec.prepared.train, PromptStream)
    if request.answer.set_running_or_notify_cancel():
        try:
            spec.prepared.train.read_to(request.count)
            request.answer.set_result(None)
        except InputError as error:
            request.answer.set_exception(RunError(str(error)))


def as_run_error(error: BaseException | None) -> RunError | None:
    """The first error of a task group, in the form that the user sees."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error is None or isinstance(error, RunError):
        return error
    return RunError(f"the coordinator failed: {summary(error)}\n{''.join(traceback.format_exception(error))}")


class _ShrinkWatch:
    """Ray waits for ever for a lost node. Without an autoscaler, nothing will replace it, so the run has to give up."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._is_fixed = not plan.hardware.is_own and plan.hardware.most_gpus is None
        self.reset()

    def reset(self) -> None:
        self._checked_at = time.monotonic()
        self._too_small_for_s = 0

    def check(self) -> None:
        if not self._is_fixed or time.monotonic() - self._checked_at < _QUIET_S:
            return
        problem = misfit(self._plan.roles, survey().nodes)
        if not problem:
            return self.reset()
        message = f"the cluster has shrunk, and has no autoscaler to mend that. This run needs {problem}"
        if self._too_small_for_s >= _GRACE_S:
            raise RunError(f"{message}. Add a node, and the same command resumes the run.")
        log.warning("Waiting for a node: %s.", message)
        self._checked_at = time.monotonic()
        self._too_small_for_s += _QUIET_S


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
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # otherwise the caller ignores or handles it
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
