"""Hyperparameter sweeps with Ray Tune. The command `grpo-tune` is the whole public interface of this package.

- `cli`: the command's arguments.
- `sweep`: one sweep from start to end.
- `definition/`: reads and checks the `tune` section, and makes each trial's config.
- `trials/`: runs the trials under Ray Tune, on shared actors.
- `results/`: stores and ranks what the trials reached.
"""
