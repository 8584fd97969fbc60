import json
import socket

import pytest

from rewards import json_format, regex

PERSON = {
    "type": "object",
    "required": ["age"],
    "properties": {"age": {"$ref": "#/$defs/count"}},
    "$defs": {"count": {"type": "integer", "minimum": 0}},
}


def test_only_json_is_json():
    right = ['{"a": [1, null]}', " [] \n", '"</think>"', "9" * 5000, "<think>{</think>\n{}", "hm</think>{}"]
    wrong = ["", "NaN", '{"a": -Infinity}', "{'a': 1}", "[1,]", "{} {}", "Here: {}", "```json\n{}\n```", "<think>{}"]
    assert json_format(right + wrong) == [1] * len(right) + [0] * len(wrong)
    assert json_format(["hm</think>{}"], prompts=["Q"]) == [0]


def test_json_may_stand_in_one_fence_or_tag():
    right = ["{}", "Here:\n```json\n{}\n```\nDone.", '```\n["```"]\n```', "```python\nx\n```\n```JSON\n1\n```"]
    wrong = ["```json\n{\n```", "```json\n{}", "```json\n1\n```\n```json\n2\n```"]
    assert json_format(right + wrong, fenced=True) == [1] * 4 + [0] * 3
    assert json_format(["a <out>{}</out>", "{}", "<out>1</out><out>2</out>"], tag="out") == [1, 0, 0]
    assert json_format(["<out>\n```json\n{}\n```\n</out>"], tag="out", fenced=True) == [1]


def test_a_schema_is_a_mapping_or_a_file(tmp_path):
    (file := tmp_path / "person.json").write_text(json.dumps(PERSON))
    for schema in (PERSON, str(file)):
        assert json_format(['{"age": 3}', '{"age": -3}', '{"age": true}', "{}", "3"], schema=schema) == [1, 0, 0, 0, 0]


def test_a_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(ValueError, match="nothing is fetched"):
            json_format(["[1]"], schema={"items": {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/s.json"}})
        with pytest.raises(BlockingIOError):
            server.accept()


def test_wanted_patterns_earn_a_share_and_an_unwanted_one_nothing():
    texts = ["cat 1", "cat", "dog", "cat 1 Sorry"]
    assert regex(texts, wanted=["cat", r"\d"]) == [1, 0.5, 0, 1]
    assert regex(texts, wanted="cat", unwanted="sorry", ignore_case=True) == [1, 1, 0, 0]
    assert regex([*texts, " "], unwanted=["dog", "sorry"]) == [1, 1, 0, 1, 0]
    assert regex([[{"role": "assistant", "reasoning_content": "dog", "content": "cat"}]], unwanted="dog") == [0]


@pytest.mark.parametrize(
    ("reward", "options", "message"),
    [
        (json_format, {"schema": {"type": "text"}}, r"correct \$\.type"),
        (json_format, {"schema": {"pattern": "("}}, r"correct \$\.pattern"),
        (json_format, {"schema": {"$ref": "#/$defs/missing"}}, "not within it"),
        (json_format, {"schema": "missing.json"}, "cannot be read"),
        (json_format, {"tag": "<out>"}, "without angle brackets"),
        (regex, {}, "give wanted, unwanted or both"),
        (regex, {"wanted": ["a", "("]}, "wanted: '\\(' is not a regular expression"),
        (regex, {"unwanted": ""}, "empty pattern"),
    ],
)
def test_bad_options_are_refused_even_for_an_empty_completion(reward, options, message):
    with pytest.raises(ValueError, match=message):
        reward([""], **options)
