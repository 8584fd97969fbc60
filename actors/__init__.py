"""The four kinds of actor, and what they share. Imports point down this list.

- `environments/`: CPU workers run tools and hold environments. They are built from the parts of the reward pool.
- `generation/`: generators sample completions, with vLLM or transformers.
- `scoring/`: the reward pool runs reward functions on CPU workers.
- `learning/`: learners update the policy with TRL's loss, under Ray Train.
- `weights/`: new weights travel from the learners to the generators.
- `kernels/`: faster forward passes, for generators and learners alike.
- `model/`: loading and saving models and adapters.
- `runtime/`: placement, storage, deadlines and other needs of any actor.
- `types.py`: what passes between the actors. Read this first.
- `config.py`, `errors.py`, `masking.py`: the base of config sections, the errors that users see, and hiding secrets.

Generation, scoring and learning do not import each other. `pipeline/coordinator.py` connects them.
"""
