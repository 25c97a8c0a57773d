"""What holds for every library."""

import functools
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import metagrad as mg
from metagrad._checks import named_leaves
from metagrad.models import split
from tests.models import zoo
from tests.support import assert_close, dot, finite_difference, random_like

KEY = jax.random.key(1)


@pytest.fixture(params=["linen", "nnx", "equinox"])
def library(request):
    return request.param


@functools.cache
def image_model(library, rate=0.0):
    return zoo.IMAGE_MODELS[library](rate)


def images(seed, *leading):
    return random_like(np.zeros((*leading, *zoo.IMAGES)), seed)


def learner_of(net, **options):
    def loss(params, x, ctx):
        output, model_state = net.apply(params, ctx, x)
        return mg.Loss(((output - 1) ** 2).mean(), model_state=model_state, aux=output)

    return mg.Learner(loss, optax.sgd(0.1), **options)


def adapt(net, params, feed, key=KEY, **options):
    learner = learner_of(net)
    state = learner.init(params, model_state=net.model_state, key=key)
    return mg.unroll(learner.step, state, feed, **options)


def assert_each_leaf_has_the_right_gradient(objective, params):
    run = jax.jit(jax.value_and_grad(objective))
    grads, noise = run(params)[1], random_like(params, seed=2)
    leaves, structure = jax.tree.flatten(noise)
    for position, (name, _) in enumerate(named_leaves(params, "params")):
        direction = structure.unflatten(
            [np.asarray(leaf) * (i == position) for i, leaf in enumerate(leaves)]
        )
        point = jax.tree.map(np.asarray, params)
        slope = finite_difference(lambda p: float(run(p)[0]), point, direction)
        assert abs(slope) > 1e-6, name
        np.testing.assert_allclose(dot(grads, direction), slope, 1e-6, 2e-9, err_msg=name)


@pytest.mark.costly
def test_gradients_through_convolution_dropout_and_running_statistics(library):
    net = split(*image_model(library, 0.3))

    def objective(params):
        def task_loss(task):
            x, key = task
            state, _ = adapt(net, params, mg.repeat(x, 2), key)
            return learner_of(net).evaluate(state, images(1)).loss

        return mg.map_tasks(task_loss, (images(0, 2), jax.random.split(KEY)), chunk=2).mean()

    assert_each_leaf_has_the_right_gradient(objective, random_like(net.params, seed=0))


@pytest.mark.costly
def test_gradients_through_tied_embedding_lstm_gru_attention_and_weight_norm(library):
    net = split(*zoo.TOKEN_MODELS[library]())
    tokens = jnp.array([[0, 1, 2], [3, 4, 1]])

    def objective(params):
        state, _ = adapt(net, params, mg.repeat(tokens, 1))
        return learner_of(net).evaluate(state, tokens[:, ::-1]).loss

    table = (zoo.VOCABULARY, zoo.WIDTH)
    assert [leaf.shape for leaf in jax.tree.leaves(net.params)].count(table) == 1
    assert_each_leaf_has_the_right_gradient(objective, random_like(net.params, seed=0))


def plain_loop(library, batches):
    """Train with the library alone. Returns the model's predictions and its statistics."""
    parts = zoo.IMAGE_MODELS[library](0.0)

    def descend(params, grads):
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    def error(output):
        return ((output - 1) ** 2).mean()

    if library == "linen":
        module, variables = parts

        def loss(params, stats, x):
            given = {"params": params, "batch_stats": stats}
            output, changed = module.apply(given, x, True, mutable="batch_stats")
            return error(output), changed["batch_stats"]

        params, stats = variables["params"], variables["batch_stats"]
        gradient = jax.jit(jax.grad(loss, has_aux=True))
        for x in batches:
            grads, stats = gradient(params, stats, x)
            params = descend(params, grads)
        return {"params": params, "batch_stats": stats}
    if library == "nnx":
        (model,) = parts
        gradient = nnx.jit(nnx.grad(lambda model, x: error(model(x))))
        for x in batches:
            nnx.update(model, descend(nnx.state(model, nnx.Param), gradient(model, x)))
        return model
    model, state = parts

    def loss(model, state, x):
        output, state = jax.vmap(model, (0, None), (0, None), axis_name="examples")(x, state)
        return error(output), state

    gradient = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))
    for x in batches:
        grads, state = gradient(model, state, x)
        model = eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))
    return model, state


def arrays_of(model):
    """Copies of a library's own arrays, less its random streams."""
    if isinstance(model, nnx.Module):
        model = nnx.state(model, nnx.Not(nnx.RngState))
    return [np.array(leaf) for leaf in jax.tree.leaves(model) if eqx.is_array(leaf)]


def test_merged_parameters_and_statistics_equal_a_plain_loops(library):
    parts = image_model(library)
    before = [arrays_of(part) for part in parts]
    net, batches = split(*parts), images(0, 3)
    state, _ = jax.jit(lambda p: adapt(net, p, mg.each(batches)))(net.params)
    merged, expected = net.merge(state.params, state.model_state), plain_loop(library, batches)

    assert type(merged) is type(expected)
    assert_close(arrays_of(merged), arrays_of(expected))
    for old, new in zip(*map(jax.tree.leaves, (net.model_state, state.model_state)), strict=True):
        assert np.all(old != new)
    np.testing.assert_equal([arrays_of(part) for part in parts], before)


@pytest.mark.parametrize("transductive", [False, True])
def test_only_transductive_evaluation_looks_at_the_other_queries(library, transductive):
    net = split(*image_model(library, 0.5), transductive=transductive)
    queries = images(0)
    others = queries.at[1:].set(images(1)[1:])
    evaluate = jax.jit(lambda x: net.apply(net.params, zoo.context(net, training=False), x))
    (first, model_state), (second, _) = evaluate(queries), evaluate(others)

    if transductive:  # as in training, without the dropout
        plain = split(*image_model(library))
        train = jax.jit(lambda x: plain.apply(net.params, zoo.context(net, training=True), x))
        assert_close(first, train(queries)[0])
        assert not np.allclose(first[0], second[0], rtol=1e-3)
    else:
        assert_close(first[0], second[0])
        assert_close(model_state, net.model_state)


@pytest.mark.costly
def test_masks_differ_by_layer_example_step_and_task_and_are_replayed(library):
    net, ones = split(*zoo.MASK_MODELS[library]()), jnp.ones((2, 32))

    def objective(params, checkpoints):
        def task(key):
            state, info = adapt(net, params, mg.repeat(ones, 9), key, checkpoints=checkpoints)
            return state.params["gain"], info.aux != 0

        gains, masks = mg.map_tasks(task, jax.random.split(KEY), chunk=2)
        return gains.sum(), masks

    grads, masks = jax.jit(jax.grad(lambda p: objective(p, 6), has_aux=True))(net.params)
    masks = np.asarray(masks)  # task, step, example, feature, layer
    rows = masks.swapaxes(3, 4).reshape(-1, 32)
    assert len(np.unique(rows, axis=0)) == len(rows) == 2 * 9 * 2 * 2
    # The loss is mean((2 * mask * gain - 1)**2), so these masks imply the derivative.
    slopes = (1 - 0.1 * 8 * masks.mean(axis=(2, 3, 4))).prod(axis=1)
    assert_close(grads["gain"], slopes.sum())

    output, _ = net.apply(net.params, zoo.context(net, training=False, key=KEY), ones)
    assert_close(output, jnp.ones((2, 32, 2)))


def test_dropout_without_a_key_is_an_error(library):
    net = split(*zoo.MASK_MODELS[library]())
    with pytest.raises(ValueError, match=r"`ctx.key` is None.*key=\.\.\."):
        net.apply(net.params, zoo.context(net, training=True), jnp.ones((2, 32)))


def test_paths_are_readable_and_select_what_trains(library):
    net = split(*image_model(library))
    weight = "weight" if library == "equinox" else "kernel"
    learner = learner_of(net, trainable=lambda path: path == f"head/{weight}")
    state, _ = learner.step(learner.init(net.params, model_state=net.model_state), images(0))
    moved = jax.tree.map(lambda old, new: bool(np.any(old != new)), net.params, state.params)
    assert [name for name, flag in named_leaves(moved, "p") if flag] == [f"p/head/{weight}"]
    assert sorted(net.params) == ["conv", "head", "norm"]


def test_splitting_and_merging_work_inside_a_differentiated_function(library):
    parts = image_model(library)
    outer, x = split(*parts), images(0)

    def direct(net):
        return net.apply(net.params, zoo.context(net, training=True), x)[0].var()

    def round_trip(params):
        merged = outer.merge(params, outer.model_state)
        again = {"linen": (parts[0], merged), "nnx": (merged,), "equinox": merged}[library]
        return direct(split(*again))

    expected = jax.jit(jax.grad(lambda params: direct(outer.replace(params=params))))(outer.params)
    assert_close(jax.jit(jax.grad(round_trip))(outer.params), expected)


def test_mistakes_name_their_remedy(library):
    net = split(*image_model(library))
    ctx, x = zoo.context(net, training=True), images(0)
    with pytest.raises(TypeError, match=r"`ctx` is a .*apply\(params, ctx, x\)"):
        net.apply(net.params, x, ctx)
    with pytest.raises(ValueError, match=r"is None.*learner.init\(params, model_state"):
        net.apply(net.params, ctx.replace(model_state=None), x)
    with pytest.raises(ValueError, match=r"is None.*merge\(params, model_state\)"):
        net.merge(net.params)
    with pytest.raises(ValueError, match="params/head/bias is missing"):
        net.apply({**net.params, "head": {}}, ctx, x)
    with pytest.raises(ValueError, match="model_state/mine is new"):
        net.merge(net.params, {**net.model_state, "mine": x})
    with pytest.raises(TypeError, match="has no method 'encode'"):
        net.apply(net.params, ctx, x, method="encode")


@pytest.mark.parametrize(("model", "found"), [(jnp.sin, "a \\w+"), (nnx.Linear, "a class")])
def test_rejects_what_is_not_a_module(model, found):
    with pytest.raises(TypeError, match=f"`model` is {found}, but it must be an instance"):
        split(model)


def test_importing_loads_no_model_library():
    code = "import sys, metagrad.models; assert not {'flax', 'equinox'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
