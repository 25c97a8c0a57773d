import jax
import jax.numpy as jnp
import optax

import metagrad as mg


def make_state():
    learner = mg.Learner(lambda params, _, ctx: params[0].sum(), optax.adam(0.1))
    return learner.init([jnp.zeros((30, 20))] * 50, key=jax.random.key(0))


def test_a_state_prints_as_a_summary():
    text = repr(make_state())
    assert "params=<50 arrays, 30,000 values, float64>" in text
    assert "step=0" in text
    assert len(text) < 250


def test_it_prints_when_traced_stacked_or_made_of_shapes():
    state, texts = make_state(), []
    shapes = jax.eval_shape(lambda state: texts.append(repr(state)) or state, state)
    assert texts == [repr(shapes)]
    assert "step=int32[]" in texts[0]
    assert "step=int32[2]" in repr(jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), state))
    assert "step=()" in repr(jax.tree.map(jnp.shape, state))
