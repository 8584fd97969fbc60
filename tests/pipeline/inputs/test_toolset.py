"""Tools, environments and templates as a config gives them, up to the point where Ray would start."""

import json
import shutil

import pytest

from actors.errors import InputError
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from pipeline.inputs.reward_files import files_to_keep
from pipeline.run_folder.resume import config_changes, may_change
from tests.agents import TEMPLATE, write_agent_project
from tests.projects import write_lines

FAULTY = """
from hotel import Desk, lookup

def undocumented(name: str): ...

class NoReset: ...

class Silent:
    def reset(self): ...

def broken():
    raise ConnectionError("no server")
"""


@pytest.fixture
def agent(agent_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_agent_project(tmp_path, agent_model)
    (tmp_path / "faulty.py").write_text(FAULTY)
    return tmp_path


def prepared(*overrides):
    return prepare(load_config("config.yaml", overrides))


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["tools=[faulty.py:undocumented]"], "tools.0.*docstring"),
        (["tools=[hotel.py:lookpu]"], "tools.0.*'lookup'"),
        (["tools=[hotel.py:Desk]"], "tools.0.*function"),
        (["tools=[pyton]"], "'python'"),
        (["tools=[3]"], "tools.*file.py:name"),
        (["environment=hotel.py:Desk"], "two tools.*'lookup'"),
        (["environment=faulty.py:NoReset"], "environment.*reset"),
        (["environment=faulty.py:broken"], "environment.*no server"),
        (["environment=faulty.py:Silent", "rewards=null"], "get_reward"),
        (["environment={a: faulty.py:Silent}"], "line 1.*'environment'"),
        (["environment={a: faulty.py:Silent}", "data.train=null"], "data.train"),
        (["environment=faulty.py:Silent", "data.train=null", "trl.max_steps=-1"], "trl.max_steps"),
        (["environment=faulty.py:Silent", "environment_pool.max_instances=3"], "max_instances to 4"),
        (["rewards=[hotel.py:few_calls]"], "'environments'"),
        (["data.chat=false"], "data.chat"),
        (["tokenizer.chat_template='{{ messages[0].content }}'"], "tokenizer.chat_template"),
        (["tokenizer.chat_template=missing.jinja"], "missing.jinja"),
        (["tokenizer.response_template=qwen33"], "'qwen3'"),
        (["tokenizer.response_template={fields: 3}"], "tokenizer.response_template"),
        (["data.few_shot=[{role: user, content: a}, {role: assistant, tool_calls: [{}]}]"], "few_shot"),
    ],
)
def test_bad_input_is_refused_by_name(agent, overrides, named):
    with pytest.raises(InputError, match=named):
        prepared(*overrides)


def test_a_template_that_rewrites_earlier_turns_is_refused(agent):
    (agent / "counting.jinja").write_text("{{ messages | length }}" + TEMPLATE)
    with pytest.raises(InputError, match="earlier turns"):
        prepared("tokenizer.chat_template=counting.jinja")


def test_each_row_sees_the_tools_of_its_own_environment(agent):
    write_lines(agent / "train.jsonl", [{"environment": name, "answer": "1", "name": "Ada"} for name in "ab"])
    run = prepared("tools=[]", "environment={a: faulty.py:Silent, b: hotel.py:Desk}", "data.eval=null")
    assert ["lookup" in run.model.tokenizer.decode(row.ids) for row in run.train] == [False, True]
    assert [reward.name for reward in run.rewards] == ["correctness", "Desk"]
    assert run.train.longest == 512 - 80  # `reset` may use all the room that is left


def test_a_listed_environment_reward_is_not_added_again(agent):
    listed = "rewards=[{fn: environment_reward, weight: 3}]"
    run = prepared("tools=[]", "environment=hotel.py:Desk", listed)
    assert [reward.weight for reward in run.rewards] == [3]


def test_rows_that_differ_only_in_their_columns_can_be_held_out(agent):
    write_lines(agent / "train.jsonl", [{"name": f"guest {n}", "answer": "1"} for n in range(8)])
    run = prepared("tools=[]", "environment=hotel.py:Desk", "data.eval=null", "data.eval_fraction=0.25")
    assert (len(run.train), len(run.held_out), run.held_out.is_trained_on) == (6, 2, False)


def test_the_tools_files_are_kept_and_a_resume_may_move_them_but_not_swap_them(agent, monkeypatch):
    run = prepared()
    assert [name for name, _ in files_to_keep(run.user_code, []).values()] == ["reward_files/hotel.py"]
    saved = json.loads(json.dumps(run.config.plain()))
    monkeypatch.chdir(shutil.copytree(agent, agent.with_name(f"{agent.name}-moved")))
    moved = config_changes(saved, load_config("config.yaml", ["environment_pool.timeout_s=5"]))
    assert all(may_change(key, run) for key in moved)
    swapped = config_changes(saved, load_config("config.yaml", ["tools=[faulty.py:lookup]"]))
    assert [key for key in swapped if not may_change(key, run)] == ["tools.0"]
