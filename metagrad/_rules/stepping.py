"""Tell whether plain JAX, under `disable_jit`, would give code another derivative than we do."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from metagrad._debugging import if_traceable, quietly
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.rewrite import Rewriter
from metagrad._rules.exact import made_exact
from metagrad._rules.kinks import without_kink
from metagrad._rules.surrogates import with_surrogates_used_once

_without_kinks = Rewriter(without_kink)


def differs_from_plain_jax(loss: Program) -> bool:
    """Whether JAX's own second derivative of this loss may be another than that of the run."""
    exact = made_exact(loss)
    return with_surrogates_used_once(exact) is not exact or _without_kinks(loss) is not loss


def refuse_rules(run: Callable[[], Any], matters: Callable[[Program], bool]) -> None:
    """For code that cannot be traced whole: raise if a call of a custom rule in it `matters`."""
    from unittest import mock

    found, kinds = [], (jax.custom_jvp, jax.custom_vjp)

    def noting(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            found.append(lambda: original(*args, **kwargs))
            return original(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack, quietly():
        for kind in kinds:
            stack.enter_context(mock.patch.object(kind, "__call__", noting(kind.__call__)))
        run()
    if any(if_traceable(lambda call=call: matters(trace(call))) for call in found):  # type: ignore[misc]
        raise ValueError(
            "This code has a custom derivative rule, whose meta-gradient is exact only if the code "
            "can be traced. But it reads a value, as `float(x)` or `if x > 0` does. Use `print(x)` "
            "or `jax.debug.print`, or step through it without the outer derivative."
        )
