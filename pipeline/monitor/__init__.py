"""Watching a run while it trains.

- `step_metrics`: the metrics of a step.
- `health`, `trends`: rules that warn or stop the run, from one batch and from the run's history.
- `notices`, `progress`: what the terminal shows.
- `tracking`: sends the metrics to the trackers, and the completions to Weights & Biases.
- `integrations`: transformers' callbacks for the other trackers.
"""
