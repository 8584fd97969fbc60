"""`get_chat_template`, where an Unsloth script imports it from. The templates are those that TRL ships."""

import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from actors.errors import InputError, suggest

# By Unsloth's name: TRL's name for the template, and the token that ends a turn in it.
_TEMPLATES = {
    "chatml": ("", "<|im_end|>"),
    "gemma": ("gemma", "<end_of_turn>"),
    "gemma-2": ("gemma", "<end_of_turn>"),
    "gemma-3": ("gemma3", "<end_of_turn>"),
    "gemma-3n": ("gemma3", "<end_of_turn>"),
    "gemma-4": ("gemma4", "<turn|>"),
    "gpt-oss": ("gptoss", "<|return|>"),
    "llama-3": ("llama3", "<|eot_id|>"),
    "llama-3.1": ("llama3_1", "<|eot_id|>"),
    "llama-3.2": ("llama3_2", "<|eot_id|>"),
    "llama-3.3": ("llama3_1", "<|eot_id|>"),
    "mistral": ("mistral", None),
    "phi-3": ("phi3", "<|end|>"),
    "phi-3.5": ("phi3_5", "<|end|>"),
    "phi-4": ("phi4", "<|im_end|>"),
    "qwen-2.5": ("qwen2_5", "<|im_end|>"),
    "qwen3": ("qwen3", "<|im_end|>"),
    "qwen3-instruct": ("qwen3_instruct_2507", "<|im_end|>"),
    "qwen3-thinking": ("qwen3_thinking_2507", "<|im_end|>"),
}
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def get_chat_template(
    tokenizer: Any,
    chat_template: str | tuple[str, str] = "chatml",
    mapping: Mapping[str, str] | None = None,
    map_eos_token: bool = True,
    system_message: str | None = None,
) -> Any:
    """Gives the tokenizer a template, either by name or as a pair of its text and the token that ends a turn."""
    if any(key != value for key, value in (mapping or {}).items()):
        raise InputError("mapping is not supported. Give each message a 'role' and a 'content' in the dataset.")
    template, end = _named(chat_template) if isinstance(chat_template, str) else chat_template
    if map_eos_token and end not in (None, "eos_token"):
        if end in tokenizer.get_vocab():
            tokenizer.eos_token = end
        else:  # The model could not end its turn with a token that it lacks.
            template = template.replace(end, tokenizer.eos_token)
    if system_message:
        default = f"[{{'role': 'system', 'content': {system_message!r}}}]"
        template = f"{{% set messages = ([] if messages[0].role == 'system' else {default}) + messages %}}{template}"
    tokenizer.chat_template = template
    return tokenizer


def _named(name: str) -> tuple[str, str | None]:
    """Unsloth knows most templates under several spellings, such as qwen-2.5, qwen2.5 and qwen25."""
    for known, (file, end) in _TEMPLATES.items():
        if re.sub(r"[-._]", "", known) == re.sub(r"[-._]", "", name.lower()):
            return files("trl").joinpath(f"chat_templates/{file}.jinja").read_text("utf-8") if file else _CHATML, end
    raise InputError(
        f"chat_template {name!r} is unknown. {suggest(name, _TEMPLATES)} For any other, set tokenizer.chat_template."
    )
