"""In the style of Unsloth's notebooks for base models: a template of its own, supervised steps, and then GRPO."""

import os

from datasets import Dataset
from peft import get_peft_model_state_dict

from pipeline import FastLanguageModel, GRPOConfig, GRPOTrainer, SamplingParams, SFTConfig, SFTTrainer

LONGEST = 32
model, tokenizer = FastLanguageModel.from_pretrained(os.environ["MODEL"], LONGEST)
model = FastLanguageModel.get_peft_model(model, r=4, lora_alpha=8, random_state=7)
tokenizer.chat_template = (
    "{% for m in messages %}{{ m.content + (eos_token if m.role == 'assistant' else '') }}{% endfor %}"
    "{% if add_generation_prompt %} answer{% endif %}"
)
chats = [[{"role": "user", "content": f"{word} plus one"}] for word in ("one", "two", "three", "four")]
examples = [[*chat, {"role": "assistant", "content": " answer five"}] for chat in chats]

SFTTrainer(
    model=model,
    tokenizer=tokenizer,
    train_dataset=Dataset.from_dict({"text": tokenizer.apply_chat_template(examples, tokenize=False)}),
    dataset_text_field="text",
    args=SFTConfig("warm_up", max_steps=2, learning_rate=1e-2, optim="adamw_8bit", warmup_ratio=0.1, report_to="none"),
).train()
warm = {name: tensor.clone() for name, tensor in get_peft_model_state_dict(model).items()}
model.generate(**tokenizer("one", return_tensors="pt").to(model.device), max_new_tokens=4)

dataset = Dataset.from_dict({"prompt": chats})
tokenized = dataset.map(
    lambda rows: {"tokens": tokenizer.apply_chat_template(rows["prompt"], add_generation_prompt=True)}, batched=True
)
longest_prompt = max(map(len, tokenized["tokens"]))
sampling = SamplingParams(min_p=0.1, top_k=-1, seed=7, stop=[tokenizer.eos_token], include_stop_str_in_output=True)
args = GRPOConfig(
    "outputs",
    vllm_sampling_params=sampling,
    learning_rate=1e-5,
    per_device_train_batch_size=4,
    num_generations=4,
    max_prompt_length=longest_prompt,
    max_completion_length=LONGEST - longest_prompt,
    max_steps=1,
)


def letters(completions, **kwargs):
    return [sum(map(ord, completion[0]["content"])) % 7 for completion in completions]


GRPOTrainer(model=model, processing_class=tokenizer, reward_funcs=letters, args=args, train_dataset=dataset).train()
model.save_pretrained("adapter")
