import json
import shutil

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from actors.errors import InputError
from actors.generation.completion_reader import CompletionReader
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from tests.projects import write_lines
from tests.tiny import BOS, END_OF_TURN, EOS


def prepared(project, *overrides, prompts=None):
    if prompts:
        write_lines(project / "train.jsonl", [{"question": prompt, "answer": "1"} for prompt in prompts])
    return prepare(load_config("config.yaml", ["data.eval=null", *overrides]))


@pytest.mark.parametrize(
    ("prompt", "overrides", "text"),
    [
        ("one", ["data.chat=false"], "<s>one"),
        ("<s>user: one", ["data.chat=false"], "<s>user: one"),
        ("one", [], "<s>user: one<|end|>assistant:"),
        ([{"role": "user", "content": "one"}], ["data.chat=null"], "<s>user: one<|end|>assistant:"),
        ("one", ["data.chat=null", "data.system_prompt=sum"], "<s>system: sum<|end|>user: one<|end|>assistant:"),
    ],
)
def test_every_kind_of_prompt_has_exactly_one_bos(project, prompt, overrides, text):
    run = prepared(project, *overrides, prompts=[prompt])
    assert run.model.tokenizer.decode(list(run.train[0].ids)) == text
    assert run.train[0].ids.count(BOS) == 1


def test_completions_take_the_form_of_their_prompt(project):
    run = prepared(project, "data.chat=null", prompts=["one", [{"role": "user", "content": "one"}]])
    tokenizer = run.model.tokenizer
    ids = [*tokenizer.encode("two", add_special_tokens=False), EOS]
    contents = [CompletionReader(tokenizer).content(row.prompt, ids) for row in run.train]
    assert contents == ["two", [{"role": "assistant", "content": "two"}]]


def test_stop_ids_are_the_tokenizers_the_models_and_the_templates(project, tiny_model):
    model = shutil.copytree(tiny_model, project / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert prepared(project, "model=model").sampling.stop_ids == (EOS, END_OF_TURN, 7, 9)
    assert prepared(project, "model=model", "data.chat=false").sampling.stop_ids == (EOS, 7, 9)


def test_evaluation_is_greedy_unless_samples_are_asked_for(project):
    greedy, sampled = (prepared(project, *more).eval_sampling for more in ([], ["trl.num_generations_eval=3"]))
    assert (greedy.count, greedy.temperature, sampled.count, sampled.temperature) == (1, 0, 3, 1)


@pytest.mark.parametrize("limit", ["data.max_prompt_tokens=40", "trl.max_completion_length=200"])
def test_a_prompt_that_is_too_long_is_dropped_with_a_count(project, caplog, limit):
    run = prepared(project, limit, prompts=["one", "x" * 100, "two"])
    assert [prompt.where for prompt in run.train] == ["train.jsonl line 1", "train.jsonl line 3"]
    assert "Dropped 1 of 3 prompts" in caplog.text
    assert "train.jsonl line 2" in caplog.text


def test_held_out_prompts_that_are_trained_on_draw_a_warning(project, caplog):
    prepared(project, "data.eval=train.jsonl", "data.max_eval_prompts=3")
    assert "the figures will be on training prompts" in caplog.text


@pytest.mark.parametrize("prompt", [None, " ", 5, [], [{"role": "user"}], {"content": "one"}])
def test_a_row_without_a_usable_prompt_is_named(project, prompt):
    with pytest.raises(InputError, match=r"train\.jsonl line 2: the column 'question'"):
        prepared(project, prompts=["one", prompt])


def test_an_adapter_as_the_model_is_continued(project, tiny_model):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), LoraConfig(r=4, lora_alpha=8))
    model.save_pretrained(project / "adapter")
    for overrides in ([], ["lora=null"]):
        learner = prepared(project, "model=adapter", *overrides).learner
        assert (learner.source.base, learner.source.adapter, learner.lora) == (
            str(tiny_model),
            str(project / "adapter"),
            None,
        )
    with pytest.raises(InputError, match=r"lora\.r is 8, but the adapter"):
        prepared(project, "model=adapter", "lora.r=8")


def test_loss_options_that_cannot_work_are_refused_and_those_that_change_nothing_are_named(project, caplog):
    with pytest.raises(InputError, match="sync_ref_model"):
        prepared(project, "trl.sync_ref_model=true", "trl.beta=0.1")
    with pytest.raises(InputError, match="entropy_coef_min"):
        prepared(project, "trl.use_adaptive_entropy=true", "trl.entropy_coef_min=2")
    prepared(project, "lora=null", "trl.sync_ref_model=true", "trl.entropy_target=1")
    assert all(f"trl.{key} is not needed" in caplog.text for key in ("sync_ref_model", "entropy_target"))
