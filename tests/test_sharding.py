"""Four CPU devices give what one gives, and each does its share."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import metagrad as mg
from tests._core import problems
from tests.support import assert_close, count_compiles, random_like

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def make_mesh(kind="auto", **shape):
    shape = shape or {"x": 4}
    types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,) * len(shape)
    return jax.make_mesh(tuple(shape.values()), tuple(shape), types, devices=jax.devices()[:4])


@contextlib.contextmanager
def under(kind):
    """`make_mesh` gives explicit axes, and many users never set the mesh."""
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh) if kind == "set" else contextlib.nullcontext():
        yield mesh


def maml(mapper, params, tasks):
    def task_loss(batches):
        return problems.score(*problems.sgd_unrolled(params, 0.1, batches))

    losses = mapper(task_loss, tasks)
    return (losses * jnp.arange(len(losses))).sum()


@functools.cache
def maml_by_vmap(count):
    args = jax.device_get((problems.make_params(), problems.make_batches(count, 2)))
    fn = functools.partial(maml, lambda fn, tasks: jax.vmap(fn)(tasks))
    return args, jax.device_get(jax.jit(jax.value_and_grad(fn, (0, 1)))(*args))


@pytest.mark.parametrize(
    ("kind", "count", "chunk"),
    [("auto", 8, "auto"), ("explicit", 11, 2), ("set", 11, 2), ("explicit", 2, "auto")],
)
@pytest.mark.costly
def test_a_mesh_gives_the_gradient_of_one_device(kind, count, chunk):
    args, expected = maml_by_vmap(count)
    with under(kind) as mesh:
        fn = functools.partial(maml, functools.partial(mg.map_tasks, chunk=chunk, mesh=mesh))
        assert_close(jax.jit(jax.value_and_grad(fn, (0, 1)))(*args), expected)


@pytest.mark.parametrize("kind", ["auto", "explicit", "set"])
def test_arrays_already_on_the_mesh_which_if_explicit_need_not_name_it(kind):
    (params, tasks), expected = maml_by_vmap(8)
    with under(kind) as mesh:
        tasks = jax.device_put(tasks, NamedSharding(mesh, P("x")))
        params = jax.device_put(params, NamedSharding(mesh, P()))
        mapper = functools.partial(mg.map_tasks, mesh=mesh if kind == "auto" else None)
        fn = jax.value_and_grad(functools.partial(maml, mapper), (0, 1))
        assert_close(jax.jit(fn)(params, tasks), expected)


@pytest.mark.parametrize("kind", ["auto", "set"])
def test_forward_mode_and_second_order_on_a_mesh(kind):
    def total(scale, mesh):
        def task(x):
            return mg.unroll(lambda y, _: (jax.nn.relu(y * x), None), scale, mg.repeat(None, 2))[0]

        return (mg.map_tasks(task, scale * jnp.arange(5.0), mesh=mesh) ** 2).sum()  # 354 scale**6

    with under(kind) as mesh:
        fn = functools.partial(total, mesh=mesh)
        orders = jax.jacfwd(fn), jax.hessian(fn), jax.grad(jax.grad(fn))
        assert_close([jax.jit(order)(1.0) for order in orders], [354 * 6, 354 * 30, 354 * 30])


@pytest.mark.parametrize("kind", ["auto", "set"])
def test_each_device_does_a_quarter_of_the_work(kind):
    def flops(mesh):
        fn = functools.partial(maml, functools.partial(mg.map_tasks, chunk=64, mesh=mesh))
        args = problems.make_params(), problems.make_batches(64, 2)
        return jax.jit(jax.grad(fn)).lower(*args).compile().cost_analysis()["flops"]

    whole = flops(None)
    with under(kind) as mesh:
        assert flops(mesh) / whole == pytest.approx(0.25, abs=0.02)


def test_outside_jit_and_with_ragged_items_and_no_tasks():
    mesh, items = make_mesh("explicit"), mg.ragged(np.arange(1.0, 1 + n) for n in (3, 0, 2))
    totals = mg.map_tasks(lambda pair: jnp.sum(pair[0], where=pair[1]), items, mesh=mesh)
    assert totals.tolist() == [6, 0, 3]
    assert mg.map_tasks(jnp.sum, jnp.ones((0, 2)), mesh=mesh).shape == (0,)


@pytest.mark.parametrize("kind", ["auto", "set"])
@pytest.mark.costly
def test_particles_on_a_mesh_give_the_same_estimates(kind):
    def estimates(mesh):
        def segment(meta, x, key):
            x = jnp.sin(x * meta + jax.random.uniform(key))
            return x, x.sum()

        options = {"pairs": 5, "sigma": 0.1, "mesh": mesh}
        smoothed = mg.es.antithetic(lambda meta, key: segment(meta, 1.0, key)[1], **options)
        pes = mg.es.Persistent(lambda meta, _: meta, segment, segments=2, stagger=True, **options)
        meta, key = jnp.arange(3.0), jax.random.key(0)
        return jax.grad(smoothed)(meta, key), jax.grad(pes, has_aux=True)(
            meta, pes.init(meta, key), key
        )

    expected = jax.jit(lambda: estimates(None))()
    with under(kind) as mesh:
        assert_close(jax.jit(lambda: estimates(mesh))(), expected)


@pytest.mark.parametrize("kind", ["explicit", "set"])
@pytest.mark.costly
def test_fit_on_a_mesh_compiles_no_more_as_it_goes_and_resumes(kind, tmp_path):
    def train(mesh, steps, **options):
        method = mg.fewshot.MAML(lambda w, x: x * w[None], optax.squared_error, optax.sgd(0.01))
        outer = mg.Learner(functools.partial(method.loss, mesh=mesh), optax.adam(0.1))
        start = outer.init(method.init(jnp.ones(1))[0], key=jax.random.key(0))
        keys = jax.random.split(jax.random.key(1), 6)[:steps]
        feed = mg.each(keys, lambda key: mg.data.sinusoids(key, 6))
        state, info = mg.fit(outer.step, start, feed, progress=False, **options)
        return state.params, info.loss

    expected, seen = train(None, 6), []
    with under(kind) as mesh, count_compiles() as compiles:
        train(mesh, 3, directory=tmp_path)
        blocks = lambda *_: seen.append(sum("jit(fit)" in name for name in compiles))  # noqa: E731
        assert_close(
            train(mesh, 6, directory=tmp_path, callback=blocks, callback_every=1), expected
        )
    assert len(set(seen)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"mesh": jax.devices()}, "must be a Mesh"),
        (lambda: {"axis": "x"}, "there is no `mesh`"),
        (lambda: {"mesh": make_mesh(), "axis": "y"}, r"Choose among the mesh's \('x',\)"),
    ],
)
def test_a_bad_mesh_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mg.map_tasks(jnp.sin, jnp.ones(4), **options())


def test_a_closure_that_is_sharded_over_the_tasks_axis_is_named():
    mesh = make_mesh("explicit")
    w = jax.device_put(jnp.ones(8), NamedSharding(mesh, P("x")))
    with pytest.raises(ValueError, match=r"closes over .*8@x.* replicate"):
        mg.map_tasks(lambda x: (w * x).sum(), jnp.ones(4), mesh=mesh)


def test_one_axis_cannot_serve_two_levels():
    spread = functools.partial(mg.map_tasks, mesh=make_mesh())
    with pytest.raises(ValueError, match="only one level"):
        spread(lambda row: spread(jnp.sin, row), jnp.ones((4, 4)))


# A Learner whose parameters or batches are sharded.

WIDTH = 64


def wide_loss(params, x, ctx):
    image = lax.conv(x, params["filters"], (1, 1), "SAME")
    pooled = lax.reduce_window(image, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    hidden = jnp.tanh(pooled.mean((2, 3)) @ params["wide"])
    return jnp.cos(hidden + 1).mean()


def final_loss(params, rate, xs, *, loss=wide_loss, mixed_mode=False, **options):
    learner = mg.Learner(loss, optax.adam(rate, eps_root=1e-8), mixed_mode=mixed_mode)
    state, info = mg.unroll(learner.step, learner.init(params), mg.each(xs), **options)
    return learner.evaluate(state, xs[0]).loss + info.loss.sum()


@functools.cache
def on_one_device():
    params = {"filters": np.zeros((6, 2, 3, 3)), "wide": np.zeros((6, WIDTH))}
    params, xs = jax.device_get(random_like((params, np.zeros((7, 8, 2, 4, 4))), 0, 0.3))
    gradient = jax.jit(jax.grad(functools.partial(final_loss, checkpoints="off"), (0, 1)))
    return params, xs, jax.device_get(gradient(params, 0.01, xs))


def gathered_entries(compiled):
    """The size of the largest array that any device puts together from shards."""
    lines = re.findall(r"= (.*?) all-(?:gather|to-all)(?:-start)?\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(lines))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


OPTIONS = [
    {"checkpoints": 6, "until": lambda state: state.step >= 7},
    {"checkpoints": 3, "mixed_mode": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=["nested", "binomial-mixed"])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.costly
def test_sharded_parameters_and_batches_stay_sharded(kind, options):
    params, xs, expected = on_one_device()
    mesh = make_mesh(kind, data=2, model=2)
    specs = {"filters": P(), "wide": P(None, "model")}
    with jax.set_mesh(mesh):
        args = jax.device_put(params, specs), 0.01, jax.device_put(xs, P(None, "data"))
        gradient = jax.grad(functools.partial(final_loss, **options), (0, 1))
        compiled = jax.jit(gradient).lower(*args).compile()
        actual = compiled(*args)
    assert_close(actual, expected)
    assert actual[0]["wide"].sharding.is_equivalent_to(NamedSharding(mesh, specs["wide"]), 2)
    assert gathered_entries(compiled) == 0
    assert f"6,{WIDTH}]" not in compiled.as_text()  # no device ever holds a whole one


def test_the_probe_for_gathers_finds_one():
    with jax.set_mesh(make_mesh("explicit")):
        x = jax.device_put(jnp.ones(8), P("x"))
        assert gathered_entries(jax.jit(lambda x: jax.reshard(x, P())).lower(x).compile()) == 8


@pytest.mark.parametrize("options", OPTIONS, ids=["nested", "binomial-mixed"])
@pytest.mark.costly
def test_data_parallelism_written_with_shard_map(options):
    params, xs, expected = on_one_device()
    loss = lambda *args: lax.pmean(wide_loss(*args), "x")  # noqa: E731
    spread = jax.shard_map(
        functools.partial(final_loss, loss=loss, **options),
        mesh=make_mesh(),
        in_specs=(P(), P(), P(None, "x")),
        out_specs=P(),
    )
    assert_close(jax.jit(jax.grad(spread, (0, 1)))(params, 0.01, xs), expected)


@pytest.mark.parametrize("options", OPTIONS, ids=["nested", "binomial-mixed"])
@pytest.mark.costly
def test_a_shard_map_inside_the_loss(options):
    params, xs, expected = on_one_device()

    def loss(params, x, ctx):
        local = lambda params, x: lax.pmean(wide_loss(params, x, None), "x")  # noqa: E731
        return jax.shard_map(local, mesh=make_mesh(), in_specs=(P(), P("x")), out_specs=P())(
            params, x
        )

    gradient = jax.grad(functools.partial(final_loss, loss=loss, **options), (0, 1))
    assert_close(jax.jit(gradient)(params, 0.01, xs), expected)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_tasks_on_one_axis_and_the_model_on_another(kind):
    def meta_loss(w, tasks, **options):
        learner = mg.Learner(lambda w, x, ctx: jnp.cos(x @ w).mean(), optax.adam(0.1))

        def task_loss(x):
            state, _ = mg.unroll(learner.step, learner.init(w), mg.repeat(x, 2))
            return learner.evaluate(state, x).loss

        return mg.map_tasks(task_loss, tasks, **options).mean()

    w, tasks = jax.device_get(random_like((np.zeros((6, WIDTH)), np.zeros((5, 3, 6))), 0))
    expected = jax.jit(jax.grad(meta_loss))(w, tasks)
    with jax.set_mesh(mesh := make_mesh(kind, tasks=2, model=2)):
        args = jax.device_put(w, P(None, "model")), tasks
        gradient = jax.jit(jax.grad(functools.partial(meta_loss, mesh=mesh, axis="tasks")))
        compiled = gradient.lower(*args).compile()
        assert_close(compiled(*args), expected)
    if kind == "auto" or jax.__version_info__ >= (0, 12):  # older ones gather on entering
        assert f"6,{WIDTH}]" not in compiled.as_text()


def binomial_and_mixed(params, xs):
    return final_loss(params, 0.01, xs, checkpoints=2, mixed_mode=True)


def implicit_and_clipped(params, xs):
    def objective(w):
        return ((w - params["wide"]) ** 2 + jnp.cos(w * xs.mean())).sum()

    w = mg.implicit(objective, params["wide"], solver=mg.solvers.cg(3, rtol=None))
    return w.sum() + mg.hooks.map_grad(params["filters"], jnp.tanh).sum()


@pytest.mark.parametrize("fn", [binomial_and_mixed, implicit_and_clipped])
@pytest.mark.parametrize("kind", ["auto", "set"])
@pytest.mark.costly
def test_our_rules_work_within_tasks_on_a_mesh(kind, fn):
    params, xs, _ = on_one_device()
    tasks = xs.swapaxes(0, 1)[:4, :3, None]

    def gradient(mesh):
        total = lambda p: mg.map_tasks(functools.partial(fn, p), tasks, mesh=mesh).sum()  # noqa: E731
        return jax.jit(jax.grad(total))(params)

    expected = gradient(None)
    with under(kind) as mesh:
        assert_close(gradient(mesh), expected)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.costly
def test_implicit_and_map_grad_keep_a_sharding(kind):
    def loss(targets):
        objective = lambda w: ((w - targets) ** 2 + w**2).sum()  # noqa: E731
        w = mg.implicit(objective, targets / 2)
        return (mg.hooks.map_grad(w, lambda g: 3 * g) ** 2).sum()

    with jax.set_mesh(make_mesh(kind)):
        targets = jax.device_put(jnp.arange(8.0), P("x"))
        compiled = jax.jit(jax.grad(loss)).lower(targets).compile()
        assert_close(compiled(targets), 1.5 * np.arange(8))
    assert gathered_entries(compiled) == 0
