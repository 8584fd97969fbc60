"""The Ray that a command starts for itself, on a machine as schedulers set it up."""

import json
import os
import subprocess
import sys

import psutil

from tests.commands import is_alive

PROGRAM = """
import json, os, sys, tempfile, unittest.mock
import psutil, ray
from pipeline.cluster.connect import private_ray

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

@ray.remote(num_cpus=0)
class Worker:
    def look(self):
        return os.getpid(), os.path.realpath(tempfile.gettempdir())

def shutdown_that_fails(shutdown=ray.shutdown, **options):
    shutdown(**options)
    raise ValueError("a process went missing")

with unittest.mock.patch("ray.shutdown", shutdown_that_fails), private_ray(gpus=0):
    worker = Worker.remote()
    pid, folder = ray.get(worker.look.remote())
    psutil.Process(pid).suspend()
    cores = ray.cluster_resources()["CPU"]
print(json.dumps([cores, folder, pid]))
"""


def test_it_follows_the_affinity_works_in_any_tmpdir_and_ends_even_frozen_workers_without_failing(tmp_path):
    (temporary := tmp_path / ("the scratch of job 1234567 " * 3).strip()).mkdir()
    variables = {name: value for name, value in os.environ.items() if name != "RAY_TMPDIR"} | {"TMPDIR": str(temporary)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cores, folder, pid = json.loads(done.stdout.splitlines()[-1])
    assert (cores, folder) == (1, str(temporary))
    assert list(temporary.glob("ray/session_2*/logs"))
    assert not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid))
