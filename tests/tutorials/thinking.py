"""In the style of TRL's QLoRA notebook and GSPO script: a name in 4 bits, and a thinking reward on the token ids."""

import os

from datasets import Dataset
from transformers import AutoTokenizer
from trl.rewards import think_format_reward

from pipeline import (
    GRPOConfig,
    GRPOTrainer,
    ModelConfig,
    ScriptArguments,
    TrlParser,
    get_peft_config,
    get_quantization_config,
)

command_line = f"""
    --model_name_or_path {os.environ["MODEL"]} --load_in_4bit --use_peft --lora_r 4
    --lora_target_modules q_proj v_proj w1 --output_dir thinking --max_steps 2 --logging_steps 1 --learning_rate 0.01
    --per_device_train_batch_size 4 --gradient_accumulation_steps 2 --steps_per_generation 8 --num_generations 4
    --max_completion_length 8 --importance_sampling_level sequence --epsilon 3e-4 --epsilon_high 4e-4 --loss_type grpo
    --optim paged_adamw_8bit --log_completions
"""
parser = TrlParser((ScriptArguments, GRPOConfig, ModelConfig))
script_args, args, model_args = parser.parse_args_and_config(command_line.split())
args.model_init_kwargs = {"revision": None, "attn_implementation": "sdpa", "dtype": "float32", "use_kernels": True}
args.use_transformers_continuous_batching = True
args.transformers_continuous_batching_config = {"use_cuda_graph": False}

tokenizer = AutoTokenizer.from_pretrained(model_args.model_name_or_path)
ENDS_THINKING = range(0, len(tokenizer), 4)  # A tiny model would hardly ever write one particular token.
seen = []


def thinks_long(completion_ids, completions, **kwargs):
    seen.extend(zip(completion_ids, completions, strict=True))
    return [next((n for n, token in enumerate(ids) if token in ENDS_THINKING), -1) for ids in completion_ids]


trainer = GRPOTrainer(
    model=model_args.model_name_or_path,
    reward_funcs=[think_format_reward, thinks_long],
    args=args,
    train_dataset=Dataset.from_dict({"prompt": [[{"role": "user", "content": f"{n} plus two"}] for n in range(4)]}),
    quantization_config=get_quantization_config(model_args),
    peft_config=get_peft_config(model_args),
)
seconds = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).metrics["train_runtime"]
trainer.save_model(args.output_dir)
trainer.accelerator.print("Saved for", trainer.hub_model_id)
trainer.end()
