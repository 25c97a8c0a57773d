"""One differentiable loop, which knows nothing of a Learner."""
