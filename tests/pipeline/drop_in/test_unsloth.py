"""Unsloth's calls, apart from training. test_tutorials.py runs whole scripts."""

import copy
import json
import os
import signal
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from ray import cloudpickle
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from actors.model.loading import load_adapter, load_base
from pipeline import (
    FastLanguageModel,
    FastModel,
    GRPOConfig,
    GRPOTrainer,
    SamplingParams,
    SFTTrainer,
    check_python_modules,
    create_locked_down_function,
    execute_with_time_limit,
)
from pipeline.chat_templates import _TEMPLATES, get_chat_template
from pipeline.inputs.prepare import prepare
from tests.tiny import EOS, make_family, make_tokenizer, nudge, save_in_4_bits, save_model, save_mxfp4

PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
IDS = torch.tensor([[5, 6, 7, 8]])
CHAT = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]


@torch.no_grad()
def logits(model):
    return model(IDS).logits.float()


def trained(name, **options):
    model, tokenizer = FastLanguageModel.from_pretrained(name, **options)
    return nudge(FastLanguageModel.get_peft_model(model, r=4), 0.05), tokenizer


def as_workers_load(model, folder, **options):
    """Goes through a trainer's checks. Returns the workers' source and their model."""
    args, rows = GRPOConfig(folder, max_completion_length=4), [{"prompt": "one"}]
    trainer = GRPOTrainer(model, lambda completions: [], args, rows, **options)
    sections = trainer._user_model.for_workers(trainer.processing_class, folder)
    source = prepare(trainer._script(rows, None).config(sections)).model.source
    base = load_base(source, "float32", packed=True)
    return source, load_adapter(base, source.adapter) if source.adapter else base


@pytest.fixture(scope="module")
def saved_in_4_bits(tiny_model, tmp_path_factory):
    return save_in_4_bits(tmp_path_factory.mktemp("bnb-4bit"), tiny_model)


@pytest.fixture(params=["16 bits", "4 bits", "saved in 4 bits", "MXFP4"])
def loaded(request, tiny_model, saved_in_4_bits, tmp_path):
    name = {"saved in 4 bits": saved_in_4_bits}.get(request.param, tiny_model)
    name = save_mxfp4(tmp_path / "mxfp4") if request.param == "MXFP4" else name
    return str(name), *trained(name, load_in_4bit=request.param != "16 bits")


def test_workers_load_the_same_model_by_its_name(loaded, tmp_path):
    name, model, _ = loaded
    source, theirs = as_workers_load(model, tmp_path / "run")
    assert source.base == name
    assert bool(source.quantization) == getattr(model, "is_quantized", False)
    torch.testing.assert_close(logits(theirs), logits(model))


@pytest.mark.parametrize("is_saved", [False, True])
def test_workers_get_a_4_bit_model_into_which_an_adapter_was_merged(tiny_model, saved_in_4_bits, tmp_path, is_saved):
    model, _ = trained(saved_in_4_bits if is_saved else tiny_model)
    model = model.merge_and_unload()
    model.save_pretrained(tmp_path / "by the script")
    model = FastLanguageModel.get_peft_model(model, r=2)
    source, theirs = as_workers_load(model, tmp_path)
    assert Path(source.base).parent == tmp_path / "starting_models"
    torch.testing.assert_close(logits(theirs), logits(model))


def test_a_merged_model_answers_as_the_trained_one_which_stays_as_it_was(loaded, tmp_path):
    _, model, tokenizer = loaded
    expected = logits(model)
    with model.disable_adapter():
        effect = (logits(model) - expected).abs().mean()
    model.save_pretrained_merged(tmp_path / "merged", tokenizer, save_method="merged_16bit")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.dtype in (torch.float16, torch.bfloat16)
    assert not hasattr(merged.config, "quantization_config")
    assert (logits(merged.float()) - expected).abs().mean() < effect / 10
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == tokenizer.chat_template
    assert torch.equal(logits(model), expected)


def test_the_other_ways_to_save_load_again(tiny_model, tmp_path):
    model, tokenizer = trained(tiny_model)
    model.save_pretrained_merged(tmp_path / "lora", tokenizer, save_method="lora")
    again, _ = FastLanguageModel.from_pretrained(tmp_path / "lora")
    assert torch.equal(logits(FastLanguageModel.get_peft_model(again, r=4)), logits(model))
    with pytest.raises(ValueError, match="already has an adapter"):
        FastLanguageModel.get_peft_model(again, r=8)
    with pytest.raises(ValueError, match="Use another"):
        model.save_pretrained_merged(tmp_path / "lora", tokenizer)

    model.save_pretrained_merged(tmp_path / "small", tokenizer, save_method="merged_4bit")
    small, _ = FastLanguageModel.from_pretrained(tmp_path / "small")
    expected = logits(model)
    with model.disable_adapter():
        assert (logits(small) - expected).abs().mean() < (logits(model) - expected).abs().mean() / 2
    assert small.is_quantized
    for call in (model.save_pretrained_gguf, model.push_to_hub_gguf):
        with pytest.raises(ValueError, match=r"save_pretrained_merged.*convert_hf_to_gguf"):
            call("model", tokenizer, quantization_method="q4_k_m")


def test_options_are_honoured_noticed_or_refused(tiny_model, saved_in_4_bits, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    options = {"fast_inference": True, "max_lora_rank": 8, "load_in_fp8": True, "token": "new"}
    model, _ = FastLanguageModel.from_pretrained(tiny_model, resize_model_vocab=330, **options)
    said = capsys.readouterr().err
    assert all(word in said for word in ("fast_inference", "max_lora_rank", "load_in_fp8", "kernels"))
    assert (logits(model).shape[-1], os.environ["HF_TOKEN"]) == (330, "new")
    assert model.is_gradient_checkpointing
    assert not getattr(model, "is_quantized", False)
    model = FastLanguageModel.get_peft_model(
        model, use_gradient_checkpointing=False, use_rslora=True, loftq_config=None
    )
    assert (model.active_peft_config.target_modules, model.active_peft_config.use_rslora) == (PROJECTIONS, True)
    assert not model.is_gradient_checkpointing

    whole, _ = FastModel.from_pretrained(tiny_model, full_finetuning=True)
    assert all(weight.requires_grad for weight in FastModel.get_peft_model(whole).parameters())
    with pytest.raises(ValueError, match="full_finetuning"):
        FastModel.from_pretrained(saved_in_4_bits, full_finetuning=True)
    with pytest.raises(ValueError, match="max_lora_rank"):
        FastModel.from_pretrained(tiny_model, max_lora_rnak=8)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_moe", "gpt_oss", "phi3"])
@pytest.mark.parametrize("targets", [None, sorted(PROJECTIONS)], ids=["by default", "listed, in 4 bits"])
def test_every_family_gets_an_adapter_on_its_language_model_that_the_workers_take(family, targets, tmp_path):
    make_family(family).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    model, _ = FastModel.from_pretrained(tmp_path / "model", load_in_4bit=bool(targets))
    model = nudge(FastModel.get_peft_model(model, r=2, target_modules=targets))
    assert not any("vision" in name for name, weight in model.named_parameters() if weight.requires_grad)
    source, theirs = as_workers_load(model, tmp_path / "run")
    assert source.base == str(tmp_path / "model")
    torch.testing.assert_close(logits(theirs), logits(model))


def test_attention_and_mlp_can_each_be_left_out(tiny_model):
    for flag, left in (("attention", {"gate_proj", "up_proj", "down_proj"}), ("mlp", {f"{x}_proj" for x in "qkvo"})):
        model, _ = FastModel.from_pretrained(tiny_model, load_in_4bit=False)
        model = FastModel.get_peft_model(model, **{f"finetune_{flag}_modules": False})
        assert model.active_peft_config.target_modules == left


def test_a_named_model_trains_the_targets_that_it_has(tmp_path, capsys):
    name, lora = save_model(tmp_path / "phi", "phi3"), LoraConfig(target_modules=sorted(PROJECTIONS))
    as_workers_load(name, tmp_path / "run", peft_config=lora)
    assert "has no gate_proj, k_proj, q_proj, up_proj, v_proj" in capsys.readouterr().err
    assert lora.target_modules == PROJECTIONS


def greedy(model, tokenizer, text, count=8):
    ids = tokenizer(text)["input_ids"]
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[-count:]


def test_fast_generate_uses_the_requested_adapter_or_none(tiny_model, tmp_path):
    (model, tokenizer), prompts = trained(tiny_model), ["one", "what is the sum of two and three"]

    def answers(model, request):
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        return [each.outputs[0].token_ids for each in model.fast_generate(prompts, params, lora_request=request)]

    model.save_lora(tmp_path)
    saved = [greedy(model, tokenizer, prompt) for prompt in prompts]
    live = [greedy(nudge(model, 0.05, seed=2), tokenizer, prompt) for prompt in prompts[:1]]
    plain, _ = FastLanguageModel.from_pretrained(tiny_model)
    base = [greedy(plain, tokenizer, prompt) for prompt in prompts]
    assert saved[0] != live[0] != base[0] != saved[0]
    for each in (model, plain):
        before = logits(each), [(name, weight.requires_grad) for name, weight in each.named_parameters()]
        assert answers(each, each.load_lora(tmp_path)) == saved
        assert answers(each, None) == base
        assert torch.equal(logits(each), before[0])
        assert [(name, weight.requires_grad) for name, weight in each.named_parameters()] == before[1]
    assert answers(model, model.load_lora("unused", load_tensors=True))[:1] == live
    with pytest.raises(ValueError, match="save_lora"):
        model.load_lora(tmp_path / "missing")


def test_unsloths_methods_also_serve_an_adapter_that_peft_added(tiny_model, tmp_path):
    model, _ = FastLanguageModel.from_pretrained(tiny_model, load_in_4bit=False)
    expected = logits(model := nudge(get_peft_model(model, LoraConfig())))
    model.save_lora(tmp_path)
    assert torch.equal(logits(FastLanguageModel.from_pretrained(tmp_path, load_in_4bit=False)[0]), expected)
    assert torch.equal(logits(model), expected)


def test_fast_generate_samples_and_stops_as_vllm_does(tiny_model):
    model, tokenizer = FastLanguageModel.from_pretrained(tiny_model, max_seq_length=20, load_in_4bit=False)

    def outputs(**options):
        return model.fast_generate("one", SamplingParams(seed=1, **options))[0].outputs

    many = outputs(n=40, max_tokens=6)
    assert many == outputs(n=40, max_tokens=6)
    assert len({each.text for each in many}) > 20, "the model's own top_k of 1 is not applied"
    assert all((each.finish_reason == "stop") == (each.token_ids[-1] == EOS) for each in many)
    assert len({each.text for each in outputs(n=4, top_k=1)}) == len({each.text for each in outputs(n=4, min_p=1)}) == 1

    (whole,) = outputs(max_tokens=None, ignore_eos=True)
    assert (len(whole.token_ids) + len(tokenizer("one")["input_ids"]), whole.finish_reason) == (20, "length")
    stop = next(letter for letter in whole.text[2:] if letter.isascii())
    for includes in (False, True):
        (cut,) = outputs(max_tokens=None, ignore_eos=True, stop=stop, include_stop_str_in_output=includes)
        assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0] + stop * includes, "stop")
    (cut,) = outputs(stop_token_ids=[whole.token_ids[0]])
    assert (cut.text, cut.token_ids) == ("", whole.token_ids[:1])


@pytest.mark.vllm
def test_vllms_own_sampling_params_mean_the_same(tiny_model):
    theirs = pytest.importorskip("vllm").SamplingParams
    model, _ = FastLanguageModel.from_pretrained(tiny_model, load_in_4bit=False)
    for options in ({}, {"temperature": 0}, {"n": 3, "temperature": 2, "top_k": 5, "min_p": 0.1, "stop": "e"}):
        expected = model.fast_generate("one", SamplingParams(seed=1, **options))
        assert model.fast_generate("one", theirs(seed=1, **options)) == expected
    with pytest.raises(ValueError, match="logprobs"):
        model.fast_generate("one", theirs(logprobs=1))


def test_a_chat_is_a_list_of_ids_unless_tensors_are_asked_for(tiny_model):
    _, tokenizer = FastLanguageModel.from_pretrained(tiny_model, load_in_4bit=False)
    ids = tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"][0].tolist()
    assert tokenizer.apply_chat_template(CHAT) == ids
    for copied in (copy.deepcopy(tokenizer), cloudpickle.loads(cloudpickle.dumps(tokenizer))):
        assert copied.apply_chat_template(CHAT) == ids
    assert tokenizer(images=None, text="one") == tokenizer("one")


def test_generate_takes_a_chat_in_each_way_that_scripts_pass_it(tiny_model):
    model, tokenizer = trained(tiny_model, load_in_4bit=False)
    inputs = tokenizer.apply_chat_template(CHAT, return_tensors="pt")
    options = {"max_new_tokens": 3, "do_sample": False}
    for each in (model, model.get_base_model()):
        expected = type(each).generate(each, **inputs, **options)
        assert torch.equal(each.generate(**inputs, **options), expected)
        for ids in (inputs, inputs["input_ids"]):
            assert torch.equal(each.generate(ids, **options), expected)
            assert torch.equal(each.generate(input_ids=ids, **options), expected)


@pytest.mark.parametrize("name", _TEMPLATES)
def test_each_chat_template_ends_a_turn_with_a_token_that_stops_the_model(name):
    for has_token in (False, True):
        tokenizer = make_tokenizer()
        tokenizer.add_tokens([_TEMPLATES[name][1] or "</s>"] * has_token, special_tokens=True)
        tokenizer = get_chat_template(tokenizer, name.replace("-", "_").upper())
        assert tokenizer.apply_chat_template(CHAT, tokenize=False).partition("two")[2].startswith(tokenizer.eos_token)


def test_a_chat_template_takes_a_default_system_message_as_text():
    tokenizer = get_chat_template(make_tokenizer(), system_message="It's {{ 1 }} %}\n\\n")
    assert tokenizer.apply_chat_template(CHAT, tokenize=False).startswith(
        "<|im_start|>system\nIt's {{ 1 }} %}\n\\n</s>"
    )
    assert "It's" not in tokenizer.apply_chat_template([{"role": "system", "content": "x"}], tokenize=False)
    with pytest.raises(ValueError, match="llama-3"):
        get_chat_template(tokenizer, "lama-3")


@given(st.sets(st.sampled_from(["os", "json.decoder", "numpy", "torch.nn"])), st.booleans())
def test_imports_are_sorted_by_whether_python_has_them(modules, with_from):
    lines = [f" from {module} import x" if with_from else f" import {module} as x" for module in modules]
    is_plain, found = check_python_modules("\n".join(["def f():", *lines, " pass"]))
    packages = {module.partition(".")[0] for module in modules}
    assert (found["stdlib"], found["non_stdlib"]) == (
        sorted(packages & {"os", "json"}),
        sorted(packages - {"os", "json"}),
    )
    assert is_plain == (not found["non_stdlib"])


def test_written_code_sees_no_name_of_the_script_and_gets_limited_time():
    assert "error" in check_python_modules("def f(\0")[1]
    assert create_locked_down_function("def f(n: Unknown, k=1): return n and k + f(n - 1)")(3) == 3
    with pytest.raises(NameError):
        create_locked_down_function("def f(): return json")()
    for source in ("x = 1", "def f(): pass\nf()", "def f(a=print()): pass", "@print\ndef f(): pass"):
        with pytest.raises(RuntimeError):
            create_locked_down_function(source)

    handler = signal.getsignal(signal.SIGALRM)
    endless = create_locked_down_function("def f():\n while 1:\n  try: sum(range(999))\n  except Exception: pass")
    with pytest.raises(TimeoutError):
        execute_with_time_limit(0.02)(endless)()
    assert execute_with_time_limit(60)(json.loads)("3") == 3
    assert (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)) == (handler, (0, 0))


def test_the_warm_up_takes_plain_training_arguments_and_the_options_of_older_trl(tiny_model, tmp_path):
    model, tokenizer = FastLanguageModel.from_pretrained(tiny_model, max_seq_length=9, load_in_4bit=False)
    args, rows = TrainingArguments(tmp_path, learning_rate=0.5), Dataset.from_dict({"mine": ["one two " * 20]})
    for options, length in (({}, 9), ({"max_seq_length": 5, "packing": False}, 5)):
        trainer = SFTTrainer(model, args, train_dataset=rows, tokenizer=tokenizer, dataset_text_field="mine", **options)
        assert (len(trainer.train_dataset[0]["input_ids"]), trainer.args.learning_rate) == (length, 0.5)
