"""Figures. Each function draws on the axes that it is given, or on new ones, and returns them."""

from metagrad.plot._learning import adaptation, episode, images, learning_curve
from metagrad.plot._reports import gradient_check, mixture, smoothness, trajectory, tuning

__all__ = [
    "adaptation",
    "episode",
    "gradient_check",
    "images",
    "learning_curve",
    "mixture",
    "smoothness",
    "trajectory",
    "tuning",
]
