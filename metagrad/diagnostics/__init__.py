"""Find out whether a meta-gradient is right, where it goes bad, and whether it is of use.

Each function runs on the host, outside jit, and returns a report that prints as text.
"""

from metagrad.diagnostics._gradient_check import DirectionCheck, GradientCheck, check_gradient
from metagrad.diagnostics._smoothness import Smoothness, smoothness
from metagrad.diagnostics._trajectory import NonFinite, Trajectory, trajectory

__all__ = [
    "DirectionCheck",
    "GradientCheck",
    "NonFinite",
    "Smoothness",
    "Trajectory",
    "check_gradient",
    "smoothness",
    "trajectory",
]
