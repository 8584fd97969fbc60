"""Configs as people write and save them."""

import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import InputError
from pipeline.config import yaml_text
from pipeline.config.load import load_config

START = "model: a/b\nrewards: [correctness]\n"
EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
NUMBER_LIKE = st.text("-+._0189eEox:", max_size=6)
WORDS = st.sampled_from(["no", "Off", "y", "null", "2020-01-01", "=", "<<", "a #b", "é\x85\u2028"]) | NUMBER_LIKE
VALUES = WORDS | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none() | st.text()


@pytest.fixture
def load(tmp_path):
    def from_text(text, *overrides, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes((START + text).encode(encoding))
        return load_config(tmp_path / "config.yaml", overrides)

    return from_text


def test_numbers_and_words_are_what_they_look_like(load):
    trl = "{max_steps: 010, learning_rate: 2e-4, save_strategy: no, run_name: 1.10, chat_template_kwargs: {think: no}}"
    config = load(f"data: {{train: a/c, chat: yes}}\ntrl: {trl}\nhealth: {{kl: off}}", "trl.seed=0123")
    assert (config.trl.max_steps, config.trl.learning_rate, config.trl.seed) == (10, 2e-4, 123)
    assert (config.trl.save_strategy, config.health.kl, config.trl.run_name) == ("no", "off", "1.10")
    assert (config.trl.chat_template_kwargs, config.data.chat) == ({"think": False}, True)


def test_a_judges_cache_is_switched_off_and_not_named_off():
    (judge,) = yaml_text.parse("[{fn: judge, args: {cache: off, judges: [{structured: no}]}}]", "", "rewards")
    assert judge["args"] == {"cache": False, "judges": [{"structured": False}]}


@pytest.mark.parametrize("text", ["5", "1.10", "007", "true", "1e3", "2020-01-01"])
def test_an_examples_answer_stays_as_it_is_typed(load, text):
    config = load(
        f"data:\n  train: a/c\n  few_shot: [{{role: user, content: q}}, {{role: assistant, content: {text}}}]"
    )
    assert config.data.few_shot[1]["content"] == text


@pytest.mark.parametrize(
    "text",
    [
        "data:\n  system_prompt: Answer after #### alone.\n  train: a/c",
        "data:\n  system_prompt: # Role\n  train: a/c",
        "data:\n  system_prompt: End with\n    #### 42\n  train: a/c",
        "data:\n  few_shot:\n  - role: assistant\n    content: It is 5 #### 5",
        "stages:\n- rewards:\n  - fn: judge\n    args:\n      rubric: Is it rule #1?",
    ],
)
def test_a_comment_that_would_cut_a_prompt_or_a_rubric_is_refused(load, text):
    with pytest.raises(InputError, match=r"line \d: YAML would cut .* Put the text in quotes"):
        load(text)


@pytest.mark.parametrize("prompt", ["'In C# #1' # why", "|- # why\n    In C# #1", "# why\n    'In C# #1'"])
def test_other_comments_stay_legal(load, prompt):
    config = load(f"data:\n  train: a/c # why\n  system_prompt: {prompt}\n  # why\n  prompt_column: q # why")
    assert (config.data.system_prompt, config.data.prompt_column) == ("In C# #1", "q")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows_is_read(load, encoding):
    text = "data:\r\n  train: a/c\r\n  system_prompt: Café – 5 €\r\n  # why\r\n"
    assert load(text, encoding=encoding).data.system_prompt == "Café – 5 €"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trl: &t {lr_scheduler_kwargs: *t}", "an alias makes trl.lr_scheduler_kwargs hold itself"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases make"),
        ("tune: " + "[" * 5000 + "]" * 5000, "line 3: it is nested past 64 levels"),
        ("data:\n\ttrain: a", "Indent with spaces"),
        ("data:\xa0x\ntrl: {}", "no-break spaces"),
    ],
    ids=["loop", "growth", "depth", "tab", "no-break"],
)
def test_yaml_that_cannot_be_read_is_refused_with_the_cause(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_aliases_and_merges_work():
    assert yaml_text.parse("a: &a {b: 1, c: 2}\nd: {<<: *a, c: 3}", "")["d"] == {"b": 1, "c": 3}


def test_a_list_of_files_is_relative_to_the_config_unless_it_is_overridden(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    source = load("data: {train: [a.csv, b.csv]}", "data.train.1=c.csv", "data.train.split=train[:5]").data.train
    assert (source.path, source.split) == ([str(tmp_path / "a.csv"), str(tmp_path / "here/c.csv")], "train[:5]")


@given(st.dictionaries(WORDS, VALUES, max_size=5))
def test_a_config_that_was_stored_as_yaml_1_1_reads_back_the_same(args):
    values = {"rewards": [{"args": args}], "trl": {"chat_template_kwargs": args}, "run": {"format_version": 1}}

    class Dumper(yaml.SafeDumper):
        def resolve(self, kind, value, implicit):
            """The first release also quoted text with an exponent."""
            is_quoted = kind is yaml.ScalarNode and implicit[0] and EXPONENT.match(value)
            return "tag:yaml.org,2002:float" if is_quoted else super().resolve(kind, value, implicit)

    assert yaml_text.parse(yaml.dump(values, Dumper=Dumper), "") == values


@given(st.dictionaries(WORDS, VALUES, max_size=5))
def test_what_is_written_means_the_same_in_yaml_1_1_and_1_2(values):
    assert yaml_text.parse(yaml_text.dump(values), "") == yaml.safe_load(yaml_text.dump(values)) == values
