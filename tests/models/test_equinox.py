import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metagrad.models import split
from tests.models.zoo import context
from tests.support import assert_close

KEY = jax.random.key(0)
ROWS = np.array([[1.0], [3.0]])


def batch_norm(axis_name="batch", mode="batch"):
    return eqx.nn.BatchNorm(1, axis_name, eps=0.0, momentum=0.5, mode=mode)


def test_a_stock_model_with_functions_among_its_leaves():
    model = eqx.nn.MLP(1, 2, 3, 1, key=KEY)
    net = split(model)
    assert sorted(net.params["layers"]["1"]) == ["bias", "weight"]
    assert_close(
        net.apply(net.params, context(net, training=True), ROWS), (jax.vmap(model)(ROWS), None)
    )
    assert eqx.tree_equal(net.merge(net.params), model)


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_a_model_that_holds_its_initial_state_needs_no_other(mode):
    model = eqx.nn.Sequential([batch_norm(mode=mode), eqx.nn.Lambda(jnp.negative)])
    net = split(model)
    assert sorted(net.params["layers"]["0"]) == ["bias", "weight"]
    output, model_state = net.apply(net.params, context(net, training=True), ROWS)
    assert_close(output, 2 - ROWS)

    merged, state = net.merge(net.params, model_state)
    assert eqx.nn.inference_mode(merged)(jnp.array([2.0]), state)[0] == 0  # the mean it saw


def test_transductive_overrides_an_argument():
    net = split(batch_norm(), transductive=True)
    output, _ = net.apply(net.params, context(net, training=False), ROWS, inference=True)
    assert_close(output, ROWS - 2)
    assert type(net.merge(net.params, net.model_state)[0]) is eqx.nn.BatchNorm


def test_a_model_may_take_the_whole_batch():
    class Centred(eqx.Module):
        gain: jax.Array
        order: jax.Array

        def __call__(self, x):
            return self.gain * (x - x.mean())[self.order]

    net = split(Centred(jnp.array(2.0), jnp.array([1, 0])), takes_batch=True)
    assert list(net.params) == ["gain"]
    assert net.apply(net.params, context(net, training=True), ROWS)[0].tolist() == [[2], [-2]]


def test_mistakes_with_state_name_their_remedy():
    model, state = eqx.nn.make_with_state(batch_norm)()
    for variables in (None, {}):
        with pytest.raises(TypeError, match="make_with_state"):
            split(model, variables)
    with pytest.raises(ValueError, match="lacks batch_counter"):
        split(model, eqx.nn.State(batch_norm()))
    net = split(model, state)
    with pytest.raises(TypeError, match="an argument named `state`"):
        net.apply(net.params, context(net, training=True), ROWS, state)


def test_rejects_batch_norms_that_disagree_on_the_axis():
    net = split(eqx.nn.Sequential([batch_norm("a"), batch_norm("b")]))
    with pytest.raises(ValueError, match="takes_batch=True"):
        net.apply(net.params, context(net, training=True), ROWS)
