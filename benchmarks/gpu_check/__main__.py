"""Prove a GPU machine, or a cluster, before a long job.

    python -m benchmarks.gpu_check
    ray job submit --working-dir . -- python -m benchmarks.gpu_check

Run it from the top of a clone. It needs no network, and without vLLM it checks the transformers engine.
The table goes to stdout, and the exit status is 1 if a check failed.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.gpu_check import on_one_node, whole_runs
from benchmarks.gpu_check.random_model import SHAPES
from benchmarks.gpu_check.sites import CheckFailedError, Site, SkippedError, open_site

CHECKS = {
    "parity": on_one_node.parity,
    "attention": on_one_node.attention,
    "contract": on_one_node.contract,
    "weights": whole_runs.weight_updates,
    "one-gpu": whole_runs.one_gpu,
    "stream": whole_runs.stream,
    "experts": whole_runs.experts,
    "real-shapes": whole_runs.real_shapes,
    "real-shapes-lora": whole_runs.real_shapes_lora,
    "benchmark": on_one_node.benchmark,
    "learner": on_one_node.learner,
    "tensor-parallel": whole_runs.tensor_parallel,
    "fsdp": whole_runs.fsdp,
    "sweep": whole_runs.sweep,
}


def outcome(name: str, site: Site) -> tuple[str, str]:
    print(f"\n== {name}", file=sys.stderr, flush=True)
    try:
        return "passed", CHECKS[name](site)
    except SkippedError as reason:
        return "skipped", str(reason)
    except CheckFailedError as reason:
        return "failed", str(getattr(reason, "cause", reason))  # Ray wraps a task's error
    except Exception as error:  # the other checks may still have something to say
        traceback.print_exc()
        return "failed", f"{error!r:.200}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS), help="skip the other checks")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, which proves nothing about a GPU")
    parser.add_argument("--shapes", choices=SHAPES, help="of the random model (qwen3-0.6b, or tiny in a rehearsal)")
    options = parser.parse_args()
    shapes = options.shapes or ("tiny" if options.rehearse else "qwen3-0.6b")
    if not importlib.util.find_spec("pytest"):
        parser.exit(2, "error: the checks need pytest. Install it, or add it to the job's runtime env.\n")

    rows = []
    with tempfile.TemporaryDirectory() as folder, open_site(Path(folder), options.rehearse, shapes) as site:
        for name in CHECKS:
            began = time.monotonic()
            status, detail = outcome(name, site) if name in options.only else ("skipped", "not in --only")
            rows.append((name, status, time.monotonic() - began, detail))
    print("\nA rehearsal on the CPU. No GPU was checked." if site.rehearsal else f"\nGPUs: {site.gpus}")
    for name, status, seconds, detail in rows:
        print(f"{name:<17}{status:<8}{seconds:>5.0f} s  {detail}")
    skipped = [f"{name}: {detail}" for name, status, _, detail in rows if status == "skipped"]
    if not site.has_vllm:
        skipped.append("vLLM: it is not installed, so the transformers engine took its place in the other checks")
    print("\nSkipped:", *skipped or ["nothing"], sep="\n  ")
    sys.exit(any(status == "failed" for _, status, _, _ in rows))


if __name__ == "__main__":
    main()
