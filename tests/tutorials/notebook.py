"""In the style of a notebook: a model changed in memory, callbacks, evaluation, and a second trainer."""

import os

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback

from pipeline import GRPOConfig, GRPOTrainer


def share_of(wanted):
    def share(completion_ids, **kwargs):
        return [sum(token in wanted for token in ids) / len(ids) for ids in completion_ids]

    return share


class StopAtThree(TrainerCallback):
    def __init__(self):
        self.heard = []

    def on_step_end(self, args, state, control, **kwargs):
        self.heard.append(state.global_step)
        control.should_training_stop = state.global_step == 3

    def on_train_end(self, args, state, control, **kwargs):
        self.heard.append("end")


model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"])
with torch.no_grad():
    model.model.norm.weight.fill_(0.5)
data = Dataset.from_dict({"prompt": ["one", "two", "three", "four", "five", "six"]}).train_test_split(2, seed=0)

args = GRPOConfig("notebook", num_generations=4, max_completion_length=6, logging_steps=1, learning_rate=1e-3)
args.max_steps, args.eval_strategy, args.eval_steps = 10, "steps", 2
stopper = StopAtThree()
first = GRPOTrainer(model, share_of(range(100, 200)), args, data["train"], data["test"])
first.add_callback(stopper)
first.train()
scores = first.evaluate()
after_first = {name: tensor.clone() for name, tensor in model.state_dict().items()}

second = GRPOTrainer(
    model=first.model,
    reward_funcs=lambda completions, **kwargs: [float(len(text)) for text in completions],
    args=GRPOConfig("notebook", num_generations=4, max_completion_length=6, max_steps=1, learning_rate=1e-5),
    train_dataset=data["train"].to_iterable_dataset(),
)
second.train()
answer = second.model.generate(**second.processing_class("one", return_tensors="pt"), max_new_tokens=4)
