"""Show what the automatic settings chose, and the memory needed, without running anything."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from metagrad._checks import spell_bytes
from metagrad._debugging import filtered
from metagrad._jaxpr.notes import noting, read_notes


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `plan` found. Print it for a summary.

    Attributes:
        choices: A sentence for each distinct `unroll`, `map_tasks` and use of mixed mode.
        working_bytes: The memory that the compiled program needs beside its inputs and outputs.
        argument_bytes: The size of its inputs.
        output_bytes: The size of its outputs.
        rewrites: The tuning that is in force: see `config.tuning`.

    >>> plan(jax.numpy.sum, jax.ShapeDtypeStruct((1000,), "float32")).argument_bytes
    4000
    """

    choices: tuple[str, ...]
    working_bytes: int
    argument_bytes: int
    output_bytes: int
    rewrites: tuple[str, ...] = ()

    def __str__(self) -> str:
        memory = (
            f"memory: {spell_bytes(self.working_bytes)} working, "
            f"{spell_bytes(self.argument_bytes)} of arguments, "
            f"{spell_bytes(self.output_bytes)} of outputs"
        )
        tuning = f"rewrites: {', '.join(self.rewrites) or 'none'}"
        return "\n".join([*self.choices, tuning, memory])


@filtered
def plan(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    """Compile `fn` for these arguments, which may be `jax.ShapeDtypeStruct`s, and do not run it.

    Pass the function that you would jit, `jax.grad` included.

    >>> import metagrad as mg
    >>> def decay(x):
    ...     return mg.unroll(lambda x, _: (jax.numpy.sin(x), None), x, mg.repeat(None, 100),
    ...                      checkpoints=20)[0]
    >>> plan(jax.grad(decay), 1.0).choices
    ('unroll of 100 steps: checkpoints nested 10 x 10, storing 20 states of 4 B',)
    """
    with noting(True):
        lowered = (fn if hasattr(fn, "lower") else jax.jit(fn)).lower(*args, **kwargs)
    notes = read_notes(lowered)
    memory = lowered.compile().memory_analysis()
    if memory is None:
        raise RuntimeError("This backend does not report its memory use.")
    return Plan(
        choices=notes["choice"],
        working_bytes=memory.temp_size_in_bytes,
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        rewrites=tuple(sorted(notes["rewrite"])),
    )
