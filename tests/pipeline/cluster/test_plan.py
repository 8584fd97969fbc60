import pytest

from actors.errors import InputError
from pipeline.cluster.hardware import Hardware, Node
from pipeline.cluster.plan import make_plan
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare


@pytest.fixture
def plan(project, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def plan(nodes, *overrides, vllm=True):
        return make_plan(
            prepare(load_config("config.yaml", overrides)), Hardware(tuple(Node(*size) for size in nodes), vllm)
        )

    return plan


def test_on_a_cpu_the_stages_take_turns_with_every_core(plan):
    turns, overlapping = plan([(8, 0)]), plan([(8, 0)], "rollout.max_staleness=1")
    assert (turns.engine.config.engine, turns.engine.config.dtype, turns.max_staleness) == (
        "transformers",
        "float32",
        0,
    )
    assert (turns.generators.threads, turns.learners.threads, overlapping.learners.threads) == (8, 8, 4)
    assert "CPU only" in turns.describe()


def test_one_gpu_is_shared_and_vllm_sleeps_unless_the_stages_overlap(plan):
    shared = plan([(8, 1)])
    assert (shared.generators.gpus, shared.learners.gpus, shared.max_staleness) == (0.5, 0.5, 0)
    assert (shared.engine.config.engine, shared.engine.sleeps) == ("vllm", True)
    assert not plan([(8, 1)], "rollout.max_staleness=1").engine.sleeps
    assert not plan([(8, 1)], "generators.engine=transformers").engine.sleeps
    assert shared.shares_a_gpu
    assert shared.learner.on_gpu
    own = plan([(8, 1)], "generators.gpu_memory_utilization=0.45", "generators.dtype=float16").engine.config
    assert (own.gpu_memory_utilization, own.dtype) == (0.45, "float16")


def test_with_more_gpus_each_role_has_its_own_and_they_overlap(plan):
    apart = plan([(16, 4), (16, 4)], "generators={count: 2, tensor_parallel: 2}", "learners.count=3")
    assert (apart.generators.gpus, apart.learners.gpus, apart.max_staleness) == (2, 1, 1)
    assert "7 of 8 GPUs" in apart.describe()


def test_a_repetition_penalty_gives_no_uncorrected_stale_samples_unless_they_are_asked_for(plan, caplog):
    penalty = [(16, 4)], "trl.repetition_penalty=1.1"
    assert plan(*penalty).max_staleness == 0
    assert plan(*penalty, "trl.vllm_importance_sampling_correction=true").max_staleness == 1
    assert "nothing corrects" not in caplog.text
    assert plan(*penalty, "rollout.max_staleness=2").max_staleness == 2
    assert "nothing corrects" in caplog.text


def test_a_judge_that_the_run_serves_gets_a_share_or_gpus_of_its_own(plan, tiny_model):
    judge = f"rewards.1={{fn: judge, args: {{model: {tiny_model}, rubric: r}}}}"
    shared, apart = plan([(8, 1)], judge), plan([(16, 4)], judge, "judge_generators.count=2")
    assert shared.generators.gpus == shared.learners.gpus == shared.judges[0].placement.gpus == 0.3333
    assert shared.judges[0].engine.config.gpu_memory_utilization == 0.2
    assert "4 of 4 GPUs" in apart.describe()
    with pytest.raises(InputError, match=r"needs 3 GPUs.*1 for judge_generators"):
        plan([(8, 2)], judge)


def test_a_gpu_without_vllm_uses_transformers_and_says_so(plan, caplog):
    assert plan([(8, 1)], vllm=False).engine.config.engine == "transformers"
    assert "vLLM is not installed" in caplog.text


def test_a_run_that_may_use_no_gpu_sees_none(plan):
    without, given = plan([(8, 2)], "max_gpus=0"), plan([(8, 2)])
    assert without.generators.env_vars()["CUDA_VISIBLE_DEVICES"] == ""
    assert "CUDA_VISIBLE_DEVICES" not in given.generators.env_vars()


def test_every_actor_fits_on_one_core(plan):
    crowded = plan([(1, 0)], "generators.count=3", "learners.count=2", "reward_pool.min_workers=16")
    assert (
        0 < sum(role.count * role.cpus for role in (crowded.generators, crowded.learners, crowded.reward_workers)) <= 1
    )


@pytest.mark.parametrize(
    ("nodes", "override", "vllm", "message"),
    [
        ([(8, 1)], "learners.count=2", True, "needs 3 GPUs.*the cluster has 1"),
        ([(8, 4)], "generators.count=4", True, "needs 5 GPUs.*the cluster has 4"),
        ([(8, 1)] * 4, "generators.tensor_parallel=2", True, "2 GPUs on one node"),
        ([(8, 4)], "generators.tensor_parallel=2", False, "tensor_parallel needs vLLM"),
        ([(8, 0)], "generators.engine=vllm", False, "not installed"),
        ([(8, 2)], "lora.use_dora=true", True, "cannot serve an adapter with lora.use_dora"),
        ([(8, 2)], "generators.dtype=float32", True, "no float32"),
    ],
)
def test_what_the_hardware_cannot_do_is_refused(plan, nodes, override, vllm, message):
    with pytest.raises(InputError, match=message):
        plan(nodes, override, vllm=vllm)


def test_a_pass_has_room_for_completions_after_a_long_prompt(plan, monkeypatch):
    assert plan([(2, 0)]).learner.micro_batch_tokens == 512
    monkeypatch.setattr("pipeline.sizing.learners._TOKENS_ON_A_CPU", 1)
    longest = prepare(load_config("config.yaml", [])).train.longest
    assert plan([(2, 0)]).learner.micro_batch_tokens == 3 * longest
    assert plan([(2, 0)], "learners.micro_batch_tokens=7").learner.micro_batch_tokens == 7
