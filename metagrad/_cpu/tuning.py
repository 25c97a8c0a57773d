"""The one place where tuning is applied.

Which platform a program is for is known only when it is lowered. So an operation is swapped for a
stand-in that picks its form then. A change of structure is traced in both forms, of which
`lax.platform_dependent` lowers one.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from metagrad._checks import PyTree
from metagrad._cpu import tasks
from metagrad._cpu.channels_last import with_channels_last
from metagrad._cpu.convolution import tuned_convolution
from metagrad._cpu.cores import is_on_cores
from metagrad._cpu.cores import mesh_of_cores as mesh_of_cores
from metagrad._cpu.early_pools import with_early_pools
from metagrad._cpu.flat_products import tuned_product, with_flat_products
from metagrad._cpu.loops import ON_CPU, Room
from metagrad._cpu.low_rank import with_low_rank_steps
from metagrad._cpu.pooling import tuned_max_pool
from metagrad._cpu.thin_products import with_thin_products_stacked
from metagrad._jaxpr.equations import as_jit, checkpoint_of
from metagrad._jaxpr.primitives import policies_see_stand_ins
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.rewrite import Rewriter, is_call_or_control_flow
from metagrad._jaxpr.traits import Trait, is_platform_choice
from metagrad.config import is_tuning

Result = TypeVar("Result")
Setting = TypeVar("Setting")

# For a caller that compiles for devices at hand: their platform, whose form alone is then traced.
compiling_for = jax.make_user_context(None)


def tuned(run: Callable[[Program], Result], program: Program) -> Result:
    """`run(program)`, with `program` in the form that suits the platform."""
    return tuned_with(lambda program, _: run(program), program, None, None)


def tuned_with(
    run: Callable[[Program, Setting], Result], program: Program, for_cpu: Setting, other: Setting
) -> Result:
    """`run(program, setting)`, with the form and the setting that suit the platform."""
    if not is_tuning():
        return run(program, other)
    on_cpu, elsewhere = _forms(program)
    if on_cpu is elsewhere and for_cpu == other:
        return run(_with_stand_ins(on_cpu), for_cpu)
    return _either(lambda: run(_with_stand_ins(on_cpu), for_cpu), lambda: run(elsewhere, other))


def rooms() -> tuple[Room, Room]:
    """What a loop may store on a CPU, and on any other platform."""
    return ON_CPU, Room.anywhere()


def tuned_tasks(
    run: Callable[[Program, tasks.Form | None], PyTree],
    program: Program,
    row: PyTree,
    count: int | None,
) -> PyTree:
    """`run(program, form)`, where `form` is how a CPU should map `count` tasks, or None."""
    if not is_tuning():
        return run(program, None)
    on_cpu, elsewhere = _forms(program)
    if factored := with_low_rank_steps(on_cpu, row):
        on_cpu, form = factored, tasks.Form()
    else:
        form = tasks.choose(on_cpu, count)
    if on_cpu is elsewhere and form.size is None:
        return run(_with_stand_ins(on_cpu), form)
    return _either(lambda: run(_with_stand_ins(on_cpu), form), lambda: run(elsewhere, None))


def tuned_map(program: Program, rows: PyTree, size: int) -> PyTree:
    """`program` on each row, `size` at a time under `vmap`. The result is not differentiated."""

    def run(program: Program) -> PyTree:
        return lax.map(lambda row: program(row), rows, batch_size=size)

    def on_cpu() -> PyTree:
        return with_flat_products(trace(lambda: run(with_thin_products_stacked(program))))()

    return _either(on_cpu, lambda: run(program)) if is_tuning() else run(program)


def _either(on_cpu: Callable[[], Result], elsewhere: Callable[[], Result]) -> Result:
    if is_on_cores() or compiling_for.value == "cpu":
        return on_cpu()
    if compiling_for.value:
        return elsewhere()
    return lax.platform_dependent(cpu=on_cpu, default=elsewhere)


def _forms(program: Program) -> tuple[Program, Program]:
    """The program for a CPU, and for any other platform.

    Choices within it are settled, so that no loop holds one and nested choices do not multiply.
    """
    if not program.has(Trait.PLATFORM_CHOICE):
        return _rearranged(program), program
    return _rearranged(_for_cpu(program)), _for_others(program)


def _rearranged(program: Program) -> Program:
    return with_early_pools(with_channels_last(program))


def _taking_branch(index: int) -> Rewriter:
    def settle(equation: JaxprEqn, _: Jaxpr) -> Sequence[JaxprEqn] | None:
        if not is_platform_choice(equation):
            return None
        branch = equation.params["branches"][index]
        return [as_jit(equation.replace(equation.invars[1:]), branch)]

    return Rewriter(settle, is_call_or_control_flow)


def _stand_in(equation: JaxprEqn, around: Jaxpr) -> Sequence[JaxprEqn] | None:
    return (
        tuned_convolution(equation) or tuned_max_pool(equation) or tuned_product(equation, around)
    )


def _may_hold_stand_ins(equation: JaxprEqn) -> bool:
    checkpoint = checkpoint_of(equation)
    if checkpoint and checkpoint.policy and not policies_see_stand_ins():
        return False
    return is_call_or_control_flow(equation)


_for_cpu, _for_others = _taking_branch(0), _taking_branch(1)
_with_stand_ins = Rewriter(_stand_in, _may_hold_stand_ins)
