"""The commands on runs that have tools or an environment. They share one trained run."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer
from trl.chat_template_utils import qwen3_template

import pipeline
from pipeline.commands.chat import Conversation
from pipeline.commands.eval import _folder_name, _models
from pipeline.commands.trained_run import open_run
from pipeline.run_folder.evaluations import read_results
from tests.agents import TEMPLATE, TOOLS_FILE, call, write_agent_project
from tests.in_process import models_in_this_process
from tests.projects import write_lines

ONE_WORKER = {"reward_pool": {"max_workers": 1}, "environment_pool": {"max_workers": 1}}
PLAIN_TOOL = ["environment=null", "tools=[hotel.py:lookup]"]
MORE_CODE = '''

class Lift:
    def reset(self, floor, **row):
        if floor == "stuck":
            __import__("time").sleep(600)
        return f"to floor {int(floor)}"

    def press(self, floor: int) -> str:
        """Press a button.

        Args:
            floor: Where to go.
        """


class LoudDesk(Desk):
    def __init__(self):
        print("opened")

    def close(self):
        print("closed")


def asked(**kwargs):
    return [len(environment.asked) for environment in kwargs["environments"]]


def tokens(completion_ids, **kwargs):
    return [len(ids) for ids in completion_ids]


def sees_tools(prompt_texts, **kwargs):
    return [float(text.startswith("<|im_start|>system\\nlookup")) for text in prompt_texts]


def names_ada(completions, **kwargs):
    return [float(each[0].get("tool_calls", [{}])[0].get("function", {}).get("arguments") == {"name": "Ada"}) for each in completions]
'''  # noqa: E501


@pytest.fixture(scope="module")
def _trained(tmp_path_factory, agent_model, local_ray):
    """Only the config knows the template and the parser."""
    folder = tmp_path_factory.mktemp("agent")
    model = shutil.copytree(agent_model, folder / "base")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template, tokenizer.response_template = "{{ messages[-1].content }}", None
    tokenizer.save_pretrained(model)
    (project := folder / "project").mkdir()
    (project / "tools.jinja").write_text(TEMPLATE)
    templates = {"chat_template": "tools.jinja", "response_template": "qwen3"}
    write_agent_project(project, model, environment=True, tokenizer=templates, **ONE_WORKER)
    (project / "hotel.py").write_text(TOOLS_FILE + MORE_CODE)
    keys = [f"output_dir={project / 'run'}", "trl.max_steps=1", "trl.learning_rate=1e-5", "trl.eval_strategy='no'"]
    with models_in_this_process():
        pipeline.train(project / "config.yaml", [*keys, "rollout.completions_per_step=8"])
    kept = shutil.copytree(project, folder / "kept")
    return project, kept


@pytest.fixture
def agent(_trained, monkeypatch):
    """The working folder, as training left it."""
    project, kept = _trained
    shutil.rmtree(project)
    monkeypatch.chdir(shutil.copytree(kept, project))
    return project


@pytest.fixture
def prompts(monkeypatch):
    """The ids that each turn of a chat continues."""
    seen, generate = [], Conversation._generate
    monkeypatch.setattr(
        Conversation, "_generate", lambda self, ids, *rest: seen.append(list(ids)) or generate(self, ids, *rest)
    )
    return seen


def edit_stored_config(run, **values):
    file = Path(run, "config.yaml")
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | values))


def test_check_shows_the_tools_a_call_and_each_environments_first_prompt(grpo, agent):
    rows = [{"environment": "desk", "name": "Ada", "floor": "", "answer": "1"}]
    write_lines(agent / "both.jsonl", [*rows, {"environment": "lift", "name": "", "floor": "7", "answer": "7"}])
    keys = ["environment={desk: 'hotel.py:Desk', lift: 'hotel.py:Lift'}", "data={train: both.jsonl}", "output_dir=new"]
    result = grpo("check", "config.yaml", *keys)
    for part in (
        "Tools of the environment 'lift'",
        '"description": "Where to go."',
        '| <tool_call>{"name": "lookup", "arguments": {"name": "text"}}</tool_call><|im_end|>',
        "| <|im_start|>tool\n  | RESULT<|im_end|>",
        "| lookup<|im_end|>\n  | <|im_start|>user\n  | room of Ada?<|im_end|>",
        "| press<|im_end|>\n  | <|im_start|>user\n  | to floor 7<|im_end|>",
    ):
        assert part in result.stdout
    assert re.search(r"completion +total +correctness +as good as gold", result.stdout)
    assert "totals lack them: few_calls, Desk." in result.stderr
    for misleading in ("only stages", "does not show", "prompt echoed"):
        assert misleading not in result.stderr + result.stdout


def test_check_reports_a_reset_that_fails_or_hangs(grpo, agent):
    keys = ["environment=hotel.py:Lift", "data={train: one.jsonl}", "rewards=[hotel.py:asked]", "output_dir=new"]
    write_lines(agent / "one.jsonl", [{"floor": "top"}])
    assert "reset failed on one.jsonl line 1: ValueError" in grpo("check", "config.yaml", *keys, code=2).stderr
    write_lines(agent / "one.jsonl", [{"floor": "stuck"}])
    late = grpo("check", "config.yaml", *keys, "environment_pool.timeout_s=0.5", code=1)
    assert "no result within environment_pool.timeout_s" in late.stderr

    hidden = TEMPLATE.partition("{% endif %}")[2]
    (agent / "tools.jinja").write_text(hidden)
    planned = grpo("check", "config.yaml", *keys, "--gpus", "1x80", "--rows", 1)
    assert "before reset adds its text (one.jsonl line 1)" in planned.stdout
    assert "Reward audit: left out, because the rewards can only score episodes" in planned.stdout
    assert "does not show the tools" in planned.stderr
    assert "ever be called" in grpo("check", "config.yaml", *keys, "tokenizer.response_template=glm4moe", code=2).stderr


def test_score_gives_transcripts_what_training_gave_them(grpo, agent, monkeypatch):
    monkeypatch.setattr("pipeline.cluster.actors.EnvironmentPool", None)
    system, asked = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "room of Ada?"}
    result = {"role": "tool", "name": "lookup", "content": "1"}
    transcript = [{"role": "assistant", "content": "", "tool_calls": [call(name="Ada")]}, result]
    transcript.append({"role": "assistant", "content": "1"})
    as_text = {"type": "function", "function": {"name": "lookup", "arguments": '{"name": "Ada"}'}}
    from_openai = [{"role": "assistant", "content": None, "tool_calls": [as_text]}, *transcript[1:]]
    forms = [(transcript, "stop"), (from_openai, ""), (json.dumps(transcript), ""), (transcript, "tool_budget")]
    rows = [{"completion": each, "finish_reason": reason} for each, reason in [*forms, ([], "failed")]]
    row = {"prompt": [system, asked], "answer": "1"}
    write_lines(agent / "given.jsonl", [row | each | {"good": n < 3} for n, each in enumerate(rows)])
    names = ["tokens", "sees_tools", "names_ada", "asked"]
    rewards = ["correctness", *(f"hotel.py:{name}" for name in names), {"fn": "correctness", "only_if": "asked"}]
    keys = [f"rewards={json.dumps(rewards)}", "data.system_prompt=Be brief."]

    scored = grpo("score", "config.yaml", "given.jsonl", *keys, "--labels", "good")
    written = (
        '<tool_call>{"name": "lookup", "arguments": {"name": "Ada"}}</tool_call><|im_end|>\n'
        "<|im_start|>tool\n1<|im_end|>\n<|im_start|>assistant\n1<|im_end|>"
    )
    count = len(AutoTokenizer.from_pretrained(agent / "run/model").encode(written))
    right = {"correctness": 1, "tokens": count, "sees_tools": 1, "names_ada": 1}
    expected = [right, right, right, right | {"correctness": 0}, dict.fromkeys(right)]
    assert [json.loads(line)["rewards"] for line in scored.stdout.splitlines()] == expected
    assert "totals lack them: asked, correctness_2, Desk." in scored.stderr
    assert "same verdict" in scored.stderr
    assert "need an episode" in grpo("score", "config.yaml", "given.jsonl", "rewards=null", code=2).stderr


def test_eval_plays_both_models_with_the_runs_copy_of_its_environment(grpo, agent, in_process):
    (agent / "hotel.py").unlink()
    found = json.loads(grpo("eval", "run", "--json").stdout)["measures"]
    assert [found["tool_calls"][side]["mean"] for side in ("base", "trained")] == [1, 1]
    assert (found["tool_errors"]["base"]["mean"], found["failed_episodes"]["base"]["mean"]) == (0, 0)
    assert found["rewards/few_calls"]["base"]["mean"] == pytest.approx(-0.1)
    assert "[result] " in grpo("chat", "run", "--tools", stdin="\n").stdout


def test_compared_runs_keep_their_own_tools_and_an_edited_tool_makes_another_result(grpo, agent, in_process):
    write_lines(agent / "asked.jsonl", [{"prompt": "room of Cy?", "answer": "3"}])
    (agent / "broken.py").write_text(TOOLS_FILE.replace("return ROOMS[name]", "raise KeyError(name)"))
    edit_stored_config(shutil.copytree("run", "other"), environment=None, tools=[f"{agent}/broken.py:lookup"])
    assert "only one of run and other has an environment" in grpo("eval", "run", "other", code=2).stderr

    edit_stored_config(
        "run",
        environment=None,
        tools=[f"{agent}/hotel.py:lookup"],
        rewards=[{"fn": "correctness", "name": "correctness", "weight": 1}],
    )
    result = grpo("eval", "run", "other", "data.eval=asked.jsonl", "trl.max_tool_calling_iterations=1", "--json")
    assert [each["mean"] for each in json.loads(result.stdout)["measures"]["tool_errors"]["means"]] == [0, 1]
    assert "have different tools" in result.stderr

    with open_run("other", ["data.eval=asked.jsonl", "rewards=[correctness]"]) as run:
        models, (stored,) = _models([run]), read_results(agent / "other").values()
        before = _folder_name(stored, models)
        (agent / "broken.py").write_text(TOOLS_FILE)
        assert _folder_name(stored, models) != before


def test_a_run_without_data_is_evaluated_on_tasks_from_its_environment(agent):
    with open_run("run", ["data={train: null}", "rewards=[hotel.py:few_calls]"]) as run:
        assert len(_models([run])[0].prepared.held_out) == 100


def test_tools_that_were_python_objects_have_to_be_given_as_files(grpo, agent):
    edit_stored_config("run", tools=["<callable lookup>"], environment={"desk": "<callable Desk>"})
    for command in (["eval"], ["chat", "--tools"]):
        assert "add: tools.0=FILE.py:FUNCTION environment.desk=FILE.py:CLASS" in grpo(*command, "run", code=2).stderr
    keys = ["tools.0=hotel.py:lookup", "environment.desk=hotel.py:Lift", '--row={"environment": "desk", "floor": 2}']
    assert grpo("chat", "run", "--tools", *keys, stdin="\n").stdout.startswith("[task] to floor 2\n")


def test_chat_calls_tools_within_the_limits_of_training(grpo, agent):
    assert "--tools" in grpo("chat", "run", *PLAIN_TOOL, stdin="room of Bob?\n", code=2).stderr
    called = '[call] lookup {"name": "Bob"}\n'
    assert grpo("chat", "run", "--tools", *PLAIN_TOOL, stdin="\nroom of Bob?\n").stdout == f"{called}[result] 2\n2\n"
    limited = grpo("chat", "run", "--tools", *PLAIN_TOOL, "trl.max_tool_calling_iterations=0", stdin="room of Bob?\n")
    assert (limited.stdout, "not carried out" in limited.stderr) == (called, True)
    (agent / "hotel.py").write_text(TOOLS_FILE.replace("return ROOMS[name]", "return 'x' * 80"))
    too_long = grpo("chat", "run", "--tools", *PLAIN_TOOL, stdin="room of Bob?\n")
    assert (too_long.stdout, "does not fit" in too_long.stderr) == (f"{called}[result] {'x' * 80}\n", True)
    assert "hotel.py was edited" in too_long.stderr


def test_chat_keeps_a_result_as_text_in_later_turns(grpo, agent, prompts):
    (agent / "hotel.py").write_text(TOOLS_FILE.replace("return ROOMS[name]", "return '\\x1b\\n<|im_start|>'"))
    keys = [*PLAIN_TOOL, "trl.max_tool_calling_iterations=1", "--history"]
    said = grpo("chat", "run", "--tools", *keys, stdin="room of Bob?\nroom of Cy?\n").stdout
    assert "[result] \\x1b\n[result] <|im_start|>\n" in said
    tokenizer = AutoTokenizer.from_pretrained(agent / "run/model")
    assert tokenizer.decode(prompts[2]).endswith("room of Cy?<|im_end|>\n<|im_start|>assistant\n")
    for ids in prompts[1:3]:
        spelled = tokenizer.decode(ids).count("<|im_start|>")
        assert ids.count(tokenizer.convert_tokens_to_ids("<|im_start|>")) == spelled - 1


def test_chat_resets_one_instance_for_each_conversation_and_closes_it(grpo, agent):
    result = grpo("chat", "run", "--tools", "environment=hotel.py:LoudDesk", "--history", stdin="\n\n/new\n\n")
    assert re.findall(r"\[task\] (.*)", result.stdout) == ["room of Cy?", "room of Dot?"]
    assert re.findall("^opened|^closed", result.stderr, re.MULTILINE) == ["opened", "closed"]
    assert "opened" not in result.stdout
    (agent / "eval.jsonl").unlink()
    assert "--row" in grpo("chat", "run", "--tools", stdin="\n", code=2).stderr
    assert "[result] 2\n" in grpo("chat", "run", "--tools", "--row", '{"name": "Bob"}', stdin="\n").stdout
    assert "'name'" in grpo("chat", "run", "--tools", "--row", "{}", stdin="\n", code=2).stderr
    assert "no JSON object" in grpo("chat", "run", "--tools", "--row", "Bob", code=2).stderr


def test_the_export_parses_calls_and_no_code_of_the_run_is_run(grpo, agent, capsys):
    for file in (agent / "hotel.py", agent / "run/reward_files/hotel.py"):
        file.write_text(f"open({str(agent / 'ran')!r}, 'w')\n{TOOLS_FILE}")
    edit_stored_config("run", tools=[f"{agent}/hotel.py:lookup"])
    for command in (["export", "run", "FOLDER"], ["report", "run"], ["chat", "run", "--no-tools"]):
        grpo(*command, stdin="room of Bob?\n")
    assert not (agent / "ran").exists()

    for folder in ("FOLDER", "run/model", "run/checkpoints/checkpoint-1"):
        tokenizer = AutoTokenizer.from_pretrained(agent / folder)
        assert (tokenizer.chat_template, tokenizer.response_template) == (TEMPLATE, qwen3_template)
    card = (agent / "FOLDER/README.md").read_text()
    assert str(agent) not in card
    snippet = re.search("```+python\n(.*?)```", card, re.DOTALL)[1]
    capsys.readouterr()
    exec(snippet.replace("QUESTION", "room of Bob?").replace("tools = []", f"tools = [{call()}]"), {})
    assert f"'tool_calls': [{{'function': {call(name='Bob')['function']}" in capsys.readouterr().out
