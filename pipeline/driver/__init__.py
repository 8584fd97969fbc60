"""The driver: the process that the user starts. It runs the coordinator in a thread, and records what that reports.

- `supervisor.py`: runs one attempt in the background, and passes its events to the callbacks.
- `attempt.py`: what that attempt does. It starts the actors and hands them to the coordinator.
- `recorder.py`: the callback that writes the run folder, the terminal and the trackers.
- `final_model.py`: writes `model/` from the last checkpoint or the best.
- `script_rewards.py` and `script_tools.py`: call the rewards and tools that stay in a TRL script's process.
- `evaluate.py` and `score.py`: the same actors without learners, for `grpo eval` and `grpo score`.
- `event_loop.py`: runs coroutines from plain code.
"""
