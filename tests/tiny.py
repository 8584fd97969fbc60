"""Tiny real models with random weights, and plain computations to compare the product with."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedTokenizerFast,
)

BOS, EOS, END_OF_TURN = 0, 1, 2
VOCABULARY = 320
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_BOTH_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
_FAMILY_OPTIONS = {
    "gemma3_text": _BOTH_LAYERS,
    "gemma4_text": {  # its global layers' heads are too large for FlashAttention, and its later layers reuse keys
        "layer_types": 2 * _BOTH_LAYERS["layer_types"],
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 288,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
        "initializer_range": 0.03,
        "pad_token_id": EOS,
    },
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": _EXPERTS | {"rope_parameters": {"rope_type": "default"}},
    "ministral3": {  # it scales its queries by their position
        "rope_parameters": {"rope_type": "default", "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 8}
    },
    "mixtral": _EXPERTS,
    "olmo3": _BOTH_LAYERS,
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 32},
}
_LANGUAGE_MODELS = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "ministral3"}


def make_tokenizer():
    """It adds BOS, its template writes BOS too, and it pads with EOS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    text = "what is the sum of one two three four five six seven eight nine plus minus user assistant system answer"
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=CHAT_TEMPLATE
    )


def make_model(model_type="llama", **overrides):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | overrides)).eval()


def make_family(model_type, **overrides):
    """A model with the parts that set its family apart, such as experts or a vision tower."""
    if model_type not in _LANGUAGE_MODELS:
        return make_model(model_type, **_FAMILY_OPTIONS.get(model_type, {}) | overrides)
    text = make_family(_LANGUAGE_MODELS[model_type], **overrides).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config, attn_implementation=text._attn_implementation).eval()


def save_model(folder, model_type="llama", **overrides):
    model = make_model(model_type, **overrides)
    model.generation_config.update(do_sample=True, top_k=1)  # a default that must never be applied
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def save_mxfp4(folder):
    """gpt-oss as it is published, with its experts packed in 4 bits."""
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": {"rope_type": "default"}}
    weights = load_file(save_model(folder, "gpt_oss", **sizes) / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(blocks, 121, dtype=torch.uint8)
    return rewrite(folder, weights, quantization_config={"quant_method": "mxfp4"})


def save_in_4_bits(folder, base):
    """As Unsloth uploads them: computing in bfloat16, with some layers left out, and with its mark in the config."""
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"], **options
    )
    model = AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16", quantization_config=four_bits)
    model.config.unsloth_version = "2025.3"
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def save_fp8(folder, model_type="qwen3_moe"):
    """With a scale for each block of its projections, as Qwen3's FP8 editions have."""
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    weights = load_file(save_model(folder, model_type, **sizes) / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 32 for size in weights[name].shape], 0.01)
        weights[name] = (weights[name] / 0.01).to(torch.float8_e4m3fn)
    return rewrite(folder, weights, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})


def rewrite(folder, weights=None, **config):
    """Replace a saved model's tensors, or keys of its config."""
    if weights:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def save_adapter_with_added_tokens(folder, base):
    """As peft saves one after the embeddings were resized. Returns the adapted model."""
    from peft import LoraConfig, get_peft_model

    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), make_tokenizer()
    tokenizer.add_tokens(["<plan>", "</plan>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = nudge(get_peft_model(model, LoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM")))
    adapted.save_pretrained(folder, save_embedding_layers=True)
    tokenizer.save_pretrained(folder)
    return adapted.eval()


def nudge(model, scale=0.02, seed=1):
    """Move every trainable weight, by the same amounts for the same seed."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += scale * torch.randn(parameter.shape, generator=generator)
    return model


def plain_logprobs(model, prompt_ids, ids, temperature=1.0):
    """One sequence, through the model's ordinary forward pass."""
    logits = model(input_ids=torch.tensor([[*prompt_ids, *ids]])).logits[0, len(prompt_ids) - 1 : -1]
    return torch.log_softmax(logits / temperature, dim=-1)[range(len(ids)), list(ids)]
