"""The tuned convolutions against JAX's native ones."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import metagrad as mg
from metagrad._cpu import convolution, convolution_kernels
from tests.support import assert_close, python_loop, random_like, tuned, with_notes


def random_convolution(seed):
    """Any rank, layout, stride, padding (negative too), dilation of either operand, and groups."""
    rng = np.random.default_rng(seed)
    rank = int(rng.choice([1, 2, 2, 3]))

    def per_axis(*choices):
        return tuple(int(n) for n in rng.choice(choices, rank))

    def per_axis_or_ones(*choices):
        return per_axis(*choices) if rng.random() < 0.45 else (1,) * rank

    groups, depth, features = (int(rng.choice(c)) for c in ([1, 1, 2, 3], [1, 2, 9], [1, 2, 9]))
    taps = per_axis(1, 2, 3) if rank < 3 else per_axis(1, 2)
    shapes = [(2, groups * depth, *per_axis(7, 8)), (groups * features, depth, *taps)]
    orders = [tuple(int(axis) for axis in rng.permutation(rank + 2)) for _ in range(3)]
    settings = {
        "window_strides": per_axis_or_ones(1, 2, 3),
        "padding": list(zip(per_axis(-1, 0, 1, 4), per_axis(-1, 0, 1, 2), strict=True)),
        "lhs_dilation": per_axis_or_ones(1, 2, 3),
        "rhs_dilation": per_axis_or_ones(1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*orders),
        "feature_group_count": groups,
    }
    x, filters = (
        rng.normal(size=shape).transpose(np.argsort(order))
        for shape, order in zip(shapes, orders, strict=False)
    )
    return (lambda x, w: lax.conv_general_dilated(x, w, **settings)), x, filters


def products(convolve, x, filters):
    result, pull_back = jax.vjp(convolve, x, filters)
    return result, pull_back(random_like(result, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])  # the two take different kernels
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.costly
def test_any_form_equals_the_native_one(seed, dtype):
    convolve, *args = random_convolution(seed + 100 * (dtype is np.float32))
    expected = jax.jit(lambda x, w: products(convolve, x, w))(*args)
    actual = jax.jit(lambda x, w: products(tuned(convolve), x, w))(*(a.astype(dtype) for a in args))
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype(dtype)}
    assert_close(actual, expected, rtol=0, atol=2e-4 if dtype is np.float32 else 1e-11)


@pytest.mark.parametrize(("groups", "dtype"), [(1, np.float64), (2, np.float64), (2, np.float32)])
def test_a_filter_with_too_many_taps_to_slice(groups, dtype):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (2, 1), "SAME", feature_group_count=groups)

    args = random_like((np.zeros((2, 4, 10, 9), dtype), np.zeros((6, 4 // groups, 9, 9), dtype)), 0)
    actual, expected = (
        jax.jit(lambda x, w, f=f: products(f, x, w))(*args) for f in (tuned(convolve), convolve)
    )
    assert_close(actual, expected, rtol=0, atol=1e-4 if dtype is np.float32 else 1e-11)


@pytest.mark.parametrize("separate_calls", [False, True])
@pytest.mark.parametrize(
    "maps", [[(0, None)], [(None, 0)], [(0, 0)], [(0, None), (None, 0)], [(0, 0), (0, None)]]
)
@pytest.mark.costly
def test_vmap_inside_and_outside_the_derivative(maps, separate_calls, monkeypatch):
    monkeypatch.setattr(convolution, "_SEPARATE_CALL_FLOPS", 0 if separate_calls else math.inf)
    convolve, *args = random_convolution(7 + separate_calls)

    def mapped(fn):
        for axes in maps:
            fn = jax.vmap(fn, axes)
        return fn

    for size, axes in enumerate(maps, start=2):
        args = [
            a if axis is None else np.stack([a] * size) for a, axis in zip(args, axes, strict=True)
        ]
    args = random_like(args, 1)

    def both_orders(fn):
        inside = products(mapped(fn), *args)
        return inside, mapped(lambda x, w: products(fn, x, w))(*args)

    actual, expected = (jax.jit(lambda f=f: both_orders(f))() for f in (tuned(convolve), convolve))
    assert_close(actual, expected, atol=1e-10)


def test_narrow_inputs_with_a_wide_result():
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1,), "SAME", preferred_element_type=jnp.float32)

    args = random_like((jnp.zeros((2, 3, 8), jnp.bfloat16), jnp.zeros((4, 3, 3), jnp.bfloat16)), 0)
    result, grads = jax.jit(lambda x, w: products(tuned(convolve), x, w))(*args)
    assert [a.dtype for a in (result, *grads)] == [jnp.float32, jnp.bfloat16, jnp.bfloat16]
    expected = products(convolve, *(a.astype(jnp.float32) for a in args))
    assert_close(result, expected[0], atol=1e-5)
    assert_close([g.astype(jnp.float32) for g in grads], list(expected[1]), rtol=2**-7)


@pytest.mark.parametrize(("dtype", "batch"), [(np.int32, 2), (np.complex128, 2), (np.float64, 0)])
def test_unusual_operands_stay_native(dtype, batch):
    def convolve(x, w):
        return lax.conv(x, w, (1,), "SAME")

    args = random_like((np.zeros((batch, 3, 8), dtype), np.zeros((4, 3, 3), dtype)), 0, scale=3)
    assert_close(jax.jit(tuned(convolve))(*args), convolve(*args))


def layer(x, w):
    return jnp.tanh(lax.conv(x, w, (1, 1), "SAME"))


WRAPPED_LAYERS = {
    "plain": layer,
    "jit": jax.jit(layer),
    "checkpoint": jax.checkpoint(layer),
    "scan": lambda x, w: lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x.sum() < 1e9, layer, lambda x, w: x, x, w),
    "transposed": lambda x, w: lax.conv_transpose(
        x, w, (2, 2), "SAME", None, ("NCHW", "OIHW", "NCHW")
    ),
}


def meta_loss(name):
    def loss(w, x, ctx):
        return (jnp.sin(WRAPPED_LAYERS[name](x, w)) ** 2).mean()

    def ours(w, x):
        learner = mg.Learner(loss, optax.sgd(0.5))
        state, _ = mg.unroll(learner.step, learner.init(w), mg.repeat(x, 2))
        return learner.evaluate(state, -x).loss

    def plain(w, x):
        w, _ = python_loop(lambda w, x: (w - 0.5 * jax.grad(loss)(w, x, None), 0), w, [x, x])
        return loss(w, -x, None)

    return ours, plain


def layer_arguments(dtype=float):
    return random_like((jnp.zeros((2, 2, 2, 2), dtype), jnp.zeros((3, 2, 5, 4), dtype)), 0, 0.5)


@pytest.mark.parametrize("name", WRAPPED_LAYERS)
@pytest.mark.costly
def test_a_learner_tunes_the_losss_own_convolutions(name):
    ours, plain = (jax.jit(jax.grad(fn, (0, 1))) for fn in meta_loss(name))
    text = with_notes(ours.lower)(*layer_arguments()).as_text(debug_info=True)
    assert "metagrad_rewrite[convolutions]" in text
    assert "stablehlo.convolution" not in text  # in float64, none is left for the library
    assert_close(ours(*layer_arguments()), plain(*layer_arguments()))


def test_evaluate_alone_is_tuned():
    learner = mg.Learner(lambda w, x, ctx: layer(x, w).sum(), optax.sgd(0.1))
    w, x = layer_arguments()
    assert "convolution_product" in str(jax.make_jaxpr(learner.evaluate)(learner.init(w), x))


def test_third_order_and_forward_mode():
    w, x = layer_arguments()

    def curvature(fn):
        return jax.jit(lambda: jax.jvp(lambda w: jax.grad(fn)(w, x), (w,), (random_like(w, 1),)))()

    ours, plain = meta_loss("plain")
    assert_close(curvature(ours), curvature(plain))


@pytest.mark.parametrize(("groups", "depth"), [(1, 24), (2, 16), (1, 7)])
@pytest.mark.costly
def test_images_whose_patches_leave_the_cache(groups, depth):
    def convolve(x, w):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, groups)

    args = random_like((jnp.zeros((8, 32, 32, depth)), jnp.zeros((3, 3, depth // groups, 24))), 0)
    actual = jax.jit(lambda *args: products(tuned(convolve), *args))(*args)
    assert_close(actual, products(convolve, *args), atol=1e-10)


# The image, the filter, and lax's strides, padding and dilation of the filter.
IN_TWO_PARTS = {
    "uneven padding": ((4, 7, 6, 9), (3, 2, 9, 5), (1, 1), [(0, 2), (2, -1)], (1, 1)),
    "dilated": ((4, 12, 7, 9), (2, 3, 9, 5), (1, 1), [(1, 0), (2, 2)], (3, 2)),
    "cropped and strided": ((4, 13, 9, 9), (2, 3, 9, 5), (1, 2), [(0, 1), (-1, 1)], (1, 1)),
    "a line": ((4, 8, 9), (3, 9, 2), (1,), [(1, 1)], (1,)),
    "a volume": ((4, 4, 3, 5, 3), (3, 2, 3, 3, 4), (1, 1, 1), [(1, 1), (1, 0), (0, 1)], (1, 1, 1)),
}


@pytest.mark.parametrize("cache", [2**30, 6000])  # the second holds a part of the batch
@pytest.mark.parametrize("name", IN_TWO_PARTS)
def test_patches_along_all_axes_but_the_first(name, cache, monkeypatch):
    image, filters, strides, padding, dilation = IN_TWO_PARTS[name]
    space, chosen, choose = "HWD"[: len(strides)], [], convolution_kernels._late_axes
    monkeypatch.setattr(convolution_kernels, "_PATCH_BYTES", cache)
    monkeypatch.setattr(
        convolution_kernels, "_late_axes", lambda *args: chosen.append(choose(*args)) or chosen[-1]
    )

    def convolve(x, w):
        layout = f"N{space}C", f"{space}IO", f"N{space}C"
        return lax.conv_general_dilated(x, w, strides, padding, None, dilation, layout)

    args = random_like((np.zeros(image), np.zeros(filters)), 0)
    actual, expected = (
        jax.jit(lambda x, w, f=f: products(f, x, w))(*args) for f in (tuned(convolve), convolve)
    )
    assert set(map(tuple, chosen)) == {(0,)}
    assert_close(actual, expected, rtol=0, atol=1e-11)


def test_a_volume_with_a_stride_along_every_axis():
    def convolve(x, w):
        layout, padding = ("NHWDC", "HWDIO", "NHWDC"), [(2, 1), (0, 1), (-1, 2)]
        return lax.conv_general_dilated(x, w, (2, 3, 2), padding, None, (1, 1, 2), layout)

    args = random_like((jnp.zeros((2, 7, 8, 6, 3)), jnp.zeros((4, 2, 3, 3, 5))), 0)
    actual = jax.jit(lambda *args: products(tuned(convolve), *args))(*args)
    assert_close(actual, products(convolve, *args), atol=1e-10)


@pytest.mark.parametrize(
    ("row", "padding", "dilation"), [(0, (-1, 3), 1), (5, (3, -1), 1), (5, (8, 7), 8)]
)
def test_a_nan_in_a_row_that_no_tap_reads_stays_out(row, padding, dilation):
    def total(w, x):
        layout, pads = ("NHWC", "HWIO", "NHWC"), [padding, (1, 1)]
        return lax.conv_general_dilated(x, w, (1, 1), pads, None, (dilation, 1), layout).sum()

    w, x = random_like((jnp.zeros((3, 3, 9, 4)), jnp.zeros((1, 6, 6, 9))), 0)
    actual = jax.jit(jax.value_and_grad(tuned(total)))(w, x.at[0, row].set(np.nan))
    assert_close(actual, jax.value_and_grad(total)(w, x))


def test_jaxs_debugging_modes(float32):
    def loss(w, x, ctx):
        return (lax.conv(x, w, (1, 1), "SAME") @ jnp.ones((3, 2), x.dtype)).sum()

    learner, x = mg.Learner(loss, optax.sgd(1.0)), jnp.ones((1, 1, 3, 3))
    start = learner.init(jnp.ones((1, 1, 1, 1)))
    with jax.disable_jit(), mock.patch("metagrad._core.learner.learner.is_stepping", bool):
        assert learner.step(start, x)[0].params.item() == 1 - 18
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        learner.evaluate(start.replace(params=0 * start.params), jnp.inf * x)
    with jax.numpy_dtype_promotion("strict"):
        assert learner.evaluate(*optax.tree.cast((start, x), jnp.bfloat16)).loss == 18
