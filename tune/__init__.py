"""Sweeps with Ray Tune. The command `grpo-tune` is the whole public interface of this package."""
