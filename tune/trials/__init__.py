"""Running the trials. Ray Tune decides which trial runs and for how long, and the driver does the training.

- `resources`: how many trials fit at once.
- `runner`: owns the running sweep, and decides when it has to stop.
- `trial`: one training run that pauses at each evaluation.
- `tuner`, `trainable`, `optuna_search`: the bridge to Ray Tune, and Optuna's searcher.
- `shared_actors`, `shared_rewards`: the actors and the rewards that the trials share.
- `baseline`: evaluates the starting model once for all trials.
"""
