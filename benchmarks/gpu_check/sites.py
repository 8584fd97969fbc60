"""Where the checks run: on this machine, or on the cluster that this job was submitted to."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil
import ray

from actors.runtime.storage import StoragePath, locate
from pipeline.cluster.connect import ray_cluster
from pipeline.config.ray_job import OUTPUT_ROOT, in_working_copy

_LIMIT_S = 900  # for one command, which may have to wait for a new node
_FALLBACK = re.compile(r"warning: .*(failed its check|could not be streamed).*", re.IGNORECASE)


class CheckFailedError(Exception):
    pass


class SkippedError(Exception):
    pass


@dataclass(frozen=True)
class Site:
    gpus: int
    gpus_on_one_node: int
    has_vllm: bool
    is_job: bool
    rehearsal: bool
    shapes: str  # of the random model, in the checks that are about size
    scratch: Path  # on this node
    output: StoragePath | None  # which every node can write to

    @property
    def engine(self) -> str:
        return "vllm" if self.has_vllm else "transformers"

    def need_vllm(self) -> None:
        if not self.has_vllm:
            raise SkippedError("vLLM is not installed")

    def on_gpus(self, count: int, work: Callable[[Path, dict[str, str]], str]) -> str:
        """Calls `work` on a node with that many GPUs, with a folder and an environment for commands there."""
        if not self.is_job:
            return _apart(work, 0 if self.rehearsal else count)
        task = ray.remote(num_cpus=0, num_gpus=min(count, self.gpus_on_one_node), max_retries=0)(_apart)
        return ray.get(task.remote(work, 0 if self.rehearsal else count))


def _apart(work: Callable[[Path, dict[str, str]], str], gpus: int) -> str:
    """A Ray that a command starts has nothing to do with the one that this may be a task of."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "OMP_"))}
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # short, for Unix sockets
        environment |= {
            "CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:gpus]),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")])),  # this clone
            "RAY_TMPDIR": folder,
            "VLLM_NO_USAGE_STATS": "1",
        }
        return work(Path(folder), environment)


def python(arguments: Sequence[object], environment: Mapping[str, str], limit_s: float = _LIMIT_S) -> str:
    """Returns the last line of stdout. All the output goes to stderr. A run that left a fast path has failed."""
    words = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        with psutil.Popen(words, env=environment, stdout=output, stderr=errors) as process:
            try:
                code = process.wait(limit_s)
            except psutil.TimeoutExpired:
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.Error):
                        each.kill()
                code = None
        output.seek(0)
        errors.seek(0)
        print(said := errors.read(), text := output.read(), sep="", end="", file=sys.stderr, flush=True)
    last = text.strip().rpartition("\n")[2]
    if code is None:
        raise CheckFailedError(f"no end within {limit_s:g} s")
    if code:
        raise CheckFailedError(f"exit status {code}; see its output above. {last:.120}".strip())
    if notice := _FALLBACK.search(said + text):
        raise CheckFailedError(notice[0])
    return last


@contextmanager
def open_site(scratch: Path, rehearsal: bool, shapes: str) -> Iterator[Site]:
    has_vllm = importlib.util.find_spec("vllm") is not None

    def checked(gpus: int, on_one_node: int, is_job: bool, output: StoragePath | None) -> Site:
        if not gpus and not rehearsal:
            lack = "the cluster has no GPU" if is_job else "torch sees no GPU on this machine"
            _refuse(f"{lack}, so nothing was checked. To try the checks themselves on the CPU, add --rehearse.")
        return Site(gpus, on_one_node, has_vllm, is_job, rehearsal, shapes, scratch, output)

    if in_working_copy(os.getcwd()) is None:
        os.environ["RAY_ADDRESS"] = "local"
        if rehearsal:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"]
        gpus = int(subprocess.run(count, check=True, stdout=subprocess.PIPE).stdout)
        yield checked(gpus, gpus, False, scratch)
        return
    with ray_cluster() as hardware:
        output: StoragePath | None = scratch if len(hardware.nodes) == 1 else None
        if root := os.environ.get(OUTPUT_ROOT):
            output = locate(root) / f"gpu-check-{time.strftime('%Y%m%d-%H%M%S')}"
        yield checked(hardware.gpus, max(node.gpus for node in hardware.nodes), True, output)


def _refuse(why: str) -> NoReturn:
    print(f"error: {why}", file=sys.stderr)
    sys.exit(2)
