"""Playing policies in envs: for a learner, for a user, and for evaluation."""
