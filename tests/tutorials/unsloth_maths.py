"""In the style of Unsloth's GSM8K notebooks: a model that was saved in 4 bits, a named template, and every save."""

import os

from datasets import Dataset

from pipeline import FastLanguageModel, GRPOConfig, GRPOTrainer, PatchFastRL, SamplingParams, is_bfloat16_supported
from pipeline.chat_templates import get_chat_template

PatchFastRL("GRPO", FastLanguageModel)

model, tokenizer = FastLanguageModel.from_pretrained(
    model_name=os.environ["MODEL"],
    max_seq_length=48,
    load_in_4bit=True,
    fast_inference=True,
    max_lora_rank=4,
    gpu_memory_utilization=0.6,
)
model = FastLanguageModel.get_peft_model(
    model, r=4, target_modules=["q_proj", "v_proj", "up_proj"], lora_alpha=8, use_gradient_checkpointing="unsloth"
)
tokenizer = get_chat_template(tokenizer, chat_template="chatml")
rows = [{"prompt": [{"role": "user", "content": f"{n} plus one"}], "answer": str(n + 1)} for n in range(4)]


def digits(prompts, completions, answer, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    return [2.0 * (gold in text) + sum(map(ord, text)) % 5 for text, gold in zip(texts, answer, strict=True)]


args = GRPOConfig(
    output_dir="outputs",
    use_vllm=True,
    learning_rate=1e-2,
    optim="adamw_8bit",
    bf16=is_bfloat16_supported(),
    fp16=not is_bfloat16_supported(),
    per_device_train_batch_size=1,
    num_generations=6,
    max_prompt_length=64,
    max_completion_length=20,
    max_steps=2,
    save_steps=2,
    logging_steps=1,
    report_to="none",
)
trainer = GRPOTrainer(
    model=model, processing_class=tokenizer, reward_funcs=[digits], args=args, train_dataset=Dataset.from_list(rows)
)
trainer.train()

FastLanguageModel.for_inference(model)
model.save_lora("saved_lora")
text = tokenizer.apply_chat_template(rows[0]["prompt"], tokenize=False, add_generation_prompt=True)
params = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=8, n=8, seed=0)
before = model.fast_generate([text], sampling_params=params, lora_request=None)[0].outputs
after = model.fast_generate(text, sampling_params=params, lora_request=model.load_lora("saved_lora"))[0].outputs
model.save_pretrained_merged("merged", tokenizer, save_method="merged_16bit")
