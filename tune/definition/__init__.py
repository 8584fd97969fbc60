"""What a sweep is asked to do. Nothing here starts Ray.

- `config`: the `tune` section.
- `space`: the search space and its points.
- `keys`: which config keys may be swept.
- `budget`: the number of completions that every trial samples.
- `metric`: the number that ranks the trials.
- `spec`: all of the above as a `SweepSpec`, which makes each trial's config.
- `checks`: builds the spec from a config file, and rejects bad points.
"""
