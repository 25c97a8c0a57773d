"""All the rewrites that make a model fast on the CPU, in their order."""

from collections.abc import Callable
from typing import Any

from metagrad._cpu.channels_last import with_channels_last
from metagrad._cpu.convolution import with_tuned_convolutions
from metagrad._cpu.flat_products import with_flat_products
from metagrad._jaxpr.program import Program, trace


def trace_tuned(fn: Callable[..., Any], *args: Any) -> Program:
    """`trace`, for a model that is yet to be differentiated."""
    return with_flat_products(with_tuned_convolutions(with_channels_last(trace(fn, *args), *args)))
