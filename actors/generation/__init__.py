"""Generators: actors that sample completions from named versions of the policy.

In the coordinator:
- `router.py`: sends each request to a generator, as soon as one has room, with the right weights.
- `pool.py`: keeps the set of generators at its size, and replaces those that are lost.
- `handle.py`: one generator as seen from outside, with its deadlines and errors.
- `room.py`: how much work one generator has.

In each generator:
- `actor.py`: the Ray actor. It receives weights, calls the engine and decodes the completions.
- `completion_reader.py`: from a completion's ids to the text or messages that rewards read.
- `engine.py`: the contract of the two engines.
- `vllm_engine.py`, `vllm_sampling.py`, `vllm_weights.py` and `vllm_worker.py`: the engine for GPUs.
- `transformers_engine.py`, `decoding.py` and `logits.py`: the engine for machines without vLLM.
- `candidates.py`: what both report of the tokens that top-k and the like leave to sample from.

`judge_server.py` serves a judge's model on the same engines, and `config.py` is the `generators` section.
"""
