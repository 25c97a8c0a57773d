import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad import data, fewshot
from tests.support import assert_close, dot, finite_difference, random_like

rng = np.random.default_rng(0)
CLASSES = data.group(rng.normal(size=(33, 3)), np.repeat(np.arange(6), [3, 6, 6, 6, 6, 6]))
CROSS_ENTROPY, SGD = optax.softmax_cross_entropy_with_integer_labels, optax.sgd(0.3)
START = {"body": rng.normal(size=(3, 3)), "head": rng.normal(size=(3, 4))}

METHODS = {
    "maml": lambda model, _: fewshot.MAML(model, CROSS_ENTROPY, SGD, steps=2),
    "fomaml": lambda model, _: fewshot.FirstOrderMAML(model, CROSS_ENTROPY, SGD),
    "reptile": lambda model, _: fewshot.Reptile(model, CROSS_ENTROPY, SGD),
    "anil": lambda model, _: fewshot.ANIL(model, CROSS_ENTROPY, SGD, head=lambda x: x == "head"),
    "metasgd": lambda model, _: fewshot.MetaSGD(model, CROSS_ENTROPY, rate=0.3),
    "maml++": lambda model, _: fewshot.MAMLPlusPlus(model, CROSS_ENTROPY, rate=0.3, steps=2),
    "imaml": lambda model, _: fewshot.IMAML(model, CROSS_ENTROPY, SGD, strength=2.0, steps=2),
    "protonet": lambda _, ways: fewshot.ProtoNet(network, CROSS_ENTROPY, ways=ways),
    "ridge": lambda _, ways: fewshot.Ridge(network, ways=ways),
}


def network(params, x):
    return jnp.tanh(jax.nn.standardize(x @ params["body"], 0)) @ params["head"]


def plain_network(params, x):
    return jnp.tanh(x @ params["body"]) @ params["head"]


def test_episodes_draw_every_size_and_pad_with_their_own_rows():
    tasks = data.episodes(jax.random.key(0), CLASSES, 200, ways=(2, 4), shots=(1, 3), queries=2)
    owners = np.repeat(np.arange(6), CLASSES.counts)
    sizes = set()
    for task in jax.device_get([jax.tree.map(lambda x, n=n: x[n], tasks) for n in range(200)]):
        seen = []
        for x, y, mask in task.support, task.query:
            rows = (x[:, None] == np.asarray(CLASSES.examples)[None]).all(-1).argmax(1)
            assert set(zip(rows, y, strict=True)) == {
                *zip(rows[mask.rows], y[mask.rows], strict=True)
            }
            assert np.isin(np.arange(4), y).tolist() == mask.classes.tolist()
            seen += zip(rows[mask.rows], y[mask.rows], strict=True)
        assert len({row for row, _ in seen}) == len(seen)
        assert len({(owners[row], label) for row, label in seen}) == mask.classes.sum()
        assert set(np.bincount(y[mask.rows])) == {2}
        shots = np.bincount(task.support[1][task.support[2].rows])
        sizes |= {(len(shots), n) for n in shots}
    assert sizes == {(ways, shots) for ways in (2, 3, 4) for shots in (1, 2, 3)}
    with pytest.raises(ValueError, match="the least and then the most"):
        data.episodes(jax.random.key(0), CLASSES, 1, ways=(3, 2))


@pytest.mark.costly
@pytest.mark.parametrize("name", METHODS)
def test_a_padded_task_is_the_smaller_task(name):
    tasks = data.episodes(jax.random.key(0), CLASSES, 20, ways=(2, 4), shots=(1, 3))
    task = jax.tree.map(lambda x: x[(tasks.support[2].classes.sum(1) == 3).argmax()], tasks)
    bare = data.Task(*((x[mask.rows], y[mask.rows]) for x, y, mask in (task.support, task.query)))

    def result(ways, task):
        method = METHODS[name](lambda params, x: network(params, x)[:, :ways], ways)

        def loss(meta):
            batch = jax.tree.map(lambda x: x[None], task)
            found = method.loss(meta, batch, mg.Context(0, None, None, True))
            return found.value, found.aux

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(method.init(START)[0])

    x, y, mask = task.support
    task = task.replace(support=(x, jnp.where(mask.rows, y, -1), mask))
    assert_close(result(4, task), result(3, bare), 1e-6)


def linen_network():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train)(nn.Conv(2, (3, 3))(x))
            return nn.Dense(2)(nn.max_pool(nn.relu(x), (2, 2), (2, 2)).reshape(len(x), -1))

    variables = Network().init(jax.random.key(0), jnp.zeros((1, 4, 4, 4)), False)
    return mg.models.split(Network(), jax.tree.map(lambda x: x.astype(float), variables))


def torch_network():
    torch = pytest.importorskip("torch")
    layers = torch.nn.Conv2d(4, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.ReLU(), torch.nn.Flatten()
    return mg.models.split(torch.nn.Sequential(*layers, torch.nn.Linear(8, 2)).double())


@pytest.mark.costly
@pytest.mark.parametrize("make", [linen_network, torch_network])
def test_batch_norm_and_its_running_statistics_skip_the_padding(make):
    net, is_real = make(), np.array([False, True, True, False, True])
    x, y = rng.normal(size=(5, 4, 4, 4)), np.array([0, 1, 0, 0, 1])
    method = fewshot.MAML(net, CROSS_ENTROPY, SGD, steps=2)

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def result(meta, examples):
        trained = mg.State(meta, None, net.model_state, None, 0)
        found = method.task_loss(trained, data.Task(examples, examples))
        return found.value, found

    padded = np.where(is_real[:, None, None, None], x, np.nan), y, data.Mask(is_real)
    meta = method.init(net.params)[0]
    assert_close(result(meta, padded), result(meta, (x[is_real], y[is_real])), 1e-9, 1e-12)


@pytest.mark.costly
def test_reptile_deals_a_mask_out_with_its_rows():
    x, y = rng.normal(size=(4, 3)), np.array([0, 1, 0, 0])
    method = fewshot.Reptile(plain_network, CROSS_ENTROPY, SGD, steps=2, batches=2)
    mask = data.Mask(np.array([True, True, False, False]), np.ones(4, bool))
    trained = mg.Learner(method.loss, SGD).init(method.init(START)[0])
    tasks = (data.Task(support, (x, y)) for support in [(x, y, mask), (x[:2], y[:2])])
    assert_close(*(method.task_loss(trained, task).value for task in tasks))


@pytest.mark.parametrize("rows", [3, 9])
def test_ridge_is_least_squares_with_a_free_intercept(rows):
    x, y, new = rng.normal(size=(rows, 3)), rng.normal(size=rows), rng.normal(size=(2, 3))
    method = fewshot.Ridge(plain_network, ways=None, strength=0.5)

    def predicted(meta):
        return method.predict(method.adapt(mg.State(meta, None, None, None, 0), (x, y)), new)

    seen, unseen = (np.c_[plain_network(START, z), np.ones(len(z))] for z in (x, new))
    penalised = np.r_[seen, 0.5**0.5 * np.eye(4, 5)], np.r_[y, np.zeros(4)]
    meta = method.init(START)[0]
    assert_close(predicted(meta), unseen @ np.linalg.lstsq(*penalised)[0], 1e-8)
    total, direction = jax.jit(lambda meta: predicted(meta).sum()), random_like(meta, 0)
    slope = dot(jax.grad(total)(meta), direction)
    assert_close(slope, finite_difference(total, meta, direction), 1e-6)


def test_ridge_knows_an_absent_class_and_a_lost_label():
    method, x = fewshot.Ridge(plain_network, ways=3), rng.normal(size=(2, 3))
    trained = mg.State(method.init(START)[0], None, None, None, 0)
    logits = method.predict(method.adapt(trained, (x, np.array([2, 0]))), x)
    assert (logits.argmax(1).tolist(), logits[0, 1]) == ([2, 0], -np.inf)
    assert np.isnan(method.predict(method.adapt(trained, (x, np.array([3, 0]))), x)).all()
    with pytest.raises(TypeError, match="floats with `ways=None`"):
        method.adapt(trained, (x, x))
