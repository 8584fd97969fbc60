"""Learners: TRL's GRPOTrainer under Ray Train, fed with batches from outside."""
