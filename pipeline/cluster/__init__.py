"""Putting a run on a Ray cluster.

- `connect.py`: joins a cluster or starts a private one.
- `hardware.py`: the nodes that the cluster has (`live_nodes.py`) or can get (`autoscaler.py`).
- `plan.py`: decides what runs where, with `layout.py` for GPUs, `resources.py` for CPUs and `engines.py` for each
  `auto`. `refusal.py` explains what does not fit.
- `actors.py`: starts the actors of a plan, and ends them. `early_start.py` gives the learners a head start.
- `gathering.py`: waits for a shared cluster to provide the actors' resources, one job at a time and with a deadline.
- `shipping.py`: sends the rewards, models and secrets to actors on any node.
- `judge_storage.py`: keeps the judges' files at a URI.
"""
