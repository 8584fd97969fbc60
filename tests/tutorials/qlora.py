"""In the style of a course: a 4-bit PeftModel, a loaded reward model, its own wandb run, and a second trainer."""

import os

import wandb
from datasets import Dataset
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig
from trl.rewards import think_format_reward

from pipeline import GRPOConfig, GRPOTrainer

NAME = os.environ["MODEL"]
tokenizer = AutoTokenizer.from_pretrained(NAME)
four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
model = prepare_model_for_kbit_training(
    AutoModelForCausalLM.from_pretrained(NAME, quantization_config=four_bits, device_map="auto")
)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.05, target_modules="all-linear"))
taste = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=1)
dataset = Dataset.from_list(
    [{"prompt": [{"role": "user", "content": f"{n} plus one"}], "completion": str(n + 1)} for n in range(6)]
)


def tokens(completions, **kwargs):
    print("The first:", ascii(completions[0]))
    return [len(tokenizer.encode(completion[0]["content"])) for completion in completions]


def arguments(output_dir, **more):
    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6, "logging_steps": 1}
    return GRPOConfig(output_dir, optim="paged_adamw_8bit", remove_unused_columns=False, **sizes, **more)


run = wandb.init(project="GRPO")
args = arguments("first", max_steps=2, learning_rate=0.01, fp16=True, report_to=["wandb"])
first = GRPOTrainer(model, [taste, tokens, think_format_reward], args, dataset, dataset.select([0]), tokenizer)
first.train()
summary = dict(run.summary)
wandb.finish()
after_first = {name: tensor.clone() for name, tensor in get_peft_model_state_dict(model).items()}

second = GRPOTrainer(first.model, tokens, arguments("second", max_steps=1, learning_rate=1e-5, beta=0.1), dataset)
second.train()
second.save_model()
answer = second.model.generate(**tokenizer("one", return_tensors="pt"), max_new_tokens=4)
