"""In the style of the GSM8K scripts of early 2025: a loaded model, chat prompts, and options that TRL has dropped."""

import os

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline import GRPOConfig, GRPOTrainer

NAME = os.environ["MODEL"]
SYSTEM = {"role": "system", "content": "answer"}

dataset = Dataset.from_list(
    [{"prompt": [SYSTEM, {"role": "user", "content": f"{n} plus 1"}], "answer": str(n + 1)} for n in range(9)]
)


def correct(prompts, completions, answer, **kwargs):
    return [2.0 * (gold in completion[0]["content"]) for completion, gold in zip(completions, answer, strict=True)]


def letters(completions):
    return [sum(map(str.isalpha, completion[0]["content"])) / 10 for completion in completions]


training_args = GRPOConfig(
    output_dir="outputs/maths",
    run_name="maths",
    learning_rate=2e-2,
    adam_beta2=0.99,
    weight_decay=0.1,
    warmup_ratio=0.1,
    lr_scheduler_type="cosine",
    optim="adamw_8bit",
    logging_steps=1,
    bf16=True,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=6,
    num_generations=4,
    max_prompt_length=64,
    max_completion_length=8,
    num_train_epochs=1,
    max_steps=None,
    save_steps=2,
    max_grad_norm=0.1,
    report_to="none",
    log_on_each_node=False,
    use_vllm=True,
    vllm_device="cuda:0",
    vllm_gpu_memory_utilization=0.35,
)
model = AutoModelForCausalLM.from_pretrained(NAME, torch_dtype=torch.bfloat16, attn_implementation="eager").to("cpu")
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|end|>{% endfor %}[assistant]"

trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=[correct, letters],
    reward_weights=[1.0, 0.5],
    args=training_args,
    train_dataset=dataset,
    peft_config=LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
)
result = trainer.train()
trainer.save_model(training_args.output_dir)
