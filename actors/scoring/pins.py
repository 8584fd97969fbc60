"""The one worker of each reward whose attributes change in a call."""

import logging
from collections.abc import Sequence

from actors.scoring.handle import Worker

log = logging.getLogger("grpo")


class Pins:
    def __init__(self, names: Sequence[str | None]) -> None:
        self._names = names
        self._workers: dict[int, Worker] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._workers

    @property
    def workers(self) -> set[Worker]:
        return {worker for worker in self._workers.values() if not worker.ended_because}

    def worker_of(self, index: int) -> Worker | None:
        """None too if that worker has ended, and no other has been seen to change the reward since."""
        worker = self._workers.get(index)
        return None if worker is None or worker.ended_because else worker

    def changed_in(self, index: int, worker: Worker) -> None:
        if self.worker_of(index):
            return
        if earlier := self._workers.get(index):
            log.warning(
                "Reward %r starts again from its first attributes: %s. With stateful: true, they would be kept.",
                *(self._names[index], earlier.ended_because),
            )
        else:
            log.warning(
                "Reward %r changes its own attributes, so it runs on one worker. Set stateful: true to have them "
                "saved with the run, or stateful: false if each worker may have its own, as for a cache.",
                self._names[index],
            )
        self._workers[index] = worker
