import datetime
import itertools
import json
import pickle
from types import SimpleNamespace
from unittest import mock

import numpy
import pandas
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.errors import InputError
from actors.scoring import checks
from pipeline.config.load import load_config
from pipeline.data.messages import looks_like_messages, read_messages
from pipeline.inputs import encoding, prompt_sets
from pipeline.inputs.encoding import prompt_ids
from pipeline.inputs.prompt_sets import DIGEST_VERSION, check_rewards_on, held_out_prompts, tokenise
from pipeline.inputs.tables import read_tables
from tests.tiny import CHAT_TEMPLATE, make_tokenizer

SHOTS = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
THINKING = CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
PIECES = ["one", " ", "  ", "\n", "\t", "é", "\xa0", "\u3000", "я", "'s", "12", ".", "<|end|>", "</think>"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join).filter(str.strip)


def load(train, template=CHAT_TEMPLATE, rewards=("correctness",), trl=None, **data):
    values = {"model": "a/b", "data": {"train": train} | data, "rewards": list(rewards), "trl": trl or {}}
    config, tokenizer = load_config(values, []), make_tokenizer()
    tokenizer.chat_template = template
    sets = tokenise(read_tables(config.data), config, tokenizer, None)
    return *sets, config, tokenizer


def questions(count):
    return [{"prompt": f"what is {n} plus one?", "answer": str(n + 1)} for n in range(count)]


def test_the_digest_is_the_one_that_run_folders_hold():
    rows = [
        {"prompt": "one é", "answer": 1.5, "Tags": {"b": [1], "a": None}},
        {"prompt": "x" * 99, "answer": "dropped"},
        {"prompt": SHOTS[:1], "day": datetime.date(2020, 1, 2), "thing": object()},
    ]
    assert (
        load(rows, max_prompt_tokens=40)[0].digest()
        == "616e02e5faba19fadf8d24a911d6240a07a414e0a519fff25af5ca4f1dd4c5b0"
    )


def test_an_old_digest_is_explained_only_by_what_is_now_read_differently(tmp_path):
    def explained(text, version=1):
        (tmp_path / "a.csv").write_text(text)
        train, _, config, tokenizer = load(str(tmp_path / "a.csv"))
        return train.explain("another digest", version, config, tokenizer)

    assert "repeat the header are skipped" in explained("prompt,answer\nq,1\nprompt,answer\n")
    assert explained("prompt,answer\nq,1\nprompt,answer\n", DIGEST_VERSION) is None
    assert explained("prompt,answer\nq,1\n") is None


def test_the_date_in_a_template_changes_neither_the_digest_nor_which_prompts_fit(monkeypatch):
    def on(day, rows, template="{{ strftime_now('%B') }} " + CHAT_TEMPLATE, **data):
        clock = type("Clock", (datetime.datetime,), {"now": staticmethod(lambda: day)})
        monkeypatch.setattr(prompt_sets, "datetime", SimpleNamespace(**vars(datetime) | {"datetime": clock}))
        return load(rows, template, chat=True, **data)

    may, december = datetime.datetime(2027, 5, 9), datetime.datetime(2027, 12, 9)
    rows = [{"prompt": "x" * size} for size in range(1, 40)]
    (first, *_), (later, _, _, tokenizer) = (on(day, rows, max_prompt_tokens=40) for day in (may, december))
    assert tokenizer.decode(list(later[0].ids)).startswith("December")
    assert (first.digest(), len(first)) == (later.digest(), len(later))
    assert on(december, rows[1:], max_prompt_tokens=40)[0].digest() != later.digest()

    old = on(may, rows, "May " + CHAT_TEMPLATE)[0].digest()  # version 1 hashed the ids of the day
    for day, written, data, is_explained in [
        (may, None, rows, True),
        (december, may, rows, True),
        (may, may, rows[1:], False),
    ]:
        train, _, config, tokenizer = on(day, data)
        assert bool(train.explain(old, 1, config, tokenizer, written)) == is_explained


CHAT = [{"role": "system", "content": 'It\'s a "sum"}\n{'}, {"role": "user", "content": "one é"}]
PARTS = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in CHAT]


@pytest.mark.parametrize("messages", [CHAT, PARTS])
def test_messages_are_read_as_each_library_saves_them(tmp_path, messages):
    dataset = Dataset.from_list([{"prompt": messages}])
    dataset.to_csv(tmp_path / "datasets.csv")
    pandas.DataFrame([{"prompt": messages}]).to_csv(tmp_path / "pandas.csv")
    pandas.DataFrame([{"prompt": json.dumps(messages, indent=1)}]).to_excel(tmp_path / "json.xlsx")
    by_key = {key: [message[key] for message in messages] for key in ("role", "content")}
    share_gpt = [
        {"from": who, "value": each["content"]} for who, each in zip(("system", "human"), messages, strict=True)
    ]
    expected = load([{"prompt": CHAT}])[0][0]
    for source in (
        *map(str, tmp_path.iterdir()),
        dataset,
        dataset.to_pandas(),
        [{"prompt": by_key}],
        [{"prompt": share_gpt}],
    ):
        (prompt,) = load(source)[0]
        assert (prompt.content, prompt.ids) == (CHAT, expected.ids), source


@given(st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": st.text()}), min_size=1, max_size=3))
def test_any_messages_survive_being_written_as_text(messages):
    for text in (json.dumps(messages), str(messages), str(numpy.array(messages))):
        assert looks_like_messages(text)
        assert read_messages(text) == messages


def test_a_template_that_reads_parts_gets_them_and_a_picture_is_refused():
    template = "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
    train, _, _, tokenizer = load([{"prompt": PARTS[1:]}], template)
    assert tokenizer.decode(list(train[0].ids)) == "[one é]"
    with pytest.raises(InputError, match=r"row 1.*a part that is not text"):
        load([{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}])


def test_text_is_taken_for_messages_only_if_it_is_nothing_else():
    texts = [f"{json.dumps(CHAT)} Write this as YAML.", '[{"role": "admin"}]']
    assert [prompt.content for prompt in load([{"prompt": text} for text in texts])[0]] == texts
    assert load([{"prompt": json.dumps(CHAT)}], chat=False)[0][0].content == json.dumps(CHAT)
    with pytest.raises(InputError, match=r"row 2.*not valid JSON"):
        load([{"prompt": "one"}, {"prompt": json.dumps(CHAT)[:-5]}])


@pytest.mark.parametrize("form", [list, Dataset.from_list, lambda rows: pandas.DataFrame(rows).map(json.dumps)])
def test_each_rows_tools_and_options_reach_the_template(form):
    rows = [
        {"prompt": SHOTS[:1], "tools": [], "chat_template_kwargs": {}},
        {"prompt": SHOTS[:1], "tools": [{"bell": {"loud": 1}}], "chat_template_kwargs": {"enable_thinking": False}},
        {"prompt": SHOTS[:1], "tools": [{"lamp": {"on": 2}}], "chat_template_kwargs": {}},
    ]
    template = "{% if tools is not none %}{{ tools | tojson }}{% endif %}" + THINKING
    train, _, _, tokenizer = load(form(rows), template, trl={"chat_template_kwargs": {"enable_thinking": True}})
    turn = "<s>user: one<|end|>assistant:"
    assert [tokenizer.decode(list(prompt.ids)) for prompt in train] == [
        turn,
        '[{"bell": {"loud": 1}}]' + turn + "<think></think>",
        '[{"lamp": {"on": 2}}]' + turn,
    ]


def test_tools_that_the_model_cannot_see_draw_a_warning(caplog):
    load([{"prompt": SHOTS[:1]}, {"prompt": SHOTS[:1], "tools": [{"a": 1}]}, {"prompt": "one", "tools": [{"a": 1}]}])
    assert "row 2 on, the model does not see 'tools', which the model's chat template does not use" in caplog.text
    assert "row 3 on, the model does not see 'tools', because the prompt is plain text" in caplog.text


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_dotted_name_reaches_inside_a_column(tmp_path, suffix):
    rows = [{"info": {"asked": ["one"], "hint": "h"}, "reward_model": {"style": "rule", "ground_truth": "007"}}]
    getattr(pandas.DataFrame(rows), f"to_{suffix}")(path := str(tmp_path / f"a.{suffix}"))
    judge = {"fn": "judge", "args": {"rubric": "Is {info.hint} used?", "model": "a/b"}}
    rewards = [{"fn": "correctness", "args": {"column": "reward_model.ground_truth"}}, judge]
    train, held_out, config, _ = load(path, rewards=rewards, prompt_column="info.asked.0")
    check_rewards_on(train, held_out, config.rewards[:1], [])
    (prompt,) = train
    assert (prompt.content, prompt.columns["reward_model.ground_truth"], prompt.columns["info.hint"]) == (
        "one",
        "007",
        "h",
    )


def test_examples_follow_the_system_message_whoever_gives_it():
    system, question = {"role": "system", "content": "sum"}, {"role": "user", "content": "six"}
    train, _, _, tokenizer = load([{"prompt": "six"}, {"prompt": [system, question]}], few_shot=SHOTS)
    assert [prompt.content for prompt in train] == [[*SHOTS, question], [system, *SHOTS, question]]
    train, *_ = load([{"prompt": "six"}], few_shot=SHOTS, system_prompt="sum")
    turns = "system: sum<|end|>user: one<|end|>assistant: two<|end|>user: six<|end|>"
    assert tokenizer.decode(list(train[0].ids)) == f"<s>{turns}assistant:"


def test_an_examples_answer_may_be_a_number():
    shots = [SHOTS[0], SHOTS[1] | {"content": 1.5}, SHOTS[0], SHOTS[1] | {"content": 2}]
    train, *_ = load(questions(1), few_shot=shots)
    assert [message["content"] for message in train[0].content[:4]] == ["one", "1.5", "one", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"few_shot": SHOTS[:1]}, "add the assistant's answer"),
        ({"few_shot": SHOTS[::-1]}, "message 1 should be"),
        ({"few_shot": SHOTS, "chat": False}, "few_shot needs the chat template"),
        ({"eval_fraction": 1}, "eval_fraction"),
        ({"eval_fraction": 0.5}, "two different prompts"),
        ({"eval_fraction": 0.5, "eval": questions(1)}, "remove one"),
        ({"chat": True, "trl": {"chat_template_kwargs": {"tokenize": True}}}, "set by the run"),
        ({"chat": True, "template": "{{ raise_exception('no') }}"}, "row 1: the model's template"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        load(questions(1), **options)


def test_a_template_option_takes_effect_or_draws_a_warning(caplog):
    trl = {"chat_template_kwargs": {"enable_thinking": False}}
    train, _, _, tokenizer = load(questions(1), THINKING, trl=trl, chat=True)
    assert tokenizer.decode(list(train[0].ids)).endswith("assistant:<think></think>")
    assert not caplog.text
    load(questions(1), trl=trl, chat=True)
    assert "enable_thinking has no effect: the model's chat template does not use it" in caplog.text
    load(questions(1), THINKING, trl=trl, chat=False)
    assert "the prompts are plain text" in caplog.text


def test_a_held_out_share_keeps_copies_together_whatever_the_seed_and_order():
    def sides(rows, **options):
        train, held_out, *_ = load(rows, eval_fraction=0.1, **options)
        return [sorted(int(prompt.columns["answer"]) for prompt in side) for side in (train, held_out)]

    rows = questions(30) + [row | {"prompt": f" {row['prompt'].upper()}"} for row in questions(30)]
    train, held_out = sides(rows)
    assert held_out == [1, 1, 10, 10, 15, 15]  # a run that resumes depends on it
    assert sorted(train + held_out) == sorted([*range(1, 31)] * 2)
    assert sides(rows[::-1], trl={"seed": 7, "data_seed": 8}) == [train, held_out]
    assert sides(rows, max_eval_prompts=1)[0] == train
    assert len(load(questions(2), eval_fraction=0.01)[1]) == len(load(questions(2), eval_fraction=0.99)[0]) == 1


def test_copies_of_training_rows_are_left_out_of_the_held_out_rows(tmp_path, caplog):
    other_answer, other_case = questions(2)[1] | {"answer": "9"}, {"prompt": "What is 1  plus one? ", "answer": "2"}
    pandas.DataFrame([questions(1)[0], other_answer, other_case, *questions(6)[2:]]).to_csv(tmp_path / "a.csv")
    train = [row | {"answer": int(row["answer"]), "id": 1} for row in questions(3)]
    _, held_out, config, tokenizer = load(train, eval=str(tmp_path / "a.csv"), max_eval_prompts=3)
    for prompts in (held_out, held_out_prompts(config, tokenizer, None)):
        assert [prompt.columns["answer"] for prompt in prompts] == ["9", "2", "4"]
        assert (prompts.left_out, prompts.is_trained_on) == (2, False)
    assert "Left out 2 of the 7 held-out rows" in caplog.text
    assert "2 of the 3 held-out prompts are training prompts too" in caplog.text


def test_held_out_rows_that_are_all_trained_on_are_kept_and_marked():
    _, held_out, *_ = load(questions(3), eval=questions(2))
    assert (len(held_out), held_out.left_out, held_out.is_trained_on) == (2, 0, True)


def test_what_the_stages_train_on_decides_which_rows_are_copies():
    values = {"data": {"train": questions(1), "eval": questions(4)}, "stages": [{"data": questions(3)[1:]}]}
    config = load_config({"model": "a/b", "rewards": ["correctness"]} | values)
    assert [prompt.columns["answer"] for prompt in held_out_prompts(config, make_tokenizer(), None)] == ["1", "4"]


def test_held_out_rows_can_be_evaluated_without_the_training_data(caplog):
    config = load_config(
        {"model": "a/b", "rewards": ["correctness"], "data": {"train": "<list>", "eval": questions(2)}}
    )
    assert len(held_out_prompts(config, make_tokenizer(), None)) == 2
    assert "cannot be looked for" in caplog.text


def test_columns_are_found_under_the_names_that_the_config_and_rewards_use():
    def mine(completions, answer, ANSWER): ...

    rewards = [mine, {"fn": "correctness", "args": {"column": "Gold"}}]
    rows = [{"QUESTION ": "one", "ANSWER": "1", " gold": "2"}]
    train, held_out, config, _ = load(rows, rewards=rewards, prompt_column="Question")
    check_rewards_on(train, held_out, config.rewards, [])
    assert [train[0].columns[name] for name in ("answer", "ANSWER", "Gold")] == ["1", "1", "2"]
    with pytest.raises(InputError, match="'prompt' could be 'Prompt' or 'PROMPT'"):
        load([{"Prompt": "one", "PROMPT": "two"}])


def test_row_checks_count_every_copy_and_say_where_they_stop(caplog, monkeypatch):
    caplog.set_level("INFO", "grpo")
    monkeypatch.setattr(checks, "time", SimpleNamespace(thread_time=itertools.count(step=3).__next__))  # 3 checks fit
    rows = [{"prompt": f"q{n}", "answer": answer} for n, answer in enumerate(["1", "", "1", "", "2", "3", ""])]
    train, held_out, config, _ = load(rows)
    check_rewards_on(train, held_out, config.rewards, [])
    assert "will skip 2 of 5 rows" in caplog.text
    assert "(data.train row 2; data.train row 4)" in caplog.text
    assert "first 5 of 7 rows" in caplog.text


def test_a_slow_machine_accepts_and_refuses_the_same_data_as_a_fast_one(caplog, monkeypatch):
    monkeypatch.setattr(checks, "time", SimpleNamespace(thread_time=itertools.count(step=6).__next__))  # 1 check fits
    rows = [{"prompt": f"q{n}", "answer": answer} for n, answer in enumerate(["", " ", "  ", "1", "2"])]
    train, held_out, config, _ = load(rows)
    check_rewards_on(train, held_out, config.rewards, [])
    assert "first 4 of 5 rows" in caplog.text
    train, held_out, config, _ = load(rows[:3])
    with pytest.raises(InputError, match="in every row"):
        check_rewards_on(train, held_out, config.rewards, [])


def test_a_gold_answer_that_math_verify_cannot_parse_is_named_but_not_refused(caplog):
    golds = ["x^2 + 1", "x^{2} +^ \\frac{1}", "x < 0 \\text{ or } x > 5", "Paris"]
    train, held_out, config, _ = load([{"prompt": f"q{n}", "answer": gold} for n, gold in enumerate(golds)])
    check_rewards_on(train, held_out, config.rewards, [])
    assert "cannot parse the gold answer in 1 of the first 4 rows (data.train row 2)" in caplog.text


@pytest.mark.parametrize("data", [{}, {"few_shot": SHOTS, "system_prompt": "the sum"}])
@settings(max_examples=30)
@given(prompts=st.lists(TEXTS | TEXTS.map("<s>{}".format) | st.just(SHOTS[:1]), min_size=1, max_size=8))
def test_prompts_get_the_same_ids_in_blocks_as_one_at_a_time(data, prompts):
    with mock.patch.object(encoding, "BLOCK_SIZE", 3):
        train, _, config, tokenizer = load([{"prompt": prompt} for prompt in prompts], **data)
        train = pickle.loads(pickle.dumps(train))
        expected = [prompt_ids(row.content, "", config, tokenizer) for row in train]
        assert [row.ids for row in train] == expected
    assert train.lengths == list(map(len, expected))
    assert len(train) == len(prompts)


def test_a_system_prompt_is_not_stored_for_every_row():
    short, long = (load(questions(200), system_prompt=text)[0] for text in ("sum", "sum " * 200))
    assert long.longest > 200
    assert len(pickle.dumps(long)) < len(pickle.dumps(short)) + 5000


def test_a_row_that_the_template_refuses_is_named_among_good_ones():
    template = "{{ raise_exception('no') if '3' in messages[0].content }}" + CHAT_TEMPLATE
    with pytest.raises(InputError, match=r"data\.train row 4: "):
        load(questions(6), template, chat=True)


@pytest.mark.parametrize(
    ("prompt", "notice"),
    [
        ("one", "Prompts are plain text"),
        ("user: one<|end|>assistant:", None),
        (SHOTS[:1], None),
        (SHOTS, "ends with the assistant's message"),
    ],
)
def test_a_form_of_prompt_that_may_be_a_mistake_draws_a_warning(prompt, notice, caplog):
    load([{"prompt": SHOTS[:1]}, {"prompt": prompt}])
    assert (notice in caplog.text) if notice else (caplog.text == "")
