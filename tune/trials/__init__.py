"""Running the trials. Ray Tune runs the jobs that the scheduler gives it, and the driver does the training.

- `resources`: how many trials fit at once.
- `scheduler`: which trial trains next, and how far. `halving` and `optuna_search` make its choices.
- `runner`: owns the running sweep, and decides when it has to stop.
- `trial`: one job, in which a training run goes on until it pauses or ends.
- `tuner`, `trainable`: the bridge to Ray Tune.
- `shared_actors`, `shared_rewards`: the actors and the rewards that the trials share.
- `baseline`: evaluates the starting model once for all trials.
"""
