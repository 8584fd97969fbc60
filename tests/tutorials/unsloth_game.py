"""In the style of Unsloth's game notebooks: a model with a vision tower, one prompt, and a reward that runs code."""

import os

from datasets import Dataset

from pipeline import (
    FastVisionModel,
    GRPOConfig,
    GRPOTrainer,
    check_python_modules,
    create_locked_down_function,
    execute_with_time_limit,
)

model, tokenizer = FastVisionModel.from_pretrained(os.environ["MODEL"], load_in_4bit=False, offload_embedding=True)
model = FastVisionModel.get_peft_model(model, r=2, finetune_vision_layers=False, finetune_mlp_modules=False)


@execute_with_time_limit(30)
def play(strategy):
    return strategy()


def wins(completions, **kwargs):
    """A tiny model writes no code, so its text becomes a string in a function."""
    sources = [f"def strategy(): return sum(map(ord, {each[0]['content']!r})) % 7" for each in completions]
    return [play(create_locked_down_function(each)) if check_python_modules(each)[0] else -1 for each in sources]


args = GRPOConfig(
    "outputs",
    per_device_train_batch_size=1,
    gradient_accumulation_steps=4,
    num_generations=4,
    max_completion_length=6,
    max_steps=1,
    logging_steps=1,
    loss_type="bnpo",
    epsilon_high=0.28,
    delta=1.5,
    unsloth_grpo_mini_batch=2,
)
dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": "one"}], "reasoning_effort": "low"}] * 20)
trainer = GRPOTrainer(model=model, processing_class=tokenizer, reward_funcs=[wins], args=args, train_dataset=dataset)
trainer.train()
