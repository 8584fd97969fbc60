"""A tiny real model that calls tools, and a project for it."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from trl.chat_template_utils import qwen3_template

from tests.projects import write_lines, write_project
from tests.tiny import make_model

ROOMS = {"Ada": "1", "Bob": "2", "Cy": "3", "Dot": "4"}
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS_FILE = f'''
ROOMS = {ROOMS}


def lookup(name: str) -> str:
    """Find a guest's room.

    Args:
        name: The guest.
    """
    return ROOMS[name]


class Desk:
    def reset(self, name, **row):
        self.guest, self.asked = name, []
        return f"room of {{name}}?"

    def lookup(self, name: str) -> str:
        """Find a guest's room.

        Args:
            name: The guest.
        """
        self.asked.append(name)
        return ROOMS[name]

    def get_reward(self):
        return float(self.guest in self.asked)


def few_calls(environments, **kwargs):
    return [-len(environment.asked) / 10 for environment in environments]
'''


def call(tool="lookup", **arguments):
    return {"type": "function", "function": {"name": tool, "arguments": arguments}}


def make_agent_tokenizer(template=TEMPLATE):
    """As in Qwen's, the tags of a call are added tokens that are not special."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = [f'{{"name": "lookup", "arguments": {{"name": "{name}"}}}}\nroom of {name}?' for name in ROOMS]
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<|im_start|>", "<|im_end|>"], **options)
    tokenizer.train_from_iterator([*text, "system\nuser\nassistant\ntool\nlookup"], trainer)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokens = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, response_template=qwen3_template, **tokens
    )


def erratic_conversation(rng):
    """It calls `lookup` no, one or two times and then answers, and is wrong now and then."""
    name = rng.choice(list(ROOMS))
    messages = [{"role": "user", "content": f"room of {name}?"}]
    for _ in range(rng.choice([0, 1, 1, 1, 2])):
        asked = name if rng.random() < 0.8 else rng.choice(list(ROOMS))
        messages += [{"role": "assistant", "content": "", "tool_calls": [call(name=asked)]}]
        messages += [{"role": "tool", "content": ROOMS[asked]}]
    answer = ROOMS[name] if rng.random() < 0.6 else rng.choice("1234")
    return [*messages, {"role": "assistant", "content": answer}]


def save_agent(folder, conversation=erratic_conversation, steps=150):
    """A model that has been taught to imitate such conversations."""
    tokenizer, rng = make_agent_tokenizer(), random.Random(0)
    model = make_model(vocab_size=len(tokenizer), hidden_size=64, max_position_embeddings=512).train()

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(steps):
        chats = [conversation(rng) for _ in range(8)]
        batch = tokenizer.apply_chat_template(chats, tools=[call()], padding=True, return_tensors="pt")
        model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_agent_project(folder, model, environment=False, **sections):
    """With the plain tool `lookup`, or with the environment `Desk`, whose rows have no prompt."""
    if environment:
        agent = {"environment": "hotel.py:Desk", "rewards": [{"fn": "correctness"}, {"fn": "hotel.py:few_calls"}]}
    else:
        agent = {"tools": ["hotel.py:lookup"], "rewards": [{"fn": "correctness"}]}
    trl = {"num_generations": 4, "max_completion_length": 80, "max_steps": 2, "learning_rate": 0.01}
    data = {"train": "train.jsonl", "eval": "eval.jsonl"}
    write_project(folder, model, **{"data": data, "trl": trl} | agent | sections)
    (folder / "hotel.py").write_text(TOOLS_FILE)
    rows = [{"name": name, "answer": room} for name, room in ROOMS.items()]
    rows = rows if environment else [row | {"prompt": f"room of {row['name']}?"} for row in rows]
    write_lines(folder / "train.jsonl", rows[:2])
    write_lines(folder / "eval.jsonl", rows[2:])
    return folder
