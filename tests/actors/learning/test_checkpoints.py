"""Checkpoints that several gloo ranks write together, and the host memory that loading and saving them takes."""

import contextlib
import ctypes
import gc
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.learning import snapshot
from actors.model import tensor_files
from actors.model.tensor_files import local_rows
from actors.runtime.storage import copy_files, files_in, locate
from actors.types import Batch
from pipeline.inputs.schedule import TrainingPosition
from pipeline.run_folder.checkpoint_files import checkpoint_damage, write_cursor
from tests.actors.learning.test_fsdp import ADAM, Ranks, make_batches, on_two_ranks, weights  # noqa: F401
from tests.learners import LORA, Harness, sample_of
from tests.stored_runs import gcs_server
from tests.tiny import BOS, EOS, make_model, save_model

pytestmark = pytest.mark.slow

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_hidden_layers": 3}
OPTIONS = ADAM | {"steps": 2, "beta": 0.1, "router_aux_loss_coef": 0.0}


def started(model, strategy="fsdp", resume_from=None, **options):
    learner = Harness(model, model.parent, strategy=strategy, resume_from=resume_from, **options).learner
    learner.start()
    return learner


def save_in_small_files(learner):
    with mock.patch.multiple(snapshot, _MOST_FILE_BYTES=300_000):
        return learner.snapshot()


def train_and_save(model, target, strategy):
    """The second step is made before the first one's checkpoint is written. Returns this rank's files."""
    learner = started(model, strategy, **OPTIONS)
    first, second = make_batches(2)
    learner.train_on(first)
    taken = save_in_small_files(learner)
    names = list(taken.files)
    learner.train_on(second)
    taken.write(target)
    save_in_small_files(learner).write(target)
    return names


def resume_and_save(model, checkpoint, target, strategy="fsdp", trains=False):
    """Returns the bytes of tensors that this rank read from the checkpoint."""
    sizes, read = [], tensor_files.LazyTensor.read

    def counted(lazy):
        sizes.append(lazy.like.numel() * lazy.like.itemsize if lazy.file.parent == checkpoint else 0)
        return read(lazy)

    with mock.patch.object(tensor_files.LazyTensor, "read", counted):
        learner = started(model, strategy, checkpoint, **OPTIONS)
    if trains:
        learner.train_on(make_batches(2)[1])
    save_in_small_files(learner).write(target)
    return sum(sizes)


def state_in(checkpoint):
    files = checkpoint.glob("optimizer*.pt")
    return {"optimiser": {k: v for file in files for k, v in torch.load(file)["state"].items()}, **weights(checkpoint)}


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(state_in(ours), state_in(theirs), rtol=0, atol=0)


@pytest.fixture(scope="module")
def run(on_two_ranks, tmp_path_factory):  # noqa: F811
    """A mixture of experts with tied embeddings, and two checkpoints of it by two FSDP ranks."""
    folder = tmp_path_factory.mktemp("run")
    names = on_two_ranks(train_and_save, save_model(folder / "model", "qwen3_moe", **EXPERTS), folder, "fsdp")
    for kind in ("model-", "optimizer-"):
        assert all(any(name.startswith(kind) for name in own) for own in names), "a rank wrote none"
    assert sorted(names[0] + names[1]) == sorted(files_in(folder / "checkpoint-1"))
    return folder


def test_transformers_loads_what_one_learner_would_have_saved(run, tmp_path):
    alone = started(run / "model", "ddp", **OPTIONS)
    alone.train_on(make_batches(1)[0])
    saved, report = AutoModelForCausalLM.from_pretrained(run / "checkpoint-1", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(saved.state_dict(), alone.model.state_dict(), rtol=0, atol=1e-5)
    assert weights(run / "checkpoint-1").keys() == weights(run / "model").keys()
    write_cursor(run / "checkpoint-1", TrainingPosition(1, 1, 1), {})
    assert checkpoint_damage(run / "checkpoint-1") is None


def test_a_resumed_run_ends_with_the_same_bits(on_two_ranks, run, tmp_path):  # noqa: F811
    on_two_ranks(resume_and_save, run / "model", run / "checkpoint-1", tmp_path, trains=True)
    assert_same_bits(tmp_path / "checkpoint-2", run / "checkpoint-2")


def test_the_state_passes_unchanged_through_any_learners(on_two_ranks, run, tmp_path, tmp_path_factory):  # noqa: F811
    checkpoint = run / "checkpoint-1"
    with contextlib.closing(Ranks(tmp_path_factory, count=3)) as on_three_ranks:
        others = [(on_three_ranks, "fsdp"), (on_two_ranks, "ddp"), (lambda call, *args: call(*args), "ddp")]
        for number, (on_ranks, strategy) in enumerate([*others, (on_two_ranks, "fsdp")]):
            on_ranks(resume_and_save, run / "model", checkpoint, tmp_path / str(number), strategy)
            checkpoint = tmp_path / str(number) / "checkpoint-1"
            assert_same_bits(checkpoint, run / "checkpoint-1")


@pytest.mark.parametrize("layout", ["in shards", "in one file, as released"])
def test_a_rank_fetches_only_its_rows_from_an_object_store(on_two_ranks, run, tmp_path, layout):  # noqa: F811
    local = run / "checkpoint-1"
    if layout != "in shards":
        started(run / "model", "ddp", local, **OPTIONS).snapshot().write(tmp_path)
        local = tmp_path / "checkpoint-1"
        assert {"model.safetensors", "optimizer.pt"} < files_in(local).keys()
    with gcs_server() as new_uri:
        before, after = locate(new_uri()) / "checkpoint-1", locate(new_uri())
        copy_files(local, before)
        fetched = on_two_ranks(resume_and_save, run / "model", before, after)
        copy_files(after, tmp_path / "after")
    assert_same_bits(tmp_path / "after/checkpoint-1", local)
    whole = snapshot.size_of(state_in(local))
    assert sum(fetched) == pytest.approx(whole, rel=0.01)
    assert max(fetched) < 0.6 * whole


def test_a_base_that_cannot_be_read_in_parts_is_loaded_whole_with_a_warning(on_two_ranks, tmp_path):  # noqa: F811
    model = make_model()
    model.config.save_pretrained(tmp_path / "model")
    torch.save(model.state_dict(), tmp_path / "model/pytorch_model.bin")
    for warning in on_two_ranks(warning_on_start, tmp_path / "model"):
        assert "is not stored as safetensors" in warning


def warning_on_start(model):
    with mock.patch("builtins.print") as printed:
        learner = started(model)
    assert torch.equal(learner.model.lm_head.weight.full_tensor(), make_model().lm_head.weight)
    return str(printed.call_args_list)


# Host memory


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def with_peak(work):
    """The result, and how far the process's resident memory rose at its peak. That includes mapped files."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # so that memory which was freed earlier cannot hide any
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    return work(), memory("VmHWM") - before


def held(learner, with_reference=True):
    """This rank's share in bytes: its rows of the weights and of the optimiser's state."""
    models = [learner.model, learner.ref_model] if with_reference and learner.ref_model else [learner.model]
    tensors = [weight for model in models for weight in model.parameters()]
    tensors += [each for state in learner.optimizer.state.values() for each in state.values() if each.ndim]
    return sum(local_rows(tensor)[0].nbytes for tensor in tensors)


def measure_host_memory(model, tiny_model, stage, options):
    """The peak of loading and then of any saving, each with the rank's share of what it loads or saves."""
    batch = Batch.of([sample_of((BOS, 5), (6, EOS))])
    started(tiny_model, **options | {"resume_from": None}).snapshot()  # so that imports do not count
    learner, peak = with_peak(lambda: started(model, **options))
    figures = {stage: (peak, held(learner))}
    if learner.ref_model:
        learner.train_on(batch)
        _, peak = with_peak(lambda: learner.snapshot().write(model.parent))
        figures["save"] = peak, held(learner, with_reference=False)
    return figures


LARGE = EXPERTS | {"hidden_size": 1024, "num_hidden_layers": 16, "num_experts": 16, "moe_intermediate_size": 192}
LARGE |= {"vocab_size": 8192, "num_attention_heads": 8, "head_dim": 64, "tie_word_embeddings": False}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_host_memory_stays_near_a_ranks_share(tiny_model, tmp_path, tmp_path_factory):
    """On a CPU the shards themselves are in host memory, and count in loading. Saving counts what it adds to them."""
    make_model("qwen3_moe", **LARGE).bfloat16().save_pretrained(tmp_path / "model")
    stages = {
        "load under LoRA": ADAM | {"lora": LORA, "model_init_kwargs": {"dtype": "bfloat16"}},
        "load with a reference": OPTIONS,
        "resume": ADAM | {"resume_from": tmp_path / "checkpoint-1"},
    }
    ratios = {}
    for stage, options in stages.items():
        with contextlib.closing(Ranks(tmp_path_factory)) as on_ranks:  # new ones, with no freed memory to reuse
            figures = on_ranks(measure_host_memory, tmp_path / "model", tiny_model, stage, options)
        for name in figures[0]:
            peak, share = max((each[name] for each in figures), key=lambda pair: pair[0] / pair[1])
            ratios[name] = peak / share
            print(f"{name}: {peak / 1e6:.0f} MB for a share of {share / 1e6:.0f} MB, {peak / share:.2f} times")
    shutil.rmtree(tmp_path / "checkpoint-1")  # gigabytes
    assert max(ratios.values()) <= 1.3, ratios
