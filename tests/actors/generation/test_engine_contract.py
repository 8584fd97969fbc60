"""One set of tests for both engines. Weights come from a real learner, and are compared with it."""

import asyncio
import itertools
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.engine import build_engine
from actors.generation.logits import LogitsRules
from actors.model.loading import ModelSource
from actors.model.tokenizer import pickle_tokenizer
from actors.types import Batch, PolicyVersion, Prompt, Request, Sample, Sampling
from tests.actors.generation.sampling import sampling_for
from tests.learners import LORA, Harness, candidate_lists
from tests.tiny import BOS, EOS, VOCABULARY, make_tokenizer, nudge, plain_logprobs, save_model

PROMPT = (BOS, *range(10, 170))  # longer than a block of vLLM's prefix cache
SAMPLING = Sampling(count=4, max_tokens=8, temperature=1.0, stop_ids=(EOS,))
VERSIONS = itertools.count()


def asking(id=0, prompt=PROMPT, seed=0, sampling=SAMPLING):
    return Request(id, Prompt(prompt), sampling, seed)


class Served:
    """An engine, with the model and kind of weights that it serves."""

    tolerance, least_update = 1e-3, 0.1  # of a log-probability, in float32

    def __init__(self, runner, model, lora, config):
        self.run, self.model, self.lora, self.is_vllm = runner.run, model, lora, config.engine == "vllm"

        async def build():
            source, tokenizer = ModelSource(str(model)), pickle_tokenizer(make_tokenizer())
            return build_engine(EngineSpec(source, config, lora and lora["r"], sleeps=True, tokenizer=tokenizer))

        self.engine = self.run(build())

    def learner(self, folder, seed=1, **options):
        harness = Harness(self.model, folder, self.lora, **options)
        nudge(harness.model, scale=0.05, seed=seed)
        return harness

    def load(self, folder):
        policy = PolicyVersion("test", 1, next(VERSIONS))
        self.run(self.engine.load_files(policy, folder))
        return policy

    async def groups(self, policy, requests):
        groups = [group async for group in self.engine.generate(policy, requests)]
        return sorted(groups, key=lambda group: group.id)

    def sample(self, policy, sampling=SAMPLING, seed=0):
        return self.run(self.groups(policy, [asking(seed=seed, sampling=sampling)]))[0]

    def serve(self, folder, **options):
        """A learner that has published its weights, and the policy that serves them."""
        harness = self.learner(folder, **options).run()
        return harness, self.load(harness.published[-1])


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("transformers", LORA, 1), id="transformers-lora"),
        pytest.param(("transformers", None, 1), id="transformers-full"),
        pytest.param(("vllm", LORA, 1), id="vllm-lora", marks=pytest.mark.vllm),
        pytest.param(("vllm", None, 1), id="vllm-full", marks=pytest.mark.vllm),
        pytest.param(("vllm", None, 2), id="vllm-full-tensor-parallel", marks=[pytest.mark.vllm, pytest.mark.long]),
    ],
)
def served(request, tiny_model):
    engine, lora, parallel = request.param
    config = GeneratorsConfig(engine=engine, dtype="float32", max_model_len=200, tensor_parallel=parallel)
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        served = Served(runner, tiny_model, lora, config)
        yield served
        served.engine.close()


def gap(model, group, temperature=1.0):
    """The largest difference between the sampler's log-probabilities and the model's."""
    with torch.no_grad():
        return max(
            (plain_logprobs(model, c.prompt.ids, c.ids, temperature) - torch.tensor(c.logprobs)).abs().max()
            for c in group.completions
        )


def test_many_long_prompts_at_once_with_their_own_limits(served, tmp_path):
    """As the later turns of episodes are. vLLM cannot take all in one pass, so it cuts one of them in two."""
    harness, policy = served.serve(tmp_path)
    prompts = torch.randint(3, 300, (48, 181), generator=torch.Generator().manual_seed(0)).tolist()
    requests = [asking(n, tuple(ids), n, Sampling(1, 1 + n % 4, 1.0, ())) for n, ids in enumerate(prompts)]
    groups = served.run(served.groups(policy, requests))
    assert [len(group.completions[0].ids) for group in groups] == [1, 2, 3, 4] * 12
    assert max(gap(harness.model, group) for group in groups) < served.tolerance


def test_each_request_gets_its_group_of_ids_logprobs_and_reasons(served, tmp_path):
    harness, policy = served.serve(tmp_path)
    shorter = Sampling(count=2, max_tokens=3, temperature=1.0, stop_ids=(EOS,))
    requests = [asking(7, PROMPT[:1], 7), asking(8, PROMPT[:30], 20, shorter), asking(9, PROMPT[:5], 30)]
    groups = served.run(served.groups(policy, requests))
    for asked, group in zip(requests, groups, strict=True):
        assert (group.id, len(group.completions)) == (asked.id, asked.sampling.count)
        assert gap(harness.model, group) < served.tolerance
        for completion in group.completions:
            assert completion.prompt == asked.prompt
            assert completion.first_version == completion.last_version == policy.version
            assert len(completion.ids) == len(completion.logprobs) == sum(completion.loss_mask)
            assert completion.finish_reason == "stop" or len(completion.ids) == asked.sampling.max_tokens


def test_the_same_prompt_follows_each_weight_update(served, tmp_path):
    earlier = None
    for seed in range(3):
        harness, policy = served.serve(tmp_path / str(seed), seed=seed)
        group = served.sample(policy)
        assert gap(harness.model, group) < served.tolerance
        if earlier:
            assert gap(earlier, group) > served.least_update, "the update is too small to show a stale cache"
        earlier = harness.model


@pytest.mark.parametrize("temperature", [0.5, 1.3])
def test_importance_ratios_are_one_at_any_temperature(served, tmp_path, temperature):
    _, policy = served.serve(tmp_path / "first")
    group = served.sample(policy, Sampling(4, 8, temperature, (EOS,)))
    assert_ratios_are_one(served, tmp_path / "same", [group], temperature)


def assert_ratios_are_one(served, folder, groups, temperature):
    samples = [Sample(completion.packed(), 1.0) for group in groups for completion in group.completions]
    (metrics,) = served.learner(folder, temperature=temperature, tokens=400).run(Batch.of(samples)).metrics
    assert metrics["sampling/importance_sampling_ratio/min"] == pytest.approx(1, abs=served.tolerance)
    assert metrics["sampling/importance_sampling_ratio/max"] == pytest.approx(1, abs=served.tolerance)


@torch.no_grad()
def distributions(model, completion, sampling):
    """Of each of its tokens. test_logits.py compares these with those of transformers."""
    prompt, ids, rules = completion.prompt.ids, completion.ids, LogitsRules(sampling)
    logits = model(input_ids=torch.tensor([prompt + ids])).logits[:, len(prompt) - 1 : -1]
    return torch.cat([rules.logprobs(logits[:, step], [prompt], [ids[:step]]) for step in range(len(ids))])


def test_importance_ratios_are_one_under_top_k_top_p_and_min_p_even_side_by_side(served, tmp_path):
    harness, policy = served.serve(tmp_path / "first")
    cases = [{"top_k": 5}, {"top_k": 1}, {"top_k": 999}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 30, "top_p": 0.8}]
    cases += [{"top_k": 8, "generation_kwargs": {"suppress_tokens": list(range(100, 200)), "min_tokens": 4}}]
    cases += [{"generation_kwargs": {"allowed_token_ids": [7, 8, 9]}}]
    samplings = [sampling_for(served.model, temperature=0.7, **case) for case in cases]
    samplings[0] = replace(samplings[0], max_tokens=39)  # vLLM reports it in several parts
    requests = [asking(n, PROMPT[:9], 10 * n, sampling) for n, sampling in enumerate([*samplings, SAMPLING])]
    *groups, unfiltered = served.run(served.groups(policy, requests))
    is_float32 = served.tolerance == Served.tolerance  # gpu-check also runs this in 16 bits, which moves a set's edge
    for sampling, group in zip(samplings, groups, strict=True):
        for completion in group.completions if is_float32 else ():
            possible = distributions(harness.model, completion, sampling).isfinite()
            assert list(map(sorted, candidate_lists(completion))) == [row.nonzero()[:, 0].tolist() for row in possible]
    assert_ratios_are_one(served, tmp_path / "same", groups, 0.7)
    assert gap(harness.model, unfiltered) < served.tolerance
    assert not any(completion.candidates for completion in unfiltered.completions)


def test_a_nucleus_wider_than_the_candidates_is_sampled_whole_and_its_ratios_are_one(served, tmp_path):
    _, policy = served.serve(tmp_path / "first")
    sampling = sampling_for(served.model, top_p=0.95)
    whole, cut = (served.sample(policy, each) for each in (sampling, replace(sampling, most_candidates=20)))
    assert [c.ids for c in cut.completions] == [c.ids for c in whole.completions]
    assert {count for c in cut.completions for count in c.candidates.counts} == {20, 21}  # 21 with the sampled token
    assert_ratios_are_one(served, tmp_path / "same", [cut], 1.0)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"presence_penalty": 0.8, "frequency_penalty": 0.5, "logit_bias": {7: 5, 8: 5}},
        {"logit_bias": {7: 7, 8: 6}, "bad_words_ids": [[7, 7]], "suppress_tokens": list(range(50, 250))},
        {"min_tokens": 5, "stop_token_ids": list(range(3, VOCABULARY, 2))},
    ],
    ids=",".join,
)
def test_penalties_biases_and_bans_give_the_same_distribution_on_either_engine(served, tmp_path, options):
    harness, policy = served.serve(tmp_path)
    sampling = sampling_for(served.model, temperature=0.8, generation_kwargs=options)
    group = served.sample(policy, sampling)
    assert gap(harness.model, group, 0.8) > served.least_update
    for completion in group.completions:
        expected = distributions(harness.model, completion, sampling)[range(len(completion.ids)), completion.ids]
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=served.tolerance)


@pytest.mark.parametrize(("least", "ending"), [(0, "a"), (4, "a"), (0, "\ufffd")])
def test_a_stop_string_ends_a_completion_with_the_token_that_completes_it(served, tmp_path, least, ending):
    _, policy = served.serve(tmp_path)
    tokenizer, stops = make_tokenizer(), ["ab", "c<|end|>"]
    letters = [*tokenizer.convert_tokens_to_ids(["a", "b", "c", "<|end|>"])]
    options = {"allowed_token_ids": letters, "min_tokens": least, "temperature": 2}
    sampling = sampling_for(served.model, num_generations=32, generation_kwargs=options)
    # A stop string does not count in the prompt, nor across its end.
    prompt = (BOS, *letters, *tokenizer.encode(ending, add_special_tokens=False))
    requests = [asking(0, prompt, 0, sampling), asking(1, prompt, 0, replace(sampling, stop_strings=tuple(stops)))]
    free, stopped = served.run(served.groups(policy, requests))
    for whole, completion in zip(free.completions, stopped.completions, strict=True):
        ends = [n for n in range(least + 1, 9) if tokenizer.decode(whole.ids[:n]).endswith(tuple(stops))]
        assert completion.ids == whole.ids[: min(ends, default=8)]
        assert completion.finish_reason == ("stop" if ends else "length")
        assert len(completion.logprobs) == len(completion.candidates.counts) == len(completion.ids)
    texts = [tokenizer.decode(completion.ids) for completion in stopped.completions]
    assert all(any(text.endswith(stop) for text in texts) for stop in stops)


def test_any_stop_id_finishes_a_completion_and_is_kept(served, tmp_path):
    _, policy = served.serve(tmp_path)
    stops = tuple(range(3, VOCABULARY, 6))
    completions = served.sample(policy, Sampling(32, 5, 1.0, stops)).completions
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    assert len({completion.ids[-1] for completion in completions if completion.finish_reason == "stop"}) > 1
    for completion in completions:
        assert (completion.ids[-1] in stops) == (completion.finish_reason == "stop")
        assert not set(completion.ids[:-1]) & set(stops)
        assert completion.loss_mask[-1]


def test_samples_follow_the_seed_and_not_the_models_top_k_of_one(served, tmp_path):
    _, policy = served.serve(tmp_path)
    first, again, other = ([c.ids for c in served.sample(policy, seed=seed).completions] for seed in (2**61, 2**61, 99))
    assert first == again
    assert len({*first, *other}) == 2 * SAMPLING.count


def test_a_groups_samples_do_not_depend_on_its_neighbours(served, tmp_path):
    _, policy = served.serve(tmp_path)
    together, _ = served.run(served.groups(policy, [asking(0, PROMPT, 0), asking(1, PROMPT[:9], 50)]))
    assert [c.ids for c in together.completions] == [c.ids for c in served.sample(policy).completions]


def test_greedy_takes_the_likeliest_token(served, tmp_path):
    harness, policy = served.serve(tmp_path)
    first, second = served.sample(policy, Sampling(2, 6, 0.0, (EOS,))).completions
    logits = harness.model(input_ids=torch.tensor([PROMPT + first.ids])).logits[0, len(PROMPT) - 1 : -1]
    assert first.ids == second.ids == tuple(logits.argmax(-1).tolist())


def test_adapters_are_served_side_by_side_and_whole_weights_replace_each_other(served, tmp_path):
    (old, old_policy), (new, new_policy) = (served.serve(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    if served.lora:

        async def both():
            return await asyncio.gather(*(served.groups(p, [asking(0, PROMPT, 0)]) for p in (old_policy, new_policy)))

        (from_old,), (from_new,) = served.run(both())
        assert max(gap(old.model, from_old), gap(new.model, from_new)) < served.tolerance
        served.run(served.engine.release(old_policy))
    with pytest.raises(KeyError):
        served.sample(old_policy)
    assert gap(new.model, served.sample(new_policy)) < served.tolerance


def test_the_adapters_of_two_runs_in_one_batch_each_match_their_own_learner(served, tmp_path):
    if not served.lora:
        pytest.skip("whole weights are served one at a time")
    learners = [served.learner(tmp_path / run, seed=seed).run() for seed, run in enumerate("ab", 5)]
    policies = [PolicyVersion(run, 1, 0) for run in "ab"]
    for policy, learner in zip(policies, learners, strict=True):
        served.run(served.engine.load_files(policy, learner.published[-1]))

    async def together():
        requests = [asking(position, PROMPT, position) for position in range(2)]
        return await asyncio.gather(*(served.groups(policy, requests) for policy in policies))

    for groups, own, other in zip(served.run(together()), learners, reversed(learners), strict=True):
        assert max(gap(own.model, group) for group in groups) < served.tolerance
        assert min(gap(other.model, group) for group in groups) > served.least_update


def test_the_base_can_be_served_again_after_other_weights(served, tmp_path):
    served.sample(served.serve(tmp_path)[1])
    served.run(served.engine.serve_base(base := PolicyVersion("next run", 1, 0)))
    assert gap(AutoModelForCausalLM.from_pretrained(served.model), served.sample(base)) < served.tolerance


def test_progress_rises_long_before_a_completion_ends(served, tmp_path):
    async def watch():
        seen, sampling = set(), asyncio.create_task(served.groups(policy, [request]))
        while not sampling.done():
            seen.add(served.engine.progress)
            await asyncio.sleep(0.001)
        return seen

    _, policy = served.serve(tmp_path)
    request, before = asking(prompt=PROMPT[:2], sampling=Sampling(1, 190, 1.0, ())), served.engine.progress
    seen = served.run(watch())
    assert served.engine.progress == before + 190
    assert seen & set(range(before + 1, before + 190))


def test_a_sleeping_engine_wakes_for_weights_before_its_cache_and_for_a_request(served, tmp_path, monkeypatch):
    """On a CPU, vLLM keeps its memory, but it does stop until it is woken."""
    if not served.is_vllm:
        pytest.skip("only vLLM sleeps")
    calls, llm = [], served.engine._llm

    def note(name, label=None):
        method = getattr(llm, name)
        monkeypatch.setattr(llm, name, lambda *a, **k: calls.append(label or (name, *a)) or method(*a, **k))

    note("sleep")
    note("wake_up")
    note("collective_rpc" if served.lora else "pause_generation", "load")
    for _ in range(2):
        served.run(served.engine.sleep())
    assert served.run(llm.is_sleeping())
    harness, policy = served.serve(tmp_path)
    assert gap(harness.model, served.sample(policy)) < served.tolerance
    served.run(served.engine.sleep())
    assert gap(harness.model, served.sample(policy)) < served.tolerance
    asleep, weights, cache = ("sleep",), ("wake_up", ["weights"]), ("wake_up", ["kv_cache"])
    assert calls == [asleep, weights, "load", cache, asleep, weights, cache]


def test_a_third_adapter_loads_while_two_others_are_in_use(served, tmp_path):
    """An evaluation outlives two updates, so there is one adapter more than vLLM has places for."""
    if not (served.lora and served.is_vllm):
        pytest.skip("only vLLM has a limit")
    versions = [served.serve(tmp_path / str(seed), seed=seed) for seed in (1, 2)]
    third = served.learner(tmp_path / "third", seed=3).run()
    long = [asking(prompt=PROMPT[:2], sampling=Sampling(1, 190, 1.0, ()))]

    async def sample():
        policy, before = PolicyVersion("test", 1, next(VERSIONS)), served.engine.progress
        running = [asyncio.create_task(served.groups(earlier, long)) for _, earlier in versions]
        while served.engine.progress < before + 2:
            await asyncio.sleep(0.001)
        await served.engine.load_files(policy, third.published[-1])
        return await asyncio.gather(*running, served.groups(policy, [asking()]))

    for harness, (group,) in zip([*(each for each, _ in versions), third], served.run(sample()), strict=True):
        assert gap(harness.model, group) < served.tolerance


@pytest.mark.vllm
def test_experts_are_laid_out_for_their_kernel_after_each_reload(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "max_position_embeddings": 200}
    base = save_model(tmp_path / "base", "qwen3_moe", **experts)
    config = GeneratorsConfig(engine="vllm", dtype="float32", max_model_len=200)
    with asyncio.Runner() as runner, closing((served := Served(runner, base, None, config)).engine):
        checksums = runner.run(served.engine._llm.collective_rpc("parameter_checksums"))
        model = nudge(AutoModelForCausalLM.from_pretrained(base), scale=0.05)
        model.save_pretrained(tmp_path / "changed")
        assert gap(model, served.sample(served.load(tmp_path / "changed"))) < served.tolerance
        served.load(base)
        assert runner.run(served.engine._llm.collective_rpc("parameter_checksums")) == checksums
