"""The reward pool: runs reward functions on CPU workers, with deadlines."""
