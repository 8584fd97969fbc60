"""What a sweep is asked to do. Nothing here starts Ray.

- `config`: the `tune` section.
- `space`: the keys that may be swept, their ranges, and the points to try.
- `metric`: the number that ranks the trials.
- `rungs`: where successive halving compares the trials.
- `spec`: all of the above as a `SweepSpec`, which makes each trial's config and keeps it to the budget.
- `checks`: builds the spec from a config file, and rejects bad points.
"""
