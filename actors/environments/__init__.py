"""Runs the tools that a model calls, and holds the instances of environments. Plain tools need no instance.

- `calls`: what an episode asks of its environment, and the contract of the two places where that can run.
- `config`: the `environment_pool` section.
- `loading`: imports tools and factories, and says which methods of an environment are tools.
- `host`: carries out calls as TRL does. It needs no Ray.
- `pool`: `EnvironmentPool`, which places episodes on CPU workers and scales those. Start reading here.
- `handle`, `actor`: the two ends of one worker, in the pool's process and in its own.
- `instances`: keeps instances for reuse, and limits how many are in use.
- `remote`: what a reward gets in place of an instance that lives in a worker.
- `in_script`: the calls that stay in the process of a TRL script.
"""
