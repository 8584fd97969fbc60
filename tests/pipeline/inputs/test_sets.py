"""Several named sets: mixed by weight for training, and measured apart in evaluation."""

from collections import Counter
from fractions import Fraction

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from actors.errors import InputError
from pipeline import GRPOConfig, GRPOTrainer
from pipeline.config import yaml_text
from pipeline.config.load import load_config
from pipeline.config.schema import TrlConfig
from pipeline.inputs.prepare import prepare
from pipeline.inputs.schedule import Schedule, StageSpan
from pipeline.inputs.tables import training_table
from tests.projects import assert_same_run, read_lines, write_lines

MIX = "data.train=[{path: train.jsonl, weight: 3}, {path: words.jsonl, name: w, weight: 1, prompt_column: text}]"
SETS = "data.eval=[{name: near, path: eval.jsonl}, {path: far.jsonl, prompt_column: text}]"
LETTERS = "rewards=[{fn: 'mine.py:letters'}]"
SHORT = {"trl": {"max_completion_length": 4}}


@pytest.fixture
def project(project):
    write_lines(project / "words.jsonl", [{"text": f"word {n}", "size": n} for n in range(5)])
    write_lines(project / "far.jsonl", [{"text": f"far {n}"} for n in range(2)])
    return project


def prepared(*overrides):
    return prepare(load_config("config.yaml", [LETTERS, *overrides]))


def mixed(sets, **trl):
    total = sum(weight for _, weight in sets)
    span = StageSpan(None, sum(size for size, _ in sets), shares=[(n, Fraction(weight, total)) for n, weight in sets])
    return Schedule(TrlConfig(**trl), span.prompts, 8, [span])


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 9)), min_size=1, max_size=4), st.integers(0, 9))
def test_each_set_gets_its_share_all_along_and_repeats_no_prompt_early(sets, seed):
    sets = [*sets, (3, 1)]
    schedule, total = mixed(sets, seed=seed), sum(weight for _, weight in sets)
    owners = [number for number, (size, _) in enumerate(sets) for _ in range(size)]
    drawn = [[] for _ in sets]
    for position in range(60):
        row = schedule.row(position)
        drawn[owners[row]].append(row)
        assert owners[schedule.redraw(position, 0)[0]] == owners[row]
        for rows, (size, weight) in zip(drawn, sets, strict=True):
            assert abs(len(rows) - (position + 1) * weight / total) <= (len(sets) / 2 if weight else 0)
            epoch = rows[(len(rows) - 1) // size * size :]
            assert len(set(epoch)) == len(epoch)


def test_the_order_of_a_mix_follows_from_the_seed():
    def rows(**trl):
        return [mixed([(20, 1), (20, 1)], **trl).row(position) for position in range(40)]

    assert rows(seed=1) == rows(seed=2, data_seed=1) != rows(seed=2)
    assert rows()[::2] != [row - 20 for row in rows()[1::2]]
    assert rows(shuffle_dataset=False)[:4] == [0, 20, 1, 21]


def test_sets_keep_their_own_prompt_column_and_get_none_for_other_columns(project):
    run = prepared(MIX)
    first, last = run.train[0], run.train[-1]
    assert (first.set_name, first.columns["size"], first.columns["answer"]) == ("train", None, "4")
    assert (last.set_name, last.where, last.content[0]["content"]) == ("w", "w: words.jsonl line 5", "word 4")
    assert run.train.reward_rows()[last.where] == last.columns
    assert training_table(run.config.data).prompts("question")[-1] == "word 4"


def test_sets_without_weights_are_one_set_and_other_shares_are_other_data(project):
    joined = prepared("data.train=[train.jsonl, {path: words.jsonl, prompt_column: text}]")
    assert sorted(map(joined.schedule.row, range(13))) == list(range(13))
    digests = [
        prepared(MIX, f"data.train.0.weight={a}", f"data.train.1.weight={b}").train.digest()
        for a, b in ((3, 1), (0.3, 0.1), (1, 1))
    ]
    assert digests[0] == digests[1] != digests[2] != joined.train.digest()


def test_a_stage_can_mix_in_its_own_way(project):
    stage = "{data: {train: [{path: train.jsonl, weight: 0}, {path: words.jsonl, prompt_column: text}]}}"
    run = prepared(MIX, f"stages=[{{steps: 2}}, {stage}]")
    names = [run.stages[n // 8].train[run.schedule.row(n)].set_name for n in range(16)]
    assert (Counter(names[:8]), set(names[8:])) == ({"train": 6, "w": 2}, {"words"})


def test_each_held_out_set_is_limited_and_compared_with_the_training_rows_by_itself(project):
    held_out = prepared(SETS, "data.eval.1={name: seen, path: train.jsonl}", "data.max_eval_prompts=2").held_out
    assert [row.set_name for row in held_out] == ["near", "near", "seen", "seen"]
    assert [each.is_trained_on for each in (held_out, *held_out.sets.values())] == [False, False, True]
    assert held_out.sets["near"].digest() == prepared("data.max_eval_prompts=2").held_out.digest()


def test_eval_fraction_holds_out_a_part_of_each_set(project):
    run = prepared(MIX, "data.eval=null", "data.eval_fraction=0.25")
    assert {name: len(each) for name, each in run.held_out.sets.items()} == {"train": 2, "w": 1}
    assert (list(run.config.data.eval_sets), len(run.train)) == (["train", "w"], 10)


def test_a_config_with_sets_loads_as_itself_and_finds_its_files_from_elsewhere(project, monkeypatch):
    (project / "sets.yaml").write_text(
        "model: a/b\nrewards: [length]\ndata: {train: [a.csv, {path: b.csv, weight: 2}]}"
    )
    monkeypatch.chdir("/")
    config = load_config(project / "sets.yaml", ["data.train.0.weight=4"])
    found = [(each.name, each.path, each.weight) for each in config.data.train]
    assert found == [("a", f"{project}/a.csv", 4), ("b", f"{project}/b.csv", 2)]
    assert load_config(yaml_text.parse(yaml_text.dump(config.plain()), "")).plain() == config.plain()


def test_rows_with_a_column_named_path_are_not_sets(project, tiny_model):
    rows = [{"Question": "one", "path": "a.py"}]
    config = {
        "model": tiny_model,
        "rewards": ["mine.py:letters"],
        "data": {"train": rows, "prompt_column": "question"},
    } | SHORT
    assert prepare(load_config(config)).train[0].columns["path"] == "a.py"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.eval.1.name=near", "data.eval: set 1 needs a name of its own"),
        ("data.eval.1.name=rewards", "data.eval.1.name: 'rewards' cannot"),
        ("data.eval.0.weight=2", "evaluation counts every prompt once"),
        ("data.eval.1.path=gone.jsonl", "data.eval.1: .*gone.jsonl does not exist"),
        ("data.eval.1.prompt_column=nothing", "no column 'nothing'"),
        ("data.eval.split=test", "data.eval is a list of 2"),
        ("data.train.1.wieght=1", "data.train.1.wieght: unknown key. Did you mean 'weight'"),
        ("data.train.1.weight=-1", "data.train.1.weight: should be greater than or equal to 0"),
        ("data.train.1={name: a}", "data.train.1.path: is required"),
        ("data.train=[{path: train.jsonl, weight: 0}]", "every weight is 0"),
        ("data.train={path: train.jsonl, weight: 2}", "data.train.weight: unknown key"),
    ],
)
def test_a_bad_set_is_named(project, override, message):
    with pytest.raises(InputError, match=message):
        prepared(MIX, SETS, override)


def test_a_torch_dataset_is_read_to_its_length(project, tiny_model):
    class Endless(torch.utils.data.Dataset):
        features = "its own"

        def __len__(self):
            return 3

        def __getitem__(self, index):
            assert index < 3
            return {"prompt": f"number {index}"}

    config = load_config({"model": tiny_model, "rewards": ["mine.py:letters"], "data": {"train": Endless()}} | SHORT)
    assert [row.content for row in prepare(config).train] == ["number 0", "number 1", "number 2"]


def test_a_mixed_run_resumes_exactly_and_measures_each_set(project, in_process):
    def train(*overrides):
        return pipeline.train("config.yaml", [LETTERS, MIX, SETS, "trl.lr_scheduler_type=constant", *overrides])

    unbroken = train("output_dir=unbroken", "trl.eval_steps=2")
    train("trl.max_steps=2")
    with pytest.raises(InputError, match=r"differs in: the training prompts"):
        train("data.train.0.weight=1")
    assert_same_run(train(), unbroken)
    for file in unbroken.glob("completions/train-*"):
        assert Counter(record["set"] for record in read_lines(file)) == {"train": 12, "w": 4}
    line, records = read_lines(unbroken / "metrics.jsonl")[-1], read_lines(unbroken / "completions/eval-000004.jsonl")
    for prefix, names in {"eval": ("near", "far"), "eval/near": ("near",), "eval/far": ("far",)}.items():
        scores = [record["reward"] for record in records if record["set"] in names]
        assert line[f"{prefix}/reward"] == line[f"{prefix}/rewards/letters"] == pytest.approx(sum(scores) / len(scores))
    assert len({line["eval/prompts_id"], line["eval/near/prompts_id"], line["eval/far/prompts_id"]}) == 3


def test_a_scripts_dict_of_sets_is_logged_under_trls_names(project, tiny_model, in_process):
    def marked(completions, mark):
        return [each + len(text) / 1000 for text, each in zip(completions, mark, strict=True)]

    def rows(mark):
        return Dataset.from_list([{"prompt": f"word {mark} {n}", "mark": mark} for n in range(2)])

    small = {"max_steps": 1, "per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 4}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_far_reward", "save_steps": 1}
    args = GRPOConfig("out", eval_strategy="steps", eval_steps=1, **small, **best)
    trainer = GRPOTrainer(
        str(tiny_model), marked, args, rows(0), {"near": rows(1), "far": rows(5).to_iterable_dataset()}
    )
    trainer.train()
    (logs,) = [entry for entry in trainer.state.log_history if "eval_reward" in entry]
    for found in (logs, trainer.evaluate()):
        means = [found[f"eval_{name}"] for name in ("near_reward", "far_rewards/marked/mean", "reward")]
        assert means == pytest.approx([1, 5, 3], abs=0.2)
    assert trainer.state.best_metric == logs["eval_far_reward"]
