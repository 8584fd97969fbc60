"""Train a tiny model for 500 steps, and compare what the run holds near the end with what it held at step 100.

    python benchmarks/soak.py [--kills] [--seed N]

With --kills, a generator, a reward worker or the learner is killed every 50 steps. A reward
holds the run still for each measurement. The last line is JSON. Memory is PSS, so this needs Linux.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

sys.path.insert(0, str(Path(__file__).parents[1]))
from pipeline.cluster.connect import private_ray
from tests.commands import titled
from tests.projects import read_lines, write_project
from tests.tiny import save_model

STEPS, MEASURED = 500, (100, 499)
VICTIMS = ("ray::Generator", "ray::RewardWorker", "ray::RayTrainWorker")
REWARD = """
import pathlib, time

def letters(completions, trainer_state):
    while (pause := pathlib.Path(__file__).with_name(f"pause-{trainer_state.global_step}")).exists():
        pause.with_suffix(".reached").touch()
        time.sleep(0.1)
    return [sum(map(str.isalpha, completion[0]["content"])) % 3 for completion in completions]
"""


def measure(temporary: Path) -> dict[str, float]:
    time.sleep(5)  # for Ray to report, and to let go of what is no longer referred to
    processes = [p for p in psutil.Process().children(recursive=True) if p.status() != psutil.STATUS_ZOMBIE]
    store = get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats
    return {
        "memory_mb": sum(process.memory_full_info().pss for process in processes) / 1e6,
        "object_store_mb": store.object_store_bytes_used / 1e6,
        "open_files": sum(process.num_fds() for process in processes),
        "adapter_files": len(list(temporary.rglob("adapter_model.safetensors"))),
    }


def main(kills: bool, seed: int) -> None:
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as temporary:
        folder, chance, figures, killed = Path(name), random.Random(seed), {}, []
        write_project(folder, save_model(folder / "model"), lora={"r": 32, "target_modules": "all-linear"})
        (folder / "mine.py").write_text(REWARD)
        stops = sorted([*MEASURED, *(range(25, STEPS, 50) if kills else ())])
        for step in stops:
            (folder / f"pause-{step}").touch()
        os.environ.setdefault("RAY_TMPDIR", tempfile.gettempdir())
        os.environ |= {"TMPDIR": temporary, "OMP_NUM_THREADS": "1"}  # a second thread only slows so small a model
        with private_ray(gpus=0):  # the run joins it, as it would a cluster
            settings = [f"trl.max_steps={STEPS}", "trl.save_steps=10", "trl.save_total_limit=2", "trl.logging_steps=50"]
            settings += ["trl.learning_rate=1e-4", "reward_pool.max_workers=2"]
            address = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
            command = [sys.executable, "-m", "pipeline", "train", "config.yaml", *settings]
            run = subprocess.Popen(command, cwd=folder, env=os.environ | address, stdout=sys.stderr)
            for step in stops:
                while not (folder / f"pause-{step}.reached").exists():
                    if run.poll() is not None:
                        sys.exit("the run failed")
                    time.sleep(0.1)
                if step in MEASURED:
                    figures[step] = measure(Path(temporary))
                (folder / f"pause-{step}").unlink()
                if step not in MEASURED:
                    time.sleep(chance.random())  # at any point of a step
                    killed.append(chance.choice(VICTIMS))
                    titled(psutil.Process(), killed[-1])[0].kill()
            if run.wait() or [line["step"] for line in read_lines(folder / "run/metrics.jsonl")] != [*range(STEPS + 1)]:
                sys.exit("the run failed")
    early, late = (figures[step] for step in MEASURED)
    print(json.dumps({"killed": killed} | {name: [round(early[name], 2), round(late[name], 2)] for name in early}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
