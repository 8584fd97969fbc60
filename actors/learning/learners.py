"""All the learners of a run, seen as one."""

import asyncio
import copy
import math
import pickle
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import ray

from actors.errors import LostError, RunError
from actors.learning.actor import LearnerGroup
from actors.learning.commands import Assign, Command, Done, Release, Reply, Save, SendWeights, Sent, Train
from actors.runtime.deadline import within
from actors.runtime.driver_files import on_node, this_node
from actors.runtime.placement import Placement
from actors.types import Batch, Metrics

T = TypeVar("T")
GpuTurn = Callable[[], AbstractAsyncContextManager[None]]

_STOP_WAIT_S = 10
_HURRIED_S = 30
_HURRIED_FACTOR = 10  # times the longest silence so far
_RAY_TRAIN_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(30 * 86_400),  # the driver keeps the deadline
}
# oneDNN, and torch above it, keep a kernel for each shape of micro-batch. A thousand of those fragment the heap.
_FEW_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


@dataclass
class _Shared:
    """What all the runs on one set of learners have in common."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    commands: dict[asyncio.Task[Any], int] = field(default_factory=dict)  # those under way, and the trial of each
    saves: int = 0
    trials: int = 0
    failure: RunError | None = None  # after which the ranks take no more commands


class Learners:
    """Each method sends one command to every rank and waits for it. Commands take turns.

    A command goes on to its end even if its caller is cancelled, so that no later one is given its replies.
    """

    def __init__(self, placement: Placement, ddp_timeout: int) -> None:
        """Starts the processes, which belong to no run until `assign`."""
        self._count = placement.count
        self._group = start_group(placement, ddp_timeout)
        self._shared = _Shared()
        self._trial = self._last_save = 0
        self._timeouts = {"timeout_s": math.inf, "start_timeout_s": math.inf}
        self._with_gpu: GpuTurn = nullcontext

    @property
    def have_failed(self) -> bool:
        return self._shared.failure is not None

    @contextmanager
    def for_trial(self) -> Iterator["Learners"]:
        """The same processes, for one of several runs that take turns on them. They forget the run afterwards."""
        learners = copy.copy(self)
        learners._trial = self._shared.trials = self._shared.trials + 1
        try:
            yield learners
        finally:
            learners._in_background(learners._release())

    async def placed(self) -> None:
        await _answer(self._group.placed.remote())

    async def assign(self, assignment: Assign, with_gpu: GpuTurn | None = None) -> None:
        """If a generator shares their GPU, the learners load and train only within `with_gpu`."""
        self._timeouts = {"timeout_s": assignment.spec.timeout_s, "start_timeout_s": assignment.spec.start_timeout_s}
        self._longest_silence_s = 0.0
        self._with_gpu = with_gpu or nullcontext
        await self._run(replace(assignment, frees_cache=bool(with_gpu)), "start_timeout_s")

    async def train(self, batch: Batch) -> list[Metrics]:
        """Returns the metrics of each optimiser step."""
        pickled = ray.put(pickle.dumps(batch))  # Ray's own pickler would run Python code for each object
        return await self._run(Train(pickled), "timeout_s")

    async def send_weights(self, sender: Callable[[Any], Iterator[T]]) -> AsyncIterator[T]:
        """Call `sender` with the `Learner` on every rank, and pass on what it yields on rank 0."""
        replies: asyncio.Queue[Sent | None] = asyncio.Queue()
        sending = self._in_background(self._exchange(SendWeights(sender), "timeout_s", replies.put_nowait))
        sending.add_done_callback(lambda _: replies.put_nowait(None))
        while reply := await replies.get():
            yield reply.item
        await sending

    async def save(self) -> None:
        """Returns once the ranks have copied their state. They write it in the background."""
        self._last_save = self._shared.saves = self._shared.saves + 1
        await self._run(Save(self._last_save), "start_timeout_s")

    async def written(self) -> None:
        """Waits until the files of the last `save` are stored. Other commands may run meanwhile."""
        seconds = self._timeouts["start_timeout_s"]
        try:
            error = await within(_answer(self._group.written.remote(self._last_save)), lambda: seconds)
        except TimeoutError:
            error = LostError(f"a checkpoint was not written within {seconds:g} s (learners.start_timeout_s)")
            self._shared.failure = error
        if error:
            raise error

    def hurry(self) -> None:
        """Somebody is waiting for the run to stop, so a learner that hangs gets little more time than it has needed."""
        limit = max(_HURRIED_S, _HURRIED_FACTOR * self._longest_silence_s)
        self._timeouts["timeout_s"] = min(self._timeouts["timeout_s"], limit)

    def close(self) -> None:
        for command in self._shared.commands:
            command.cancel()
        ray.wait([self._group.stop.remote()], timeout=_STOP_WAIT_S)
        ray.kill(self._group)

    async def _release(self) -> None:
        mine = {task for task, trial in self._shared.commands.items() if trial == self._trial}
        if earlier := mine - {asyncio.current_task()}:
            await asyncio.wait(earlier)
        await self._exchange(Release(), "start_timeout_s")

    async def _run(self, command: Command, timeout: str) -> Any:
        return await asyncio.shield(self._in_background(self._exchange(command, timeout)))

    def _in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._shared.commands[task] = self._trial
        task.add_done_callback(self._shared.commands.pop)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # its caller may have gone
        return task

    async def _exchange(self, command: Command, timeout: str, on_sent: Callable[[Sent], None] | None = None) -> Any:
        shared = self._shared
        async with self._with_gpu() if isinstance(command, Assign | Train) else nullcontext(), shared.turn:
            if shared.failure:  # which may be another trial's fault, and so is worth a restart
                cause = str(shared.failure).partition("\n")[0]
                raise LostError(f"the learners have ended ({cause.rstrip('.')})")
            self._group.deliver.remote([replace(command, trial=self._trial)] * self._count)
            try:
                while not isinstance(reply := await self._next_reply(timeout), Done):
                    if on_sent and isinstance(reply, Sent):
                        on_sent(reply)
            except RunError as error:
                shared.failure = error
                raise
        if reply.error:
            raise reply.error
        return reply.result

    async def _next_reply(self, timeout: str) -> Reply:
        """`timeout` names the setting that limits the wait. Loading and saving may take far longer than a pass."""
        began = time.monotonic()
        try:
            reply = await within(_answer(self._group.receive.remote()), lambda: self._timeouts[timeout])
        except TimeoutError:
            seconds = self._timeouts[timeout]
            raise LostError(f"the learners made no progress for {seconds:g} s (learners.{timeout})") from None
        if isinstance(reply, RunError):
            raise reply
        if timeout == "timeout_s":
            self._longest_silence_s = max(self._longest_silence_s, time.monotonic() - began)
        return reply


def start_group(placement: Placement, ddp_timeout: int) -> Any:
    variables = placement.env_vars(_RAY_TRAIN_SETTINGS | _FEW_KERNELS)  # Ray Train's workers inherit them
    variables["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address  # Ray Train's cleaner would otherwise guess
    options = {"num_cpus": 0, "runtime_env": {"env_vars": variables}, **on_node(this_node())}
    group = ray.remote(LearnerGroup).options(**options).remote(placement.count)
    group.run.remote(placement, ddp_timeout)
    return group


async def _answer(call: ray.ObjectRef) -> Any:
    try:
        return await call
    except ray.exceptions.RayError as error:
        raise LostError(f"the learners' Ray Train run was lost ({type(error).__name__})") from None
