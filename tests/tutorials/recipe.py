"""In the style of a recipe for a cluster: parsed arguments, a model's name, templated prompts and a reward model."""

import os
from dataclasses import dataclass

from datasets import Dataset
from transformers import AutoTokenizer
from transformers.trainer_utils import get_last_checkpoint
from trl import ModelConfig, TrlParser, get_peft_config

from pipeline import GRPOConfig, GRPOTrainer


@dataclass
class Shorter:
    limit: int

    def __call__(self, completions, **kwargs):
        return [-abs(self.limit - len(completion)) for completion in completions]


command_line = f"""
    --model_name_or_path {os.environ["MODEL"]} --use_peft --lora_r 4 --attn_implementation eager
    --output_dir runs/recipe --max_steps {os.environ.get("STEPS", 2)} --learning_rate 0.01 --beta 0.001
    --per_device_train_batch_size 4 --num_generations 2 --max_completion_length 6 --max_prompt_length 2
    --gradient_checkpointing --logging_strategy steps --logging_steps 2 --report_to tensorboard --tf32 true
"""
model_args, training_args = TrlParser((ModelConfig, GRPOConfig)).parse_args_and_config(command_line.split())
training_args.model_init_kwargs = {
    "attn_implementation": model_args.attn_implementation,
    "torch_dtype": "bfloat16",
    "use_cache": False,
    "device_map": None,
}

tokenizer = AutoTokenizer.from_pretrained(model_args.model_name_or_path)
chats = [[{"role": "user", "content": f"the sum of {n} and two"}] for n in range(6)]
prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)

trainer = GRPOTrainer(
    model=model_args.model_name_or_path,
    reward_funcs=[Shorter(5), os.environ["REWARD_MODEL"]],
    args=training_args,
    train_dataset=Dataset.from_dict({"prompt": prompts}),
    peft_config=get_peft_config(model_args),
)
last = get_last_checkpoint(training_args.output_dir) if os.path.isdir(training_args.output_dir) else None
result = trainer.train(resume_from_checkpoint=last)
trainer.log_metrics("train", result.metrics)
trainer.save_metrics("train", result.metrics)
trainer.save_state()
trainer.model.config.use_cache = True
trainer.save_model(training_args.output_dir)
training_args.distributed_state.wait_for_everyone()
if trainer.accelerator.is_main_process:
    trainer.create_model_card(tags=["tutorial"])
