"""From the sampling options of a config to what generators are asked for."""

import math
from dataclasses import replace

import pytest

from actors.errors import InputError
from actors.generation.vllm_sampling import check_sampling
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from tests.actors.generation.sampling import sampling_for
from tests.tiny import END_OF_TURN, EOS, VOCABULARY, make_tokenizer


def prepared(*overrides):
    return prepare(load_config("config.yaml", overrides))


@pytest.mark.parametrize(
    ("of_transformers", "of_vllm"),
    [
        ({"stop_strings": ["</answer>"]}, {"stop": "</answer>", "include_stop_str_in_output": True}),
        ({"eos_token_id": 7}, {"stop_token_ids": [7]}),
        ({"min_new_tokens": 3, "max_new_tokens": 5}, {"min_tokens": 3, "max_tokens": 5}),
        ({"sequence_bias": {(7,): 2}}, {"logit_bias": {"7": 2}}),
        ({"do_sample": True, "top_k": None, "top_p": 0.5}, {"n": 1, "top_k": -1, "top_p": 0.5}),
    ],
)
def test_both_spellings_ask_for_the_same(tiny_model, of_transformers, of_vllm):
    ours, theirs = (sampling_for(tiny_model, generation_kwargs=options) for options in (of_transformers, of_vllm))
    assert ours == theirs != sampling_for(tiny_model)


def test_a_bad_word_is_banned_with_and_without_a_space_before_it(tiny_model):
    spellings = [tuple(make_tokenizer().encode(text, add_special_tokens=False)) for text in ("is", " is")]
    biases = dict(sampling_for(tiny_model, generation_kwargs={"bad_words": ["is", "#"]}).biases)
    assert biases[spellings[0]] == -math.inf
    assert (spellings[1] in biases) == (len(spellings[0]) == len(spellings[1]))
    assert tuple(make_tokenizer().encode(" #", add_special_tokens=False)) not in biases


def test_generation_kwargs_replace_trls_options_and_name_what_is_not_needed(project, caplog):
    run = prepared("trl.top_k=9", "trl.generation_kwargs={top_k: 3, temperature: 0.5, seed: 1, pad_token_id: 0}")
    assert (run.sampling.top_k, run.sampling.temperature, run.learner.options.temperature) == (3, 0.5, 0.5)
    assert all(f"generation_kwargs.{key}" in caplog.text for key in ("top_k", "temperature", "seed", "pad_token_id"))


def test_stop_ids_add_to_the_models_unless_those_are_ignored(project):
    stops = "trl.generation_kwargs.stop_token_ids=[7]"
    assert prepared(stops).sampling.stop_ids == (EOS, END_OF_TURN, 7)
    assert prepared(stops, "trl.generation_kwargs.ignore_eos=true").sampling.stop_ids == (7,)


def test_evaluation_has_the_same_options_and_no_candidates(project):
    run = prepared("trl.top_p=0.9", "trl.generation_kwargs.stop=x", "trl.num_generations_eval=4")
    assert run.sampling.most_candidates
    assert run.eval_sampling == replace(run.sampling, most_candidates=0)


@pytest.mark.parametrize(
    ("overrides", "replays", "corrects", "is_checked"),
    [
        ([], False, True, True),
        (["trl.min_p=0"], False, True, True),
        (["trl.min_p=0.1"], True, True, True),
        (["trl.top_k=5", "trl.vllm_importance_sampling_correction=false"], False, False, False),
        (["trl.top_k=5", "trl.repetition_penalty=1.1"], False, False, False),
        (["trl.generation_kwargs.repetition_penalty=1.1"], False, False, False),
        (["trl.repetition_penalty=1.1", "trl.vllm_importance_sampling_correction=true"], False, True, False),
        (["trl.generation_kwargs.suppress_tokens=[5]"], False, True, False),
        (["trl.generation_kwargs.suppress_tokens=[5]", "trl.top_k=5"], True, True, True),
        (["trl.generation_kwargs.allowed_token_ids=[5, 6]"], True, True, True),
        (["trl.generation_kwargs.presence_penalty=1", "trl.top_k=5"], True, True, False),
    ],
)
def test_the_sampler_is_checked_only_where_the_learner_follows_it(project, overrides, replays, corrects, is_checked):
    run = prepared(*overrides)
    assert bool(run.sampling.most_candidates) == replays
    assert run.learner.options.vllm_importance_sampling_correction == corrects
    assert (run.learner.max_sampler_gap is not None) == is_checked


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("top_p=0", "trl.top_p"),
        ("top_k=-2", "trl.top_k"),
        ("min_p=2", "trl.min_p"),
        ("repetition_penalty=0", "trl.repetition_penalty"),
        ("generation_kwargs=[1]", "trl.generation_kwargs"),
        ("generation_kwargs.stop_string=x", "stop_string: unknown key.*stop_strings"),
        ("generation_kwargs.stop=['']", "generation_kwargs.stop"),
        ("generation_kwargs.num_beams=4", "num_beams"),
        ("generation_kwargs.do_sample=false", "do_sample"),
        ("generation_kwargs.temperature=0", "temperature"),
        ("generation_kwargs.eos_token_id=[true]", "eos_token_id"),
        (f"generation_kwargs.suppress_tokens=[{VOCABULARY}]", f"token id {VOCABULARY}"),
        ("generation_kwargs.bad_words=[' ']", "bad_words"),
        ("generation_kwargs={allowed_token_ids: [5], suppress_tokens: [5]}", "allowed_token_ids"),
    ],
)
def test_bad_options_are_named(project, override, named):
    with pytest.raises(InputError, match=named):
        prepared(f"trl.{override}")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ({"sequence_bias": [[[5, 6], 1.0]]}, "sequence_bias"),
        ({"bad_words_ids": [[5, token] for token in range(129)]}, "129"),
    ],
)
def test_what_vllm_cannot_do_is_refused_with_the_other_engine_as_the_fix(tiny_model, options, named):
    check_sampling(sampling_for(tiny_model, generation_kwargs={"bad_words_ids": [[5, 6]], "logit_bias": {5: 1}}))
    with pytest.raises(InputError, match=f"{named}.*generators.engine=transformers"):
        check_sampling(sampling_for(tiny_model, generation_kwargs=options))
