"""Watching a run while it trains.

- `step_metrics`: the metrics of a step.
- `health`, `trends`: rules that warn or stop the run, from one batch and from the run's history.
- `notices`, `progress`: what the terminal shows.
- `tracking`: Weights & Biases.
"""
