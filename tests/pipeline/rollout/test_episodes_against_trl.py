"""One script on stock TRL and on the pipeline, with the model's turns scripted."""

import copy
from importlib.resources import files

import pytest
import torch
import trl
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoTokenizer

import pipeline
from tests.agents import TEMPLATE, make_agent_tokenizer
from tests.pipeline.rollout.scripted import Script, calling, save_scripted_model

pytestmark = pytest.mark.usefixtures("in_process")

BUDGET, RATE = 330, 0.5
METRICS = ("tools/call_frequency", "tools/failure_frequency", "completions/mean_length", "completions/max_length")
METRICS += ("completions/clipped_ratio", "completions/mean_terminated_length", "reward", "num_tokens")


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    return a + b


async def shout(text: str, times: int = 1) -> str:
    """Shout.

    Args:
        text: What.
        times: How often.
    """
    if not text:
        raise KeyError("nothing to shout")
    return text.upper() * times


class Counter:
    def reset(self, start, **row):
        self.count = start
        return f" It is at {start}."

    def step(self, by: int) -> int:
        """Count on.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    @property
    def doubled(self):
        return 2 * self.count

    def get_reward(self):
        return self.count / 10


class Echo:
    def reset(self, **row):
        self.row = row

    async def get_reward(self):
        return float(len(self.row))


WITH_TOOLS = {
    "first?": [
        ["<think>\nlet me add\n</think>\n\n" + calling("add", a=1, b=2), "<think>\nso\n</think>\n\nroom 3"],
        [calling("shout", text="hey") + calling("add", a="4", b=5) + calling("shout", text=""), "three calls"],
        [calling("missing"), calling("add", a=1), calling("add", a=1, b=1)],  # its last call is past the limit
        ["<tool_call>{broken</tool_call>"],
    ],
    "second?": [
        ["no call"],
        [calling("shout", text="x", times=BUDGET)],  # the result does not fit
        [calling("add", a=7, b=7), "cut off " * 60],
        [calling("shout", wrong=1) + calling("add", a=0, b=0), "done"],
    ],
}
WITH_ENVIRONMENTS = {
    "first?": [[calling("step", by=n), calling("step", by=1) + calling("add", a=n, b=1), "done"] for n in range(4)],
    "second?": [["none"], [calling("step", by=1), "not here"], [calling("add", a=1, b=1), "2"], ["none at all"]],
}


def train(library, model, folder, script, options, **agent):
    """Returns what the reward got, the step's logs, the gradient as SGD leaves it in the weights, and the contexts."""
    seen = {}

    def reward(prompts, completions, completion_ids, environments=(), **kwargs):
        doubled = [each.doubled if isinstance(each, Counter) else len(each.row) for each in environments]
        seen.update(copy.deepcopy({"prompts": prompts, "completions": completions, "ids": completion_ids}), env=doubled)
        return [len(ids) % 7 + len(messages) for ids, messages in zip(completion_ids, completions, strict=True)]

    class Scripted(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [script.reply(ids, n)[:BUDGET] for n, ids in enumerate(prompt_ids)], None, None

        def _compute_loss(self, model, inputs):
            masks = zip(inputs["completion_ids"], inputs["completion_mask"], inputs["tool_mask"], strict=True)
            seen["masks"] = {
                tuple(ids[: len(mask[real > 0])].tolist()): mask[real > 0].tolist() for ids, real, mask in masks
            }
            return super()._compute_loss(model, inputs)

    rows = [
        {"prompt": [{"role": "user", "content": "first?"}], "start": 3, "environment": "counter"},
        {"prompt": [{"role": "user", "content": "second?"}], "start": 0, "environment": "echo"},
    ]
    settings = {"num_generations": 4, "per_device_train_batch_size": 8, "max_steps": 1, "shuffle_dataset": False}
    settings |= {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0.0, "bf16": False, "use_cpu": True}
    settings |= {"max_completion_length": BUDGET, "max_tool_calling_iterations": 2, "logging_steps": 1}
    args = library.GRPOConfig(str(folder), **settings | options, disable_tqdm=True, save_strategy="no")
    kind = Scripted if library is trl else pipeline.GRPOTrainer
    tokenizer = AutoTokenizer.from_pretrained(model)
    trainer = kind(str(model), reward, args, Dataset.from_list(rows), processing_class=tokenizer, **agent)
    with script.playing() as samples:
        trainer.train()
    seen.setdefault("masks", {tuple(s.completion.ids): list(s.completion.loss_mask) for s in samples})
    before, after = load_file(model / "model.safetensors"), trainer.model.state_dict()
    gradient = torch.cat([(before[name] - after[name]).flatten() for name in before]) / RATE
    return seen, trainer.state.log_history[0], gradient, set(script.contexts)


def compare(tmp_path, template, episodes, options, overrides=(), **agent):
    tokenizer = make_agent_tokenizer(template)
    model = save_scripted_model(tmp_path / "model", tokenizer)
    theirs = train(trl, model, tmp_path / "trl", Script(tokenizer, episodes), options, **agent)
    options = options | {"overrides": list(overrides)}
    seen, logs, gradient, contexts = train(
        pipeline, model, tmp_path / "ours", Script(tokenizer, episodes), options, **agent
    )

    assert contexts == theirs[3]
    for key, expected in theirs[0].items():
        assert seen[key] == expected, key
    names = [*METRICS, *(name for name in theirs[1] if name.startswith("rewards/") and name.endswith("/mean"))]
    assert {name: logs[name] for name in names} == pytest.approx({name: theirs[1][name] for name in names})
    assert logs["loss"] == pytest.approx(theirs[1]["loss"], abs=1e-5)
    assert theirs[2].norm() > 1e-2
    assert (gradient - theirs[2]).norm() < 1e-3 * theirs[2].norm()
    return seen, logs


def test_plain_and_async_tools_on_a_template_that_strips_earlier_thinking(tmp_path):
    qwen3 = files("trl").joinpath("chat_templates/qwen3.jinja").read_text()
    seen, logs = compare(tmp_path, qwen3, WITH_TOOLS, {"loss_type": "dapo"}, tools=[add, shout])
    tokenizer = make_agent_tokenizer()
    assert "let me add" in tokenizer.decode(seen["ids"][0])
    assert tokenizer.encode(tokenizer.decode(seen["ids"][0])) != seen["ids"][0]
    assert [m["content"] for m in seen["completions"][1][1:4]] == ["9", "HEY", "{'error': \"'nothing to shout'\"}"]
    assert seen["completions"][2][1]["content"] == "{'error': 'Tool missing not found.'}"
    assert (logs["tools/over_budget_ratio"], logs["completions/clipped_ratio"]) == (1 / 8, 1 / 8)


@pytest.mark.parametrize("overrides", [[], ["environment_pool.min_workers=2"]], ids=["in the script", "on the pool"])
def test_several_environments_with_their_own_rewards(tmp_path, overrides):
    factories = {"counter": Counter, "echo": lambda: Echo()}
    options = {"loss_type": "grpo", "importance_sampling_level": "sequence"}
    seen, logs = compare(
        tmp_path, TEMPLATE, WITH_ENVIRONMENTS, options, overrides, tools=[add], environment_factory=factories
    )
    assert seen["env"] == [8, 10, 12, 14, 2, 2, 2, 2]
    assert (logs["rewards/Counter/mean"], logs["rewards/Echo/mean"]) == pytest.approx((0.55, 2))
