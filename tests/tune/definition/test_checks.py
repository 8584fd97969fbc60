import pytest
from typer.testing import CliRunner

import tune.sweep
from actors.errors import InputError
from pipeline.cluster.hardware import Hardware, Node
from pipeline.inputs.schedule import TrainingPosition
from tests.projects import write_lines, write_project
from tune.cli import app
from tune.definition.checks import read_sweep_spec
from tune.results.state import SweepState
from tune.trials.resources import plan_sweep

LENGTH = {"fn": "length", "args": {"max_tokens": 4}}


def spec(space, *overrides):
    return read_sweep_spec("config.yaml", [f"tune.space={space}", *overrides])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune.space={betta: [0.1]}"], "Did you mean 'beta'"),
        (["tune.space={beta: {uniform: [-1, 1]}}"], "at beta=-1: trl.beta"),
        (["tune.space={beta: 0.1}"], "should be a list"),
        (["tune.space={learning_rate: {loguniform: [0, 1]}}"], "above 0"),
        (["tune.space={num_generations: [4, 6]}"], "at num_generations=6"),
        (["tune.space={num_generations: {uniform: [2, 4]}}"], "trl.num_generations"),
        (["tune.space={num_generations: {randint: [2, 17]}}", "rollout=null"], "divide one number"),
        (["tune.space={rollout.completions_per_step: [16, 24]}"], "multiple of 3"),
        (["tune.space={lora.target_modules: [[q_proj], [nothing]]}"], "has no 'nothing'"),
        (["tune.space={neftune_noise_alpha: [1.0, 0.9]}"], "is not supported"),
        (["tune.space={rewards.1.args.nothing: [1]}", "tune.metric=eval/rewards/letters"], "nothing"),
        (["tune.space={rewards.letters.weight: [1, 2]}"], "Set tune.metric to eval/rewards/letters or"),
        (["tune.space={rewards.0.clip: [[0, 1], [0, 2]]}", "tune.metric=eval/rewards/letters"], "change what"),
        (["tune.metric=eval/rewards/leters"], "Did you mean 'eval/rewards/letters'"),
        (["tune.metric=reward"], "Use eval/reward"),
        (["tune.trails=3"], "tune.trails: unknown key. Did you mean 'trials'"),
        (["tune.early_stopping=pbt"], "halving, asha or none"),
        (["data.eval=null"], "held-out prompts"),
        (["tune.space.generators.count=[1, 2]"], "share the model"),
        (["tune.space.max_staleness=[0, 1]"], "rollout.max_staleness"),
        (["tune.trials=true"], "cannot be true"),
        (["tune.seeds=[4294967296]"], "tune.seeds"),
    ],
)
def test_a_bad_sweep_exits_2_before_anything_starts(project, monkeypatch, arguments, message):
    monkeypatch.setattr(tune.sweep, "ray_cluster", lambda: pytest.fail("Ray was started"))
    result = CliRunner().invoke(app, ["config.yaml", *arguments])
    assert (result.exit_code, result.stdout) == (2, ""), result.exception
    assert message in result.stderr
    assert not (project / "run").exists()


def test_without_a_space_the_three_usual_keys_are_swept(project):
    usual = read_sweep_spec("config.yaml", ["rollout.completions_per_step=24"])
    assert usual.space.plain() == {
        "beta": [0.0, 0.01, 0.04],
        "num_generations": [4, 8],
        "learning_rate": {"loguniform": [1e-5, 1e-3]},
    }


def test_every_trial_samples_as_much_and_is_evaluated_alike(project):
    space = (
        "{num_generations: [2, 8], rollout.completions_per_step: [8, 32], num_iterations: [1, 3], "
        "temperature: [0.5], max_completion_length: [4, 12], lora.r: [2, 16]}"
    )
    sweep = spec(
        space, "trl.max_steps=10", "trl.eval_steps=3", "trl.num_generations_eval=2", "tune.early_stopping=asha"
    )
    for point in sweep.space.grid():
        prepared = sweep.prepared(point, "trial")
        turns = prepared.schedule.batches(TrainingPosition())
        assert [t.end.position * prepared.sampling.count for t in turns if t.evaluate] == [64, 128, 160]
        assert [t.evaluate for t in turns] == [t.save for t in turns]
        assert (prepared.sampling.temperature, prepared.sampling.max_tokens) == (0.5, point["max_completion_length"])
        assert (
            prepared.eval_sampling.temperature,
            prepared.eval_sampling.max_tokens,
            prepared.eval_sampling.count,
        ) == (1.0, 8, 2)
        assert prepared.model.lora_rank == point["lora.r"]
        assert prepared.train is sweep.widest.train
    assert (sweep.widest.model.lora_rank, sweep.widest.sampling.max_tokens) == (16, 12)


def test_a_named_set_can_rank_the_trials_and_then_supplies_the_samples(project):
    for name, count in (("easy", 30), ("hard", 20)):
        write_lines(project / f"{name}.jsonl", [{"question": f"{name} {n}?", "answer": "0"} for n in range(count)])
    sets = "data.eval=[{path: easy.jsonl}, {path: hard.jsonl}]"
    sweep = spec("{beta: [0, 1]}", sets, "tune.metric=eval/hard/rewards/letters")
    (rows,) = sweep.prepared({"beta": 0}, "trial").schedule.samples.values()
    assert (len(rows), min(rows) >= 30) == (16, True)
    records = [
        {"position": n, "set": name, "rewards": {"letters": n}, "failures": {}}
        for n, name in enumerate(["easy", "hard"])
    ]
    assert sweep.metric.by_prompt([sweep.metric.scores(records)]) == [{1: 1}]
    with pytest.raises(InputError, match="Did you mean 'eval/hard/reward'"):
        spec("{beta: [0, 1]}", sets, "tune.metric=eval/herd/reward")


def test_a_trial_keeps_its_last_model_and_the_winners_config_its_best(project):
    sweep = spec("{beta: [0, 1]}", "trl.load_best_model_at_end=true", "trl.eval_steps=2")
    assert not sweep.prepared({"beta": 0}, "trial").config.trl.load_best_model_at_end
    assert sweep.trial_config({"beta": 0}).trl.load_best_model_at_end


def test_sampling_and_loss_options_can_be_swept_and_leave_the_evaluation_alone(project):
    space = (
        "{top_p: [1.0, 0.9], repetition_penalty: [1.0, 1.2], generation_kwargs.stop: [[], [a]], entropy_coef: [0.1], "
        "sync_ref_model: [true], freeze: [[], [lm_head]]}"
    )
    sweep = spec(space, "lora=null", "trl.beta=0.1")
    for point in sweep.space.grid():
        prepared = sweep.prepared(point, "trial")
        sampling, learner, is_plain = prepared.sampling, prepared.learner, point["repetition_penalty"] == 1
        assert (sampling.top_p, list(sampling.stop_strings)) == (point["top_p"], point["generation_kwargs.stop"])
        assert bool(sampling.most_candidates) == (is_plain and point["top_p"] < 1)
        assert learner.options.vllm_importance_sampling_correction == is_plain
        assert (list(learner.freeze), learner.options.entropy_coef) == (point["freeze"], 0.1)
        assert prepared.eval_sampling == sweep.widest.eval_sampling


def test_an_unset_batch_holds_whole_groups_of_every_size(project):
    sweep = spec("{num_generations: [4, 6]}", "rollout=null")
    assert {sweep.prepared(point, "trial").config.completions_per_step for point in sweep.space.grid()} == {36}


def test_an_eval_only_reward_ranks_a_sweep_of_weights(project, tiny_model):
    write_project(project, tiny_model, rewards=["mine.py:letters", LENGTH | {"eval_only": True}])
    sweep = spec("{rewards.letters.weight: [1, 2]}", "tune.metric=eval/rewards/length")
    assert [sweep.prepared(point, "trial").rewards[0].weight for point in sweep.space.grid()] == [1, 2]


@pytest.mark.parametrize(
    ("nodes", "overrides", "learner_sets", "concurrent_trials"),
    [
        ([(2, 0)], [], 1, 1),
        ([(2, 0)], ["tune.max_concurrent=5"], 2, 5),
        ([(2, 0)], ["tune.max_concurrent=5", "lora=null"], 2, 2),
        ([(16, 0)], [], 4, 4),
        ([(8, 1)], [], 1, 8),
        ([(8, 1)], ["tune.max_concurrent=4"], 1, 4),
        ([(8, 1)], ["generators.vllm_args.max_num_seqs=50"], 1, 3),
        ([(8, 1)], ["generators.engine=transformers"], 1, 1),
        ([(8, 1)], ["tune.search=optuna"], 1, 1),
        ([(8, 1)], ["lora=null"], 1, 1),
        ([(32, 8)], [], 7, 8),
        ([(32, 8)], ["tune.max_concurrent=3"], 3, 3),
        ([(32, 8)], ["tune.max_gpus=4"], 3, 8),
        ([(32, 8)], ["tune.max_gpus=1"], 1, 8),
        ([(32, 8)], ["learners.count=2", "generators.count=3"], 2, 2),
        ([(32, 8)], ["learners.count=2", "generators.count=3", "tune.max_concurrent=4"], 2, 4),
        ([(32, 8)], ["lora=null"], 4, 4),
        ([(8, 3), (8, 3)], ["lora=null", "generators.tensor_parallel=2"], 2, 2),
        ([(8, 8)] * 4, [], 8, 8),
    ],
)
def test_trials_run_at_once_as_far_as_they_all_fit(project, nodes, overrides, learner_sets, concurrent_trials):
    sweep = spec("{beta: [0, 1]}", *overrides)
    plan = plan_sweep(sweep.widest, sweep.tune, 8, Hardware(tuple(Node(*size) for size in nodes), has_vllm=True))
    assert (plan.learner_sets, plan.concurrent_trials) == (learner_sets, concurrent_trials)
    assert sum(plan.trials_per_set) == concurrent_trials
    fleets = 1 if sweep.base.lora else concurrent_trials
    run = plan.run
    gpus = fleets * run.generators.count * run.generators.gpus + learner_sets * run.learners.count * run.learners.gpus
    assert plan.gpus == pytest.approx(gpus)
    assert gpus <= (sweep.tune.max_gpus or sum(count for _, count in nodes))
    assert run.engine.live_versions == (run.max_staleness + 1) * concurrent_trials // fleets


def test_a_trial_that_can_never_fit_is_refused_with_the_sum(project):
    sweep = spec("{beta: [0, 1]}", "learners.count=2", "tune.max_gpus=2")
    with pytest.raises(InputError, match=r"needs 3 GPUs.*tune.max_gpus \(2\)"):
        plan_sweep(sweep.widest, sweep.tune, 8, Hardware((Node(32, 8),), has_vllm=True))


def test_a_sweep_folder_is_resumed_only_by_the_same_sweep(project):
    state = SweepState(spec("{beta: [0, 1]}"))
    for beta, status in [(0, "completed"), (1, "running"), (2, "failed")]:
        state.get_or_add({"beta": beta}).status = status
    state.write()
    (project / "run/trial-001/checkpoints/checkpoint-1").mkdir(parents=True)

    def statuses(*overrides):
        return [trial_record.status for trial_record in SweepState(spec("{beta: [0.0, 1.0]}", *overrides)).trials]

    assert statuses("tune.trials=9", "learners.count=2") == ["completed", "interrupted", "failed"]
    assert statuses("tune.retry_failed=true")[2] == "interrupted"
    for change in ("trl.seed=8", "tune.space={beta: [0, 2]}", "tune.mode=min", "data.max_eval_prompts=2"):
        with pytest.raises(InputError, match="holds a sweep that differs"):
            statuses(change)
    (project / "run/sweep.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        statuses()
    (project / "run/sweep.json").unlink()
    with pytest.raises(InputError, match="not a sweep folder"):
        statuses()


def test_ranking_and_scoring_can_be_compared_because_both_are_evaluated_with_scores(project, tiny_model):
    args = {"model": "m", "base_url": "http://localhost/v1", "rubric": "Good?"}
    write_project(project, tiny_model, rewards=[{"fn": "judge", "args": args}])
    assert spec("{rewards.0.args.verdict: [score, rank]}").metric.name == "eval/reward"
    with pytest.raises(InputError, match="change what eval/reward means"):
        spec("{rewards.0.args.verdict: [yes_no, rank]}")
