import torch
from peft import LoraConfig, get_peft_model

from actors.generation.transformers_engine import Adapters
from tests.tiny import make_model, nudge

IDS = torch.tensor([[0, 7, 99, 12, 250]])
KINDS = [
    {"target_modules": "all-linear"},
    {"target_modules": "all-linear"},  # only the weights change
    {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
    {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
    {"target_modules": ["k_proj"], "lora_bias": True, "r": 2},
    {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["norm"]},
    {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["norm"]},
]


@torch.no_grad()
def test_each_adapter_answers_as_under_peft_and_leaves_no_trace(tmp_path):
    adapters = Adapters(make_model("qwen2"))
    base = adapters.apply(None)(IDS).logits
    for seed, options in enumerate(KINDS):
        trained = nudge(get_peft_model(make_model("qwen2"), LoraConfig(**options)), scale=0.1, seed=seed)
        trained.save_pretrained(tmp_path / str(seed), save_embedding_layers=False)
        expected = trained(IDS).logits
        assert (expected - base).abs().max() > 0.05
        torch.testing.assert_close(adapters.apply(tmp_path / str(seed))(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(adapters.apply(None)(IDS).logits, base)
