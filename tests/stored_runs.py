"""Run folders that are written without Ray, with the files of a real checkpoint, and a GCS server to keep them on."""

import shutil
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load, load_file, save_file

from actors.runtime.scratch import scratch_folder
from actors.runtime.storage import copy_files
from pipeline.config.best import best_rule
from pipeline.config.load import load_config
from pipeline.driver.final_model import write_model
from pipeline.inputs.reward_files import files_left_out, files_to_keep
from pipeline.inputs.schedule import TrainingPosition
from pipeline.run import prepare_to_resume
from pipeline.run_folder.copies import copies_needed
from pipeline.run_folder.remote import open_run_folder
from pipeline.run_folder.resume import find_start

RELEASED = Path(__file__).parent / "formats/v1/lora/checkpoints/checkpoint-2"
WEIGHTS = "adapter_model.safetensors"
_GCS = """
import os, sys
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").start()
print("ready", flush=True)
sys.stdin.read()
os._exit(0)
"""


def learner_writes(folder, step, base="/project/base"):
    with scratch_folder() as scratch:
        written = shutil.copytree(RELEASED, scratch / "written", ignore=shutil.ignore_patterns("cursor.json"))
        save_file(
            {name: torch.full_like(t, step) for name, t in load_file(RELEASED / WEIGHTS).items()}, written / WEIGHTS
        )
        config = written / "adapter_config.json"
        config.write_text(config.read_text().replace("/project/base", base))
        target = folder.checkpoint_destination / f"checkpoint-{step}"
        (shutil.copytree if isinstance(target, Path) else copy_files)(written, target)


def step_in(model):
    return {int(tensor.flatten()[0]) for tensor in load((model / WEIGHTS).read_bytes()).values()}


def start_of(*overrides, config="config.yaml"):
    inputs = prepare_to_resume(load_config(config, overrides))
    return find_start(open_run_folder(inputs.config.output_dir), inputs)


def record_steps(steps, *overrides, keep=None, interim=(), export=True, scores=None):
    """What `grpo train` does to the folder, with a checkpoint at each step. `scores` are the evaluations, by step."""
    inputs = prepare_to_resume(load_config("config.yaml", [*([] if scores else ["data.eval=null"]), *overrides]))
    keep, rule = keep or inputs.config.trl.save_total_limit, best_rule(inputs.config)
    folder, rewards = open_run_folder(inputs.config.output_dir), (inputs.rewards, inputs.config.search_path)
    with folder.locked():
        start = find_start(folder, inputs)
        for checkpoint in start.damaged:
            folder.set_aside(checkpoint)
        record = {"files_left_out": files_left_out(*rewards), "model_copies": copies_needed(inputs.model.source)}
        with folder.attempt(
            inputs.config.plain() | {"run": start.record() | record}, start.cursor, files_to_keep(*rewards)
        ):
            for step in steps:
                learner_writes(folder, step, inputs.model.source.base)
                folder.add_metrics(step, {"reward": step})
                folder.commit_checkpoint(TrainingPosition(step, step, 4 * step), keep, None, step in interim, rule)
                if scores and step in scores:
                    folder.add_metrics(step, {"eval/reward": scores[step]})
            if export:
                write_model(inputs, folder)
    return folder


@contextmanager
def gcs_server():
    """Gives a function that makes up a URI on it. Anonymous access asks no metadata server for credentials."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # In a process of its own, because Arrow holds the GIL while it opens a file there for reading in parts.
    server = subprocess.Popen([sys.executable, "-c", _GCS, str(port)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with server:
        try:
            assert server.stdout.readline(), "the server did not start"
            yield lambda: f"gs://anonymous@bucket/{uuid.uuid4().hex}?endpoint_override=127.0.0.1:{port}&scheme=http"
        finally:
            server.kill()
