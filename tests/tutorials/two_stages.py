"""In the style of a curriculum: a callback adjusts a reward object, two trainers share a model, and it is merged."""

import dataclasses
import os

from datasets import Dataset
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from pipeline import GRPOConfig, GRPOTrainer

tokenizer = AutoTokenizer.from_pretrained(os.environ["MODEL"])
model = get_peft_model(AutoModelForCausalLM.from_pretrained(os.environ["MODEL"]), LoraConfig(r=4))
dataset = Dataset.from_dict({"prompt": ["one", "two", "three", "four"]})


class Alternating:
    def __init__(self):
        self.weight, self.states = 1.0, []

    def __call__(self, completions, trainer_state, **kwargs):
        self.states.append(dataclasses.asdict(trainer_state))
        return [self.weight * (number % 2) for number in range(len(completions))]


class Double(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        reward.weight *= 2
        first.beta += 0.5


def arguments(folder, **more):
    return GRPOConfig(folder, num_generations=4, max_completion_length=4, logging_steps=1, **more)


reward = Alternating()
args = arguments("first", max_steps=2, learning_rate=0.01, save_steps=7)
first = GRPOTrainer(model, reward, args, dataset, processing_class=tokenizer, callbacks=[Double()])
first.train()
after_first = {name: tensor.clone() for name, tensor in get_peft_model_state_dict(model).items()}

args = arguments("second", max_steps=1, learning_rate=1e-5)
second = GRPOTrainer(model, reward, args, dataset, processing_class=tokenizer)
second.reward_weights[0] = 3.0
second.train()
merged = model.merge_and_unload()
merged.save_pretrained("merged")
