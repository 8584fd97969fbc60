import subprocess
import sys

import pytest
from transformers import AutoConfig

from actors.kernels.paths import ForwardPath, forward_path


@pytest.mark.parametrize("attention", [None, "sdpa", "flash_attention_2", "kernels-community/flash-attn3"])
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe", "gemma3", "gemma4", "olmo3", "phi3", "mistral3"])
def test_a_gpu_takes_variable_length_attention(model_type, attention):
    assert forward_path(AutoConfig.for_model(model_type), "bfloat16", attention, True) == ForwardPath("varlen")


@pytest.mark.parametrize(
    ("model_type", "options", "dtype", "attention", "kind", "named"),
    [
        ("qwen3", {}, "float32", None, "masked", "float32"),
        ("qwen3", {}, "bfloat16", "eager", "masked", "eager"),
        ("gemma2", {}, "bfloat16", None, "masked", "caps"),
        ("gpt_oss", {}, "bfloat16", None, "masked", "sinks"),
        ("gemma2", {}, "bfloat16", "flash_attention_2", "padded", "flash_attention_2"),  # sdpa would drop the cap
        ("qwen3", {}, "bfloat16", "flex_attention", "padded", "flex_attention"),
        ("qwen3_5", {}, "bfloat16", None, "padded", "recurrent"),
        ("paligemma", {}, "bfloat16", None, "padded", "paligemma"),  # its language model is a gemma
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "bfloat16", None, "padded", "own code"),
    ],
)
def test_a_slower_path_comes_with_its_reason(model_type, options, dtype, attention, kind, named):
    path = forward_path(AutoConfig.for_model(model_type, **options), dtype, attention, True)
    assert path.kind == kind
    assert named in path.reason


def test_the_masked_tree_is_a_cpus_fastest_path():
    assert forward_path(AutoConfig.for_model("qwen3"), "float32", None, False) == ForwardPath("masked")


def test_asking_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, actors.kernels.paths; assert 'torch' not in sys.modules"], check=True
    )
