"""An Unsloth script with its imports changed. Run it with `python examples/unsloth_style.py`."""

import re
from pathlib import Path
from typing import Any

from datasets import Dataset

from pipeline import FastLanguageModel, GRPOConfig, GRPOTrainer, SamplingParams

model, tokenizer = FastLanguageModel.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", max_seq_length=128, load_in_4bit=True
)
model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, use_gradient_checkpointing="unsloth")


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Reply with only the final number."}, {"role": "user", "content": question}]


def right_number(completions: list[Any], answer: list[str], **kwargs: Any) -> list[float]:
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [gold]) for found, gold in zip(numbers, answer, strict=True)]


dataset = Dataset.from_json(str(Path(__file__).parent / "arithmetic/train.jsonl"))
dataset = dataset.map(lambda row: {"prompt": chat(row["question"])})
args = GRPOConfig(
    output_dir="runs/unsloth_style",
    learning_rate=2e-4,
    optim="adamw_8bit",
    per_device_train_batch_size=32,
    num_generations=8,
    max_completion_length=24,
    max_steps=12,
    logging_steps=1,
)
GRPOTrainer(model, right_number, args, dataset, processing_class=tokenizer).train()

model.save_lora("runs/unsloth_style/lora")
text = tokenizer.apply_chat_template(chat("What is 7 plus 5?"), tokenize=False, add_generation_prompt=True)
params = SamplingParams(temperature=0, max_tokens=24)
print(model.fast_generate(text, params, lora_request=model.load_lora("runs/unsloth_style/lora"))[0].outputs[0].text)
model.save_pretrained_merged("runs/unsloth_style/merged", tokenizer, save_method="merged_16bit")
