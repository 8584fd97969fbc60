"""Models with random weights in the shapes of published ones, so that no check needs a network.

python -m benchmarks.gpu_check.random_model SHAPES FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)
SHAPES = {
    "tiny": ("qwen3", 1024, 128, 256, 2, 4, 2, 32, True),
    "smollm2-135m": ("llama", 49152, 576, 1536, 30, 9, 3, 64, True),
    "qwen3-0.6b": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    "qwen2.5-1.5b": ("qwen2", 151936, 1536, 8960, 28, 12, 2, 128, True),
    "qwen3-1.7b": ("qwen3", 151936, 2048, 6144, 28, 16, 8, 128, True),
    "qwen3-8b": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, False),
}


def make_model(shapes: str) -> Any:
    """In bfloat16, as models are published."""
    from tests import tiny

    sizes: dict[str, Any] = dict(zip(_KEYS, SHAPES[shapes], strict=True))
    return tiny.make_model(**sizes, max_position_embeddings=8192, initializer_range=0.02, dtype="bfloat16")


def make_tokenizer(size: int) -> Any:
    """The tests' tokenizer, filled up with words that mix letters and digits, so that every id decodes to text."""
    from numpy import base_repr
    from tokenizers import Tokenizer

    from tests import tiny

    small = tiny.make_tokenizer()
    rules = json.loads(small.backend_tokenizer.to_str())
    vocabulary = rules["model"]["vocab"]
    vocabulary |= {f"_{base_repr(number, 36)}": number for number in range(len(vocabulary), size)}
    return type(small)(
        tokenizer_object=Tokenizer.from_str(json.dumps(rules)),
        chat_template=small.chat_template,
        **small.special_tokens_map,
    )


def save(shapes: str, folder: Path) -> Path:
    model = make_model(shapes)
    model.save_pretrained(folder)
    make_tokenizer(model.config.vocab_size).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    save(sys.argv[1], Path(sys.argv[2]))
