"""Training prompts that are read as the run goes."""

import inspect
import itertools
import threading

import pytest
from datasets import Dataset, IterableDataset
from transformers import TrainerCallback

import pipeline
from actors.errors import InputError, RunError
from pipeline import GRPOConfig, GRPOTrainer
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from tests.projects import assert_same_run, read_lines

TRL = {"num_generations": 2, "max_completion_length": 4, "max_steps": 4, "learning_rate": 0.01}


def varied(completions):
    return [sum(map(ord, str(text))) % 7 for text in completions]


def numbers(count=None):
    return ({"prompt": f"number {n}"} for n in itertools.islice(itertools.count(), count))


@pytest.fixture
def config(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(inspect.getsource(varied))

    def with_stream(stream, trl=None, **data):
        return {
            "model": tiny_model,
            "output_dir": tmp_path / "run",
            "data": {"train": stream} | data,
            "rewards": [f"{tmp_path}/mine.py:varied"],
            "trl": TRL | (trl or {}),
            "rollout": {"completions_per_step": 4},
        }

    return with_stream


def read(config, count):
    prompts = prepare(load_config(config)).train
    prompts.read_to(count)
    return [row.content for row in prompts]


def test_only_the_first_batch_is_read_before_the_run(config):
    stream = numbers()
    run = prepare(load_config(config(stream)))
    assert next(stream) == {"prompt": "number 2"}
    assert [run.schedule.row(n) for n in range(8)] == list(range(8))
    assert {run.schedule.redraw(2, number)[0] for number in range(50)} == {0, 1, 2, 3}


def test_a_row_of_a_stream_becomes_the_same_prompt_as_a_row_of_a_list(config):
    rows = [{"Prompt": [{"role": "user", "content": f"number {n}"}], "Answer": n} for n in range(2)]
    streamed, listed = (prepare(load_config(config(each, system_prompt="be brief"))) for each in (iter(rows), rows))
    assert list(streamed.train) == list(listed.train)
    assert streamed.sampling == listed.sampling


def test_a_stream_that_ends_starts_again(config):
    stream = Dataset.from_list(list(numbers(3))).to_iterable_dataset()
    for each in (stream, numbers(3)):
        assert read(config(each, {"shuffle_dataset": False}), 7) == [f"number {n % 3}" for n in range(7)]


def test_a_stream_of_datasets_is_shuffled_as_in_trl(config):
    stream = Dataset.from_list(list(numbers(20))).to_iterable_dataset()
    assert read(config(stream, {"seed": 3}), 20) == [row["prompt"] for row in stream.shuffle(seed=3)]


def test_a_prompt_that_the_engines_have_no_room_for_is_dropped(config, caplog):
    rows = [*numbers(2), {"prompt": "long " * 5000}, {"prompt": "short"}]
    assert read(config(iter(rows)), 3)[-1] == "short"
    assert "Dropped data.train row 3" in caplog.text
    assert prepare(load_config(config(numbers(), max_prompt_tokens=50))).train.longest == 50


@pytest.mark.parametrize(
    ("stream", "keys", "message"),
    [
        (numbers(), {"trl": {"max_steps": -1}}, "Set trl.max_steps"),
        (numbers(), {"eval_fraction": 0.1}, "neither stages nor data.eval_fraction"),
        (numbers(), {"max_prompt_tokens": 1}, "1000 prompts in a row"),
        (numbers(), {"prompt_column": "question"}, "no column 'question'"),
        (numbers(0), {}, "has no rows"),
        (map(int, "x"), {}, "the stream failed"),
        ([{"name": "a", "path": numbers()}], {}, "data.train.0: a stream can only be the whole"),
    ],
)
def test_a_stream_that_cannot_be_used_is_refused(config, stream, keys, message):
    with pytest.raises(InputError, match=message):
        prepare(load_config(config(stream, **keys)))


def test_a_bad_row_ends_the_run_with_its_steps_saved_and_the_mended_stream_resumes(config, tmp_path, in_process):
    def train(stream, folder):
        values = config(stream) | {"lora": {"r": 2}, "output_dir": tmp_path / folder}
        return pipeline.train(values)

    with pytest.raises(RunError, match=r"data\.train row 6 has no column 'prompt'"):
        train(itertools.chain(numbers(5), [{"text": "a"}]), "run")
    assert (tmp_path / "run/checkpoints/checkpoint-2").is_dir()
    assert_same_run(train(numbers(), "run"), train(numbers(), "unbroken"))


LEVEL = {"now": 0, "threads": set()}


def levels():
    while True:
        LEVEL["threads"].add(threading.get_ident())
        yield {"prompt": f"level {LEVEL['now']}"}


@pytest.mark.parametrize(("staleness", "expected"), [(0, [0, 1, 2, 3]), (1, [0, 0, 0, 1])])
def test_a_callback_changes_the_stream(tiny_model, tmp_path, in_process, staleness, expected):
    class Curriculum(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            LEVEL["now"] = state.global_step

    LEVEL["now"] = 0
    overrides = [f"rollout.max_staleness={staleness}"]
    args = GRPOConfig(tmp_path, per_device_train_batch_size=4, overrides=overrides, **TRL)
    GRPOTrainer(str(tiny_model), varied, args, IterableDataset.from_generator(levels), callbacks=[Curriculum()]).train()
    batches = [{line["prompt"] for line in read_lines(file)} for file in sorted(tmp_path.glob("completions/train-*"))]
    assert batches == [{f"level {level}"} for level in expected]
    assert LEVEL["threads"] == {threading.get_ident()}
