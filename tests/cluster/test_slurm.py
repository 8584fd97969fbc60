"""examples/slurm.sbatch on one node. Slurm's two commands are stand-ins, and so is its signal to every process."""

import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.clusters import ray_cluster, wait_until
from tests.projects import read_lines

pytestmark = [pytest.mark.cluster, pytest.mark.long]

STAND_INS = {
    "scontrol": "echo 127.0.0.1",
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; SLURM_PROCID=0 exec "$@"',
}
JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node", "SLURM_JOB_NUM_NODES": "1", "SLURM_CPUS_ON_NODE": "2"}


def test_a_job_saves_when_every_process_gets_sigterm(project):
    for name, text in STAND_INS.items():
        (project / name).write_text(f"#!/bin/bash\n{text}\n")  # dash would drop exported functions
        (project / name).chmod(0o755)
    script, log = Path(__file__).parents[2] / "examples/slurm.sbatch", project / "slurm.out"

    def processes():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("SLURM_SUBMIT_DIR") == str(project):
                    yield process

    with ray_cluster(project) as unstarted, log.open("w") as output:  # for its precautions
        variables = unstarted.environment | JOB | {"SLURM_SUBMIT_DIR": str(project), "SPT_NOENV": "1"}
        variables["PATH"] = f"{project}:{variables['PATH']}"
        command = ["bash", script, "config.yaml", "trl.max_steps=400"]
        job = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
        try:
            wait_until(lambda: "step 2/" in log.read_text() or job.poll() is not None, log.read_text)
            signalled = list(processes())
            assert any("RayTrainWorker" in " ".join(process.cmdline()) for process in signalled), log.read_text()
            for process in signalled:
                with suppress(psutil.Error):
                    process.terminate()
            wait_until(lambda: not [each for each in processes() if "grpo train" in " ".join(each.cmdline())])
        finally:
            for process in processes():
                with suppress(psutil.Error):
                    process.kill()
            job.wait()
    step = read_lines(project / "run/metrics.jsonl")[-1]["step"]
    assert f"Step {step} is saved" in log.read_text()
    assert (project / f"run/checkpoints/checkpoint-{step}/cursor.json").exists()
