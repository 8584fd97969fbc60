"""From prompts to a batch with advantages.

- `rollouts.py`: streams each group from the generators to the reward pool, as far ahead as staleness allows.
- `batch.py`: a scored batch, and its samples, metrics and records.
- `advantages.py`: the maths from rewards to advantages.
- `spec.py`: `RunSpec`, which is all that one attempt at a run is given.
"""
