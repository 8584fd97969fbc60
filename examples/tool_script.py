"""The task of tool.yaml as a TRL script. With `from trl import GRPOConfig, GRPOTrainer`, it runs on stock TRL."""

import argparse
import json
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from rooms.hotel import lookup
from transformers import AutoTokenizer
from trl.chat_template_utils import qwen3_template

from pipeline import GRPOConfig, GRPOTrainer

ROOMS = Path(__file__).parent / "rooms"
CALL = {"type": "function", "function": {"name": "lookup", "arguments": {"name": "Anna"}}}
EXAMPLE = [
    {"role": "system", "content": "Call lookup, then give the room."},
    {"role": "user", "content": "Which room is Anna in?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "lookup", "content": "313"},
    {"role": "assistant", "content": "Anna is in room 313."},
]


def questions(file: str) -> Dataset:
    rows = map(json.loads, (ROOMS / file).read_text().splitlines())
    return Dataset.from_list(
        [row | {"prompt": [*EXAMPLE, {"role": "user", "content": row["question"]}]} for row in rows]
    )


def right_room(completions: list, answer: list[str], **kwargs: object) -> list[float]:
    last_messages = (completion[-1] for completion in completions)
    return [
        float(m["role"] == "assistant" and room in m["content"]) for m, room in zip(last_messages, answer, strict=True)
    ]


parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output-dir", default="runs/tool-script")
parser.add_argument("--seed", type=int, default=42)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.chat_template = (ROOMS / "tools.jinja").read_text()
tokenizer.response_template = qwen3_template

args = GRPOConfig(
    options.output_dir,
    seed=options.seed,
    learning_rate=4e-4,
    num_generations=8,
    per_device_train_batch_size=32,
    temperature=0.7,
    max_completion_length=64,
    max_tool_calling_iterations=1,
    max_steps=8,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=8,
    eval_on_start=True,
    num_generations_eval=1,
    bf16=False,
)
trainer = GRPOTrainer(
    options.model,
    right_room,
    args,
    train_dataset=questions("train.jsonl"),
    eval_dataset=questions("eval.jsonl"),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    tools=[lookup],
)
trainer.train()
