"""Two gloo ranks, started once, run every case. They share only the checkpoints' folder, as two machines do."""

import contextlib
import gc
import multiprocessing.connection
import os
import shutil
import traceback
import weakref
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from actors.errors import InputError
from actors.kernels.varlen import VarlenTree
from actors.learning.build import trl_arguments
from actors.learning.checks import check_learner
from actors.learning.config import SHARDING_OPTIMISERS, LearnerOptions, LearnerSpec
from actors.learning.sharding import layers
from actors.model.loading import ModelSource
from actors.types import Batch
from pipeline.config.schema import TrlConfig
from tests.actors.kernels.plain_varlen import varlen_on_the_cpu
from tests.actors.learning.test_runs import assert_turns_change_nothing, spec_of
from tests.learners import LORA, Harness, as_sampled_by, random_samples, with_candidates
from tests.tiny import VOCABULARY, make_model, nudge, save_model

pytestmark = pytest.mark.slow

# A large epsilon keeps Adam from blowing rounding errors up.
ADAM = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "adam_epsilon": 1e-3, "lr_scheduler_type": "cosine"}
ODD_LORA = LORA | {"r": 3, "target_modules": ["q_proj", "down_proj"]}  # its matrices do not divide between two ranks
TIMEOUT_S = 120


def serve(rank, count, store, connection):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(NODE_RANK="0", ACCELERATE_TORCH_DEVICE="cpu", OMP_NUM_THREADS="1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT_S / 2)
    dist.init_process_group("gloo", store=dist.FileStore(store, count), rank=rank, world_size=count, timeout=timeout)
    while True:
        function, args, kwargs = connection.recv()
        try:
            connection.send((function(*args, **kwargs), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


class Ranks:
    """Calls a function on every rank. After a failure they may be out of step, so new ones start."""

    def __init__(self, folders, count=2):
        self._folders, self._count, self._processes = folders, count, []

    def __call__(self, function, *args, **kwargs):
        if not self._processes:
            self._start()
        for connection in self._connections:
            connection.send((function, args, kwargs))
        results, waiting = {}, list(self._connections)
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, TIMEOUT_S)
                assert ready, "the ranks hang"
                results[ready[0]], error = ready[0].recv()
                assert not error, error
                waiting.remove(ready[0])
        except BaseException:
            self.close()
            raise
        return [results[connection] for connection in self._connections]

    def _start(self):
        context, store = multiprocessing.get_context("forkserver"), str(self._folders.mktemp("store") / "file")
        context.set_forkserver_preload(["tests.learners"])  # imported once for both ranks
        ranks = range(self._count)
        self._connections, ends = zip(*(context.Pipe() for _ in ranks), strict=True)
        self._processes = [context.Process(target=serve, args=(rank, self._count, store, ends[rank])) for rank in ranks]
        for process in self._processes:
            process.start()

    def close(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a tiny model gains nothing from more, and they crawl on a busy machine
    with contextlib.closing(Ranks(tmp_path_factory)) as ranks:
        yield ranks
    torch.set_num_threads(threads)


def train(model, folder, batches, strategy="fsdp", resume_from=None, precision=None, **options):
    """Returns the metrics."""
    shared = folder
    if dist.is_initialized() and dist.get_rank():
        folder = folder.with_name(f"{folder.name}-rank-1")
    if resume_from:
        resume_from = shutil.copytree(resume_from, folder / "resumed-from")
    with in_precision(precision):
        harness = Harness(model, folder, tokens=30, strategy=strategy, resume_from=resume_from, save=True, **options)
        harness.checkpoints = shared
        if precision == "fp16":  # accelerate scales the loss on a GPU only
            harness.learner.accelerator.native_amp = True
            harness.learner.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        return harness.run(*batches).metrics


def in_precision(precision):
    """The product trains in float32 on a CPU, where only a test wants a GPU's mixed precision."""

    def arguments(spec):
        args = trl_arguments(spec)
        if precision:
            setattr(args, precision, True)
            args.mixed_precision = precision
        return args

    return mock.patch("actors.learning.trainer.trl_arguments", arguments)


def make_batches(count, steps=1):
    """The second has one sample, which leaves rank 1 with nothing."""
    samples = [random_samples(groups=2, seed=seed)[: 1 if seed == 1 else None] for seed in range(count)]
    return [Batch.of(as_sampled_by(make_model(), each), steps) for each in samples]


def weights(folder):
    return {name: value for file in sorted(folder.glob("*.safetensors")) for name, value in load_file(file).items()}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_same_update(ours, theirs, start, tolerance=1e-4):
    ours, theirs, start = weights(ours), weights(theirs), weights(start)
    assert ours.keys() == theirs.keys()
    error, update = (torch.cat([(w[name] - theirs[name]).flatten() for name in theirs]).norm() for w in (ours, start))
    assert error < tolerance * update


def assert_same_metrics(ours, theirs):
    assert ours == [pytest.approx(step, rel=1e-3, abs=1e-5) for step in theirs]


def assert_matches_one_learner(on_two_ranks, model, folder, batches, **options):
    options["steps"] = sum(batch.steps for batch in batches)
    expected = train(model, folder / "one", batches, strategy="ddp", **options)
    metrics, of_rank_1 = on_two_ranks(train, model, folder / "two", batches, **options)
    assert_same_metrics(metrics, expected)
    assert of_rank_1 == metrics
    assert not list(folder.glob("two-rank-1/published-*/*"))
    first, last = "published-0", f"published-{len(batches)}"
    assert_same_files(folder / "two" / first, folder / "one" / first)
    assert_same_update(folder / "two" / last, folder / "one" / last, folder / "one" / first)
    return metrics


def assert_same_files(ours, theirs):
    ours, theirs = contents(ours), contents(theirs)
    for files in (ours, theirs):  # peft writes its set of targets in each process's own order
        files["adapter_config.json"] = sorted(files.get("adapter_config.json", b"").replace(b",", b"").splitlines())
    assert ours == theirs


@pytest.mark.parametrize(("lora", "beta"), [(ODD_LORA, 0.1), (None, 0.1), (None, 0.0)], ids=["lora", "full", "no-kl"])
def test_two_ranks_match_one_learner(on_two_ranks, tiny_model, tmp_path, lora, beta):
    options = {"lora": lora, "beta": beta, "num_iterations": 2, "max_grad_norm": 0.2}
    options["gradient_checkpointing"] = bool(beta)
    metrics = assert_matches_one_learner(on_two_ranks, tiny_model, tmp_path, make_batches(3, steps=2), **options)
    assert all(step["grad_norm"] > 0.2 for step in metrics), "nothing was clipped"
    assert not beta or metrics[-1]["kl"] > 1e-5


ENTROPY = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2, "top_entropy_quantile": 0.5}
MOVING = {"sync_ref_model": True, "ref_model_sync_steps": 1, "freeze": ("model.embed_tokens", "*.1.mlp")}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("kind", [MOVING, {"lora": ODD_LORA, "freeze": ("*.lora_A",)}], ids=["full", "lora"])
def test_candidates_entropy_freezing_and_a_moving_reference_match_one_learner_and_resume_exactly(
    on_two_ranks, tiny_model, tmp_path, kind, strategy
):
    options = ENTROPY | kind | {"steps": 3, "beta": 0.1}
    batches = [Batch.of(as_sampled_by(make_model(), with_candidates(batch.samples))) for batch in make_batches(3)]
    expected = train(tiny_model, tmp_path / "one", batches, strategy="ddp", **options)
    metrics, _ = on_two_ranks(train, tiny_model, tmp_path / "two", batches, strategy, **options)
    assert_same_metrics(metrics, expected)
    assert [step["entropy_coef"] for step in metrics] == pytest.approx([0.2, 0.4, 0.6])
    assert_same_update(tmp_path / "two/published-3", tmp_path / "one/published-3", tmp_path / "one/published-0")
    start, end = weights(tmp_path / "two/published-0"), weights(tmp_path / "two/checkpoint-3")
    frozen = {name for name in start if any(part in name for part in ("embed_tokens", "1.mlp", "lora_A"))}
    frozen -= {name for name in start if "lora_B" in name}
    assert {name for name in start if torch.equal(start[name], end[name])} == frozen != set()

    checkpoint = tmp_path / "two/checkpoint-1"
    resumed, _ = on_two_ranks(train, tiny_model, tmp_path / "again", batches[1:], strategy, checkpoint, **options)
    assert resumed == metrics[1:]
    assert contents(tmp_path / "again/published-2") == contents(tmp_path / "two/published-3")
    assert_same_metrics(train(tiny_model, tmp_path / "alone", batches[1:], "ddp", checkpoint, **options), metrics[1:])


def test_a_repetition_penalty_is_not_corrected_for_on_two_ranks(on_two_ranks, tiny_model, tmp_path):
    corrects = TrlConfig(repetition_penalty=1.3).vllm_importance_sampling_correction
    options = {"lora": ODD_LORA, "vllm_importance_sampling_correction": corrects}
    samples = random_samples(groups=2)
    penalised, plain = ([Batch.of(as_sampled_by(make_model(), samples, noise=noise))] for noise in (0.3, 0.0))
    assert_matches_one_learner(on_two_ranks, tiny_model, tmp_path, penalised, **options)
    train(tiny_model, tmp_path / "plain", plain, strategy="ddp", steps=1, **options)
    assert_same_update(tmp_path / "two/published-1", tmp_path / "plain/published-1", tmp_path / "plain/published-0")


def test_an_existing_adapter_goes_on_training_and_is_the_reference(on_two_ranks, tiny_model, tmp_path):
    adapter = tmp_path / "adapter"
    nudge(get_peft_model(make_model(), LoraConfig(**LORA, use_dora=True)), scale=0.1).save_pretrained(adapter)
    metrics = assert_matches_one_learner(on_two_ranks, tiny_model, tmp_path, make_batches(2), adapter=adapter, beta=0.1)
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert metrics[1]["kl"] > 1e-5


def test_a_mixture_of_experts_with_an_untied_head_matches_one_learner(on_two_ranks, tmp_path):
    model = save_model(tmp_path / "model", "mixtral", num_local_experts=3, tie_word_embeddings=False)
    assert_matches_one_learner(on_two_ranks, model, tmp_path, make_batches(2), router_aux_loss_coef=0.0)


@pytest.mark.parametrize("lora", [ODD_LORA, None], ids=["lora", "full"])
def test_resuming_gives_the_same_bits_and_works_across_strategies(on_two_ranks, tiny_model, tmp_path, lora):
    options, batches = ADAM | {"lora": lora, "steps": 3, "beta": 0.1}, make_batches(3)
    metrics, _ = on_two_ranks(train, tiny_model, tmp_path / "fsdp", batches, **options)
    train(tiny_model, tmp_path / "one", batches, strategy="ddp", **options)
    ours, theirs = tmp_path / "fsdp/checkpoint-1", tmp_path / "one/checkpoint-1"
    assert contents(ours).keys() == contents(theirs).keys()

    options |= {"batches": batches[1:]}
    resumed, _ = on_two_ranks(train, tiny_model, tmp_path / "same", resume_from=ours, **options)
    assert resumed == metrics[1:]
    assert contents(tmp_path / "same/published-2") == contents(tmp_path / "fsdp/published-3")

    train(tiny_model, tmp_path / "to-one", resume_from=ours, **options)  # fsdp, with nobody to share with
    on_two_ranks(train, tiny_model, tmp_path / "to-ddp", resume_from=ours, strategy="ddp", **options)
    on_two_ranks(train, tiny_model, tmp_path / "to-fsdp", resume_from=theirs, **options)
    for name in ("to-one", "to-ddp", "to-fsdp"):
        assert_same_update(tmp_path / name / "published-2", tmp_path / "one/published-3", theirs)


@pytest.mark.parametrize("optim", [name for name in SHARDING_OPTIMISERS if name != ADAM["optim"]])
def test_every_accepted_optimiser_goes_on_from_one_learners_state(on_two_ranks, tiny_model, tmp_path, optim):
    options = ADAM | {"lora": ODD_LORA | {"r": 1}, "steps": 2, "optim": optim}  # some of rank 1's shards are empty
    options["optim_args"] = {"sgd": "momentum=0.9", "adagrad": "eps=1e-3", "rmsprop": "eps=1e-3"}.get(optim)
    batches = make_batches(2)
    train(tiny_model, tmp_path / "one", batches, strategy="ddp", **options)
    start = tmp_path / "one/checkpoint-1"
    on_two_ranks(train, tiny_model, tmp_path / "two", batches[1:], resume_from=start, **options)
    assert_same_update(tmp_path / "two/published-1", tmp_path / "one/published-2", start)
    ours, theirs = (torch.load(tmp_path / run / "checkpoint-2/optimizer.pt")["state"] for run in ("two", "one"))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def save_and_train(model, folder, batch):
    harness = Harness(
        model, folder.with_name("other") if dist.get_rank() else folder, tokens=30, strategy="fsdp", **ADAM
    )
    harness.run().learner.snapshot().write(folder)
    harness.run(batch)


def test_saving_before_the_first_step_changes_nothing(on_two_ranks, tiny_model, tmp_path):
    (batch,) = make_batches(1)
    on_two_ranks(save_and_train, tiny_model, tmp_path / "run", batch)
    torch.testing.assert_close(weights(tmp_path / "run/checkpoint-0"), weights(tiny_model), rtol=0, atol=0)
    on_two_ranks(train, tiny_model, tmp_path / "again", [batch], resume_from=tmp_path / "run/checkpoint-0", **ADAM)
    assert contents(tmp_path / "again/published-1") == contents(tmp_path / "run/published-1")


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_one_ranks_infinite_gradient_skips_the_step_on_both(on_two_ranks, tiny_model, tmp_path, precision):
    (good,) = make_batches(1)
    bad = replace(good, samples=(*good.samples[:-1], replace(good.samples[-1], advantage=float("inf"))))
    options = ADAM | {"steps": 2, "max_grad_norm": 1.0, "precision": precision}
    metrics, _ = on_two_ranks(train, tiny_model, tmp_path / "run", [bad, good], **options)
    assert [step.get("skipped") for step in metrics] == [1, None]
    before, skipped, after = (contents(tmp_path / f"run/published-{number}") for number in range(3))
    assert before == skipped != after


@pytest.mark.parametrize(
    "options",
    [
        {"cast_lm_head_to_fp32": True, "model_init_kwargs": {"dtype": "bfloat16"}},
        {"lora": ODD_LORA},
        {"lora": ODD_LORA, "model_init_kwargs": {"dtype": "bfloat16"}},
    ],
    ids=["full", "lora", "lora-on-bfloat16"],
)
def test_mixed_precision_is_close_to_one_learners_and_trains_float32(on_two_ranks, tiny_model, tmp_path, options):
    options = options | {"precision": "bf16", "beta": 0.1, "gradient_checkpointing": True}
    batches = make_batches(1)
    train(tiny_model, tmp_path / "one", batches, strategy="ddp", **options)
    on_two_ranks(train, tiny_model, tmp_path / "two", batches, **options)
    ours, theirs = tmp_path / "two/published-1", tmp_path / "one/published-1"
    assert {value.dtype for value in weights(ours).values()} == {torch.float32}
    assert_same_update(ours, theirs, tmp_path / "one/published-0", tolerance=0.1)


def held(tensors):
    """The part of these tensors' numbers that is in this rank's memory."""
    tensors = list(tensors)
    local = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
    return sum(tensor.numel() for tensor in local) / sum(tensor.numel() for tensor in tensors)


def measure_memory(model, folder, batch):
    with mock.patch.object(torch.nn.Module, "to", side_effect=AssertionError("a whole module was moved")):
        harness = Harness(model, folder / str(dist.get_rank()), tokens=20, strategy="fsdp", beta=0.1, **ADAM)
    learner, blocks = harness.learner, layers(harness.model)
    originals = [weakref.ref(parameter) for parameter in harness.model.parameters()]
    seen = {"whole layers": set(), "gradients between passes": set()}

    def whole(block):
        return not any(isinstance(parameter, DTensor) for parameter in block.parameters())

    def before_pass(module, args):
        if (gradient := blocks[0].mlp.up_proj.weight.grad) is not None:
            seen["gradients between passes"].add(held([gradient]))

    def before_update():
        seen["weights"] = held(harness.model.parameters())
        seen["reference"] = held(learner.ref_model.parameters())
        seen["gradients"] = held(parameter.grad for parameter in harness.model.parameters())

    harness.model.register_forward_pre_hook(before_pass)
    for block in blocks:
        block.mlp.register_forward_pre_hook(lambda *_: seen["whole layers"].add(sum(map(whole, blocks))))
    harness.run().before_each_update(before_update)
    harness.run(batch)
    seen["optimiser"] = held(state["exp_avg"] for state in learner.optimizer.state.values())
    gc.collect()
    seen["passes remembered"] = len(learner.ref_model._get_fsdp_state()._comm_ctx.post_forward_order)
    return seen | {"originals": sum(original() is not None for original in originals)}


def test_a_rank_holds_half_of_everything_and_one_whole_layer_at_a_time(on_two_ranks, tiny_model, tmp_path):
    expected = dict.fromkeys(("weights", "reference", "gradients", "optimiser"), 0.5)
    expected |= {"whole layers": {1}, "gradients between passes": {0.5}, "originals": 0, "passes remembered": 0}
    assert on_two_ranks(measure_memory, tiny_model, tmp_path, make_batches(1)[0]) == [expected] * 2


def train_with_varlen(model, folder, batches, broken_on, **options):
    """Returns whether this rank's passes used the kernel."""
    with varlen_on_the_cpu(), mock.patch("actors.learning.forward.VarlenTree", wraps=VarlenTree) as tree:
        broken = mock.patch("torch.nn.attention.varlen.varlen_attn", side_effect=RuntimeError("an older GPU"))
        with broken if dist.get_rank() == broken_on else contextlib.nullcontext():
            train(model, folder, batches, **options)
    return tree.called


@pytest.mark.parametrize(("lora", "broken_on"), [(LORA, None), (None, None), (None, 1)])
def test_all_ranks_use_variable_length_attention_or_none_does(on_two_ranks, tmp_path, lora, broken_on):
    model, batches = save_model(tmp_path / "model", "mixtral", sliding_window=6, num_local_experts=4), make_batches(2)
    options = {"lora": lora, "steps": 2, "beta": 0.1, "gradient_checkpointing": True, "router_aux_loss_coef": 0.0}
    train(model, tmp_path / "one", batches, strategy="ddp", **options)
    used = on_two_ranks(train_with_varlen, model, tmp_path / "two", batches, broken_on, **options)
    assert used == [broken_on is None] * 2
    assert_same_update(tmp_path / "two/published-2", tmp_path / "one/published-2", tmp_path / "one/published-0")


def test_what_cannot_be_sharded_is_refused_by_name(tiny_model):
    spec = LearnerSpec(ModelSource(str(tiny_model)), None, LearnerOptions(optim="adafactor"), 1, Path())
    check_learner(spec, None)
    check_learner(replace(spec, strategy="fsdp", options=LearnerOptions()), None)
    with pytest.raises(InputError, match=r"trl.optim adafactor.*learners.strategy fsdp"):
        check_learner(replace(spec, strategy="fsdp"), None)


def wrapper_and_arithmetic(model, folder):
    with in_precision("bf16"):
        harness = Harness(model, folder)
        layer, dtypes = harness.learner.model.get_submodule("model.layers.0.mlp.down_proj"), set()
        layer.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
        harness.run(*make_batches(1))
    return type(harness.learner.model_wrapped).__name__, dtypes


def test_a_single_learner_has_mixed_precision_without_ddp(tiny_model, tmp_path, tmp_path_factory):
    with contextlib.closing(Ranks(tmp_path_factory, count=1)) as on_one_rank:
        [(wrapper, dtypes)] = on_one_rank(wrapper_and_arithmetic, tiny_model, tmp_path)
    assert wrapper != "DistributedDataParallel"
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_trials_that_take_turns_on_two_ranks_share_the_base_and_nothing_else(on_two_ranks, tmp_path, strategy):
    model = save_model(tmp_path / "model", vocab_size=VOCABULARY + 1)  # its rows do not divide either
    varied = [(LORA, {"beta": 0.1, "gradient_checkpointing": True}), (ODD_LORA, {"seed": 1})]
    on_two_ranks(assert_turns_change_nothing, [spec_of(model, tmp_path, *each, strategy) for each in varied])
