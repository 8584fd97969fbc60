"""The reward pool, which runs reward functions on CPU workers and gives every call a deadline.

- `config`, `calls`: the config sections, and the requests and results that pass through the pool.
- `pool`: `RewardPool.score` runs every reward on one group, with its `only_if` and its `clip`. Start reading here.
- `states`: passes the state of stateful rewards from group to group.
- `search`: retries a failed call, and finds the completions that cause the failure.
- `workers`: chooses a worker for each call, batches quick calls, and watches the workers' memory through `usage`.
- `sync_workers`: the workers that take one call at a time, and grow in number with the backlog.
- `scaling`: starts and ends workers as the backlog and the memory allow. The environment pool uses it too.
- `async_worker`: the worker that runs many calls to async rewards at once.
- `handle`, `actor`: the two ends of one worker, in the pool's process and in its own.
- `scorer`, `reward`: call a reward as TRL does, and notice when it changes its own attributes.
- `loading`: imports a reward from the code as it was when the run started.
- `built_ins`: acts on the traits that built-in rewards declare.
- `checks`: finds out before a run that a reward cannot work.
- `script_calls`: calls the rewards that stay in the process of a TRL script.
"""
