"""Folders with the `config.json` of a published model and the tests' tokenizer, but no weights."""

from transformers import AutoConfig

from pipeline.cluster.plan import make_plan
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from tests.tiny import make_tokenizer

_QWEN = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960, "tie_word_embeddings": False}
_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
LORA = "lora={r: 16, target_modules: all-linear}"
MODELS = {
    "1.5B": ("qwen2", (1536, 8960, 28, 12, 2), {"tie_word_embeddings": True}),
    "8B": ("qwen3", (4096, 12288, 36, 32, 8), {}),
    "32B": ("qwen3", (5120, 25600, 64, 64, 8), {}),
    "30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), _EXPERTS),
}


def planned(model, hardware, *overrides, **options):
    """The plan for 256 completions of 4,096 tokens that train every weight, in the project of the working folder."""
    keys = [f"model={model}", "lora=null", "rollout.completions_per_step=256", "trl.num_generations=8"]
    config = load_config("config.yaml", [*keys, "trl.max_completion_length=4096", *overrides])
    return make_plan(prepare(config, runs_here=False), hardware, **options)


def save_config(name, folder, **changes):
    kind, sizes, more = MODELS[name]
    options = _QWEN | dict(zip(_KEYS, sizes, strict=True)) | more | changes
    AutoConfig.for_model(kind, dtype="bfloat16", **options).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
