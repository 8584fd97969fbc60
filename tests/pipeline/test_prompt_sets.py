import datetime
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from actors.errors import InputError
from actors.scoring import checks
from pipeline import token_blocks
from pipeline.config_file import load_config
from pipeline.prompt_sets import check_rewards_on, read_tables, tokenise
from pipeline.prompts import prompt_ids
from pipeline.templating import Frames, render
from pipeline.word_ids import WordIds, splits_at_spaces
from tests.tiny import CHAT_TEMPLATE, make_tokenizer

SHOTS = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
THINKING = CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
TEMPLATES = [
    CHAT_TEMPLATE,
    CHAT_TEMPLATE.replace("m.content", "m.content | trim"),
    CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"),
    CHAT_TEMPLATE.replace("m.content", "m.content.replace('\\n\\n', '\\n')"),
    CHAT_TEMPLATE.replace("m.content", "m.content | tojson"),
]
PIECES = ["one", " ", "  ", "\n", "\t", "é", "\xa0", "\u3000", "я", "'s", "12", ".", "<|end|>", "</think>"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def load(train, template=CHAT_TEMPLATE, rewards=("correctness",), trl=None, tokenizer=None, **data):
    values = {"model": "a/b", "data": {"train": train} | data, "rewards": list(rewards), "trl": trl or {}}
    config, tokenizer = load_config(values, []), tokenizer or make_tokenizer()
    tokenizer.chat_template = template
    sets = tokenise(read_tables(config.data), config, tokenizer, None)
    return *sets, config, tokenizer


def questions(count):
    return [{"prompt": f"what is {n} plus one?", "answer": str(n + 1)} for n in range(count)]


def test_the_digest_is_the_one_that_run_folders_hold(tmp_path):
    rows = [
        {"prompt": "one é", "answer": 1.5, "Tags": {"b": [1], "a": None}},
        {"prompt": "x" * 99, "answer": "dropped"},
        {"prompt": SHOTS[:1], "day": datetime.date(2020, 1, 2), "thing": object()},
    ]
    assert (
        load(rows, max_prompt_tokens=40)[0].digest()
        == "616e02e5faba19fadf8d24a911d6240a07a414e0a519fff25af5ca4f1dd4c5b0"
    )
    (tmp_path / "a.csv").write_bytes(b',prompt,Answer \r\n0,"one\r\ntwo",007\r\n')
    train, *_ = load(str(tmp_path / "a.csv"), system_prompt="sum")
    assert train.digest() == "ccdcf93b4e417c54ce597a0ddb099bc28895a6543bf59fc4ee8f3aa08234fc7b"
    assert (train[0].content[-1]["content"], train[0].columns["answer"]) == ("one\ntwo", "007")


def test_examples_follow_the_system_message_whoever_gives_it():
    system, question = {"role": "system", "content": "sum"}, {"role": "user", "content": "six"}
    train, _, _, tokenizer = load([{"prompt": "six"}, {"prompt": [system, question]}], few_shot=SHOTS)
    assert [prompt.content for prompt in train] == [[*SHOTS, question], [system, *SHOTS, question]]
    train, *_ = load([{"prompt": "six"}], few_shot=SHOTS, system_prompt="sum")
    turns = "system: sum<|end|>user: one<|end|>assistant: two<|end|>user: six<|end|>"
    assert tokenizer.decode(list(train[0].ids)) == f"<s>{turns}assistant:"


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


def test_overlap_is_found_through_case_and_spacing(caplog):
    load(questions(3), eval=[{"prompt": "new"}, {"prompt": "What is 1  plus one? "}])
    assert "1 of the 2 held-out prompts are training prompts" in caplog.text
    assert "data.eval row 2" in caplog.text


def test_columns_answer_to_the_names_that_the_config_and_rewards_use():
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
    monkeypatch.setattr(checks, "_MOST_CHECKS", 3)
    rows = [{"prompt": f"q{n}", "answer": answer} for n, answer in enumerate(["1", "", "1", "", "2", "3", ""])]
    train, held_out, config, _ = load(rows)
    check_rewards_on(train, held_out, config.rewards, [])
    assert "will skip 2 of 5 rows" in caplog.text
    assert "(data.train row 2; data.train row 4)" in caplog.text
    assert "first 5 of 7 rows" in caplog.text


@pytest.fixture(scope="module")
def spacey():
    """Its tokens hold runs of spaces and line ends, as those of real models do."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([a + b + c for a in PIECES for b in PIECES for c in PIECES], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@given(st.lists(TEXTS, min_size=1, max_size=5).filter(any))
def test_words_tokenised_apart_give_the_tokenizers_ids(spacey, texts):
    assert splits_at_spaces(spacey)
    ids, bounds = WordIds(spacey).encode(texts)
    assert [ids[bounds[n] : bounds[n + 1]].tolist() for n in range(len(texts))] == spacey(texts)["input_ids"]


@pytest.mark.parametrize("token", [AddedToken("one two"), AddedToken("<x>", rstrip=True)])
def test_a_token_that_reaches_across_a_space_rules_that_out(token):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([token])
    assert not splits_at_spaces(tokenizer)


@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=40)
@given(texts=st.lists(TEXTS, min_size=1, max_size=3))
def test_a_frame_gives_what_the_template_does(spacey, template, texts):
    spacey.chat_template, messages = template, [{"role": "user", "content": text} for text in texts]
    frames = Frames(spacey, {})
    assert frames.text(SHOTS + messages, 2) == render(SHOTS + messages, spacey, {})
    assert frames.questions(SHOTS, texts) in (None, [render([*SHOTS, message], spacey, {}) for message in messages])


@pytest.mark.parametrize("data", [{}, {"few_shot": SHOTS, "system_prompt": "the sum"}])
@pytest.mark.parametrize("trap", [None, "template", "tokenizer"])
def test_a_large_set_gets_the_same_ids_even_where_a_shortcut_is_wrong(monkeypatch, data, trap):
    def loaded():
        tokenizer = make_tokenizer()
        if trap == "tokenizer":
            tokenizer.backend_tokenizer.normalizer = normalizers.Replace("plus one", "minus")
        template = CHAT_TEMPLATE.replace("m.content", "m.content.replace('plus', '+')")
        return load(rows, template if trap == "template" else CHAT_TEMPLATE, tokenizer=tokenizer, **data)

    rows = questions(token_blocks.BLOCK + 3 if trap is None else 20)
    rows[-1]["prompt"] = SHOTS[:1] if trap is None else "one"
    slow = loaded()[0]
    monkeypatch.setattr(token_blocks, "_SHORTCUTS_FROM", 1)
    train, _, config, tokenizer = loaded()
    train = pickle.loads(pickle.dumps(train))
    assert (list(train), train.lengths, train.digest()) == (list(slow), slow.lengths, slow.digest())
    assert train[-2].ids == prompt_ids(train[-2].content, "", config, tokenizer)
    assert bool(train._blocks[0].head) == (trap is None or (trap == "template" and not data))


@pytest.mark.parametrize(
    ("prompt", "notice"),
    [
        ("one", "Prompts are plain text"),
        ("user: one<|end|>assistant:", None),
        (SHOTS[:1], None),
        (SHOTS, "ends with the assistant's message"),
    ],
)
def test_a_form_of_prompt_that_may_be_a_slip_is_pointed_out(prompt, notice, caplog):
    load([{"prompt": prompt, "answer": "1"}])
    assert notice in caplog.text if notice else not caplog.text
