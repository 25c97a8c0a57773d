import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from metagrad.models import split
from tests.models import zoo
from tests.models.zoo import context
from tests.support import assert_close

KEY = jax.random.key(0)
ROWS = np.array([[1.0], [3.0]], np.float32)


def test_a_tie_survives_merging_and_the_copy_is_independent():
    model = nnx.Sequential(*(nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    before = float(model.layers[0].kernel[0, 0])
    net = split(model)
    merged = net.merge({"layers": {"0": {"kernel": jnp.full((1, 1), 3.0)}}})

    assert merged.layers[1].kernel is merged.layers[0].kernel
    assert_close(merged(ROWS), 9 * ROWS)
    merged.layers[0].kernel[...] += 1
    assert model.layers[0].kernel[0, 0] == before


def test_the_callers_mode_streams_and_classes_are_untouched():
    model = zoo.NnxImages(0.5, nnx.Rngs(0))
    net = split(model, transductive=True)
    for training in (True, False):
        ctx = context(net, training=training, key=KEY)
        jax.eval_shape(net.apply, net.params, ctx, jnp.ones(zoo.IMAGES))
    for each in (model, net.merge(net.params, net.model_state)):
        assert type(each.norm) is nnx.BatchNorm
        assert (each.drop.deterministic, each.drop.rngs.count[...]) == (False, 0)


def test_transductive_overrides_an_argument_and_keeps_a_subclass():
    class Doubled(nnx.BatchNorm):
        def __call__(self, x, train):
            return 2 * super().__call__(x, use_running_average=not train)

    model = Doubled(1, epsilon=0.0, rngs=nnx.Rngs(0))
    for transductive, expected in [(False, 2 * ROWS), (True, 2 * (ROWS - 2))]:
        net = split(model, transductive=transductive)
        assert_close(net.apply(net.params, context(net, training=False), ROWS)[0], expected)


def test_masked_statistics_are_the_layers_own():
    model, x = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)), np.float32([[1], [3], [99]])
    net = split(model)
    _, model_state = net.apply(net.params, context(net, training=True), x, mask=x < 9)
    model(x, mask=x < 9)
    assert_close(model_state, {"mean": model.mean[...], "var": model.var[...]})


def test_scanned_layers_get_a_mask_and_statistics_each():
    class Stack(nnx.Module):
        def __init__(self):
            @nnx.vmap
            def block(key):
                rngs = nnx.Rngs(key)
                return nnx.Sequential(nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

            self.blocks = block(jax.random.split(KEY, 3))

        def __call__(self, x):
            return nnx.scan(lambda block: block(x), in_axes=0, out_axes=0)(self.blocks)

    net, x = split(Stack()), jnp.tile(ROWS, 32)
    output, model_state = jax.jit(net.apply)(net.params, context(net, training=True, key=KEY), x)
    assert len(np.unique(np.asarray(output != 0), axis=0)) == 3
    means = model_state["blocks"]["layers"]["0"]["mean"]
    assert_close(means, np.full((3, 32), 0.02), rtol=1e-6)


class Noisy(nnx.Module):
    def __init__(self):
        self.rngs = nnx.Rngs(noise=0)
        self.calls = jnp.zeros((), jnp.int32)

    def __call__(self):
        self.calls += 1
        self.seen = nnx.Intermediate((self.calls,))
        return self.rngs.noise.normal()

    def draw(self, *, rngs):
        return rngs.normal()


def test_an_own_stream_moves_on_without_a_key_and_a_bare_array_is_state():
    model = Noisy()
    model()
    net = split(model)
    first, second = (net.apply({}, context(net, training=True, step=step)) for step in (0, 1))
    assert first[0] != second[0]
    assert first[1] == {"calls": 2}


@pytest.mark.parametrize("method", [None, "draw"])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_randomness_follows_the_key(method, make_key):
    net = split(Noisy())
    draws = [
        net.apply({}, context(net, training=True, key=make_key(seed)), method=method)[0]
        for seed in (0, 0, 1)
    ]
    assert draws[0] == draws[1] != draws[2]


def test_takes_no_variables():
    with pytest.raises(TypeError, match=r"split\(module\)"):
        split(Noisy(), {})
