"""Starting Ray and the learners while the driver is still importing its libraries.

The learners take longest to start: Ray, then Ray Train, then torch and TRL in each worker. None of that needs more than
the config, and no weights are loaded until the input has been checked.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module

from actors.learning.learners import Learners
from pipeline.cluster.connect import needs_private_ray, ray_cluster
from pipeline.cluster.plan import place_learners_on_cpus
from pipeline.config.schema import Config


@contextmanager
def starting_while_importing(config: Config, module: str) -> Iterator[Learners | None]:
    """Yields once `module` is imported, with the learners if they have been started.

    Nothing starts early on a shared cluster, where bad input must not hold GPUs that other jobs are waiting for.
    """
    with ExitStack() as stack:
        learners = None
        if module not in sys.modules and needs_private_ray():
            # Ray stays in this thread, because its processes end with the thread that started them.
            importing = stack.enter_context(ThreadPoolExecutor(1)).submit(import_module, module)
            hardware = stack.enter_context(ray_cluster())
            if not hardware.gpus:  # on GPUs, their number depends on the model
                with suppress(ValueError):  # the checks of the input find the same error, and explain it
                    learners = Learners(place_learners_on_cpus(config, hardware), config.trl.ddp_timeout)
                    stack.callback(learners.close)
            importing.result()
        yield learners
