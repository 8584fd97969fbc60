import pytest
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from actors.errors import InputError
from actors.model.freezing import frozen_patterns, matching, weights_by_name
from pipeline import GRPOConfig, GRPOTrainer
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from tests.tiny import make_model, make_tokenizer

SMALL = {"num_hidden_layers": 11, "hidden_size": 8, "intermediate_size": 8}  # layers.1 is the start of layers.10
MODELS = [make_model(**SMALL), get_peft_model(make_model(**SMALL), LoraConfig(), adapter_name="mine")]


@given(st.sampled_from(MODELS), st.lists(st.integers(0, 110), max_size=4))
def test_the_patterns_of_a_partly_frozen_model_match_exactly_its_frozen_weights(model, edges):
    weights = list(dict.fromkeys(weights_by_name(model).values()))
    for index, weight in enumerate(weights):
        weight.requires_grad_(sum(edge <= index for edge in edges) % 2 == 0)
    frozen = {weight for weight in weights if not weight.requires_grad}
    assert matching(model, frozen_patterns(model)) == (frozen if len(frozen) < len(weights) else set())


def test_what_a_script_has_frozen_reaches_the_config(tmp_path):
    model, rows = make_model(), [{"prompt": "one"}]
    trainer = GRPOTrainer(model, lambda completions: [], GRPOConfig(tmp_path), rows, processing_class=make_tokenizer())
    model.model.layers[0].requires_grad_(False)
    model.lm_head.requires_grad_(False)
    config = trainer._script(rows, None).config(trainer._user_model.sections())
    assert config.freeze == ["model.embed_tokens", "model.layers.0", "lm_head"]


def test_a_weight_that_is_unfrozen_beside_an_adapter_is_named(tmp_path, capsys):
    model, rows = get_peft_model(make_model(), LoraConfig()), [{"prompt": "one"}]
    model.get_input_embeddings().requires_grad_(True)
    GRPOTrainer(model, lambda completions: [], GRPOConfig(tmp_path), rows, processing_class=make_tokenizer())
    assert "embed_tokens.weight requires a gradient" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["lora=null", "freeze=[model.layers.2]"], "'model.layers.2' matches no weight of the model"),
        (["freeze=[model.embed_tokens]"], "'model.embed_tokens' matches no weight of the adapter"),
        (["lora=null", "freeze=[model]"], "every weight"),
        (["freeze=['*.lora_A', '*.lora_B']"], "every weight"),
    ],
)
def test_patterns_that_match_nothing_or_everything_are_refused(project, overrides, named):
    with pytest.raises(InputError, match=named):
        prepare(load_config("config.yaml", overrides))
