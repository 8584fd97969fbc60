"""Learners: TRL's `GRPOTrainer` under Ray Train, fed with batches from outside.

A command travels from the coordinator down this list:
- `learners.py`: all learners seen as one, with `assign`, `train`, `send_weights` and `save`.
- `commands.py`: those commands, and the replies.
- `actor.py` and `ray_train.py`: the actor that runs Ray Train and relays the commands to its workers.
- `worker.py`: the loop on each rank that carries them out.
- `runs.py`: the runs that a rank holds, which in a sweep are several. They have one base, in `shared_base.py`.
- `trainer.py`: the `Learner`, a subclass of TRL's trainer that runs without Ray.

The parts of a step are `micro_batches.py`, `forward.py`, `entropy.py`, `sharding.py` (FSDP) and `step_metrics.py`.
`checkpoints.py` says what a checkpoint holds, and `snapshot.py` divides the copying and writing among the ranks.
`config.py` has the settings, and the `LearnerSpec` that carries them to a learner. `checks.py` validates them, and
`build.py` makes the model and TRL's arguments.
"""
