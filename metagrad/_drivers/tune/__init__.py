"""Tune hyperparameters by their meta-gradients."""
