"""From prompts to a batch with advantages.

- `rollouts.py`: streams each group from the generators to the reward pool, as far ahead as staleness allows.
- `episodes.py`: plays a group's episodes side by side. Without tools, an episode is a single turn.
- `episode.py`, `transcript.py`, `turns.py`: the loop of one episode, what it has written, and sampling its turns.
- `batch.py`: a scored batch, and its samples, metrics and records.
- `advantages.py`: the maths from rewards to advantages.
- `spec.py`: `RunSpec`, which is all that one attempt at a run is given.
"""
