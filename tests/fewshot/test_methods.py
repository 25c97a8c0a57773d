"""Each method's meta-gradient against a derivation by hand, on linear regression in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import metagrad as mg
from metagrad import fewshot
from tests.support import assert_close, dot, finite_difference, random_like

RATE, STEPS = 0.1, 3
SGD, CROSS_ENTROPY = optax.sgd(RATE), optax.softmax_cross_entropy_with_integer_labels
rng = np.random.default_rng(0)
START = rng.normal(size=4)
TASKS = mg.data.Task(*((rng.normal(size=(2, n, 4)), rng.normal(size=(2, n))) for n in (5, 6)))


def linear(w, x):
    return x @ w


def in_two_parts(params, x):
    return x[:, :2] @ params["body"] + x[:, 2:] @ params["head"]


def half_square(outputs, y):
    return (outputs - y) ** 2 / 2


def loss(w, examples):
    return half_square(examples[0] @ w, examples[1]).mean()


def gradient(w, examples):
    x, y = examples
    return x.T @ (x @ w - y) / len(x)


def hessian(examples):
    return examples[0].T @ examples[0] / len(examples[0])


def descend(w, support, rates=RATE, steps=STEPS):
    for _ in range(steps):
        w = w - rates * gradient(w, support)
    return w


def backpropagated(support, query, rates):
    jacobian = np.linalg.matrix_power(np.eye(4) - np.diag(rates) @ hessian(support), STEPS)
    return jacobian.T @ gradient(descend(START, support, rates), query)


def mean_over_tasks(fn, tasks=TASKS):
    rows = [jax.tree.map(lambda x, i=i: x[i], (tasks.support, tasks.query)) for i in range(2)]
    return np.mean([fn(*row) for row in rows], axis=0)


def value_and_grad(method, meta, tasks=TASKS, step=0):
    ctx = mg.Context(jnp.int32(step), None, None, training=True)
    return jax.jit(jax.value_and_grad(lambda meta: method.loss(meta, tasks, ctx).value))(meta)


@pytest.mark.parametrize(
    ("kind", "by_hand"),
    [
        (fewshot.MAML, lambda support, query: backpropagated(support, query, np.full(4, RATE))),
        (fewshot.FirstOrderMAML, lambda support, query: gradient(descend(START, support), query)),
        (fewshot.Reptile, lambda support, query: START - descend(START, support)),
    ],
)
def test_maml_and_its_first_order_kin(kind, by_hand):
    method = kind(linear, half_square, SGD, steps=STEPS)
    value, grads = value_and_grad(method, method.init(START)[0])
    assert_close(value, mean_over_tasks(lambda s, q: loss(descend(START, s), q)))
    assert_close(grads, {"params": mean_over_tasks(by_hand)})


def test_reptile_meta_trains_on_a_batch_at_a_time():
    def by_hand(support, _):
        w = START
        for step in range(STEPS):
            w = descend(w, [part[step % 2 :: 2] for part in support], steps=1)
        return START - w

    method = fewshot.Reptile(linear, half_square, SGD, steps=STEPS, batches=2)
    meta, tasks = method.init(START)[0], mg.data.Task(TASKS.query, TASKS.support)
    assert_close(value_and_grad(method, meta, tasks)[1]["params"], mean_over_tasks(by_hand, tasks))
    with pytest.raises(ValueError, match="does not divide the support's 5 rows"):
        value_and_grad(method, meta)


def test_anil():
    method = fewshot.ANIL(in_two_parts, half_square, SGD, head=lambda p: p == "head", steps=STEPS)
    _, grads = value_and_grad(method, method.init({"body": START[:2], "head": START[2:]})[0])
    expected = mean_over_tasks(lambda s, q: backpropagated(s, q, RATE * np.array([0, 0, 1, 1])))
    assert_close(grads["params"], {"body": expected[:2], "head": expected[2:]})


def test_meta_sgd():
    method = fewshot.MetaSGD(linear, half_square, rate=RATE)
    meta = method.init(START)[0]
    assert_close(meta["rates"], np.full(4, RATE))
    rates = np.array([0.1, 0.3, -0.2, 0.05])

    def by_hand(support, query):
        last = gradient(descend(START, support, rates, 1), query)
        return last - hessian(support) @ (rates * last), -gradient(START, support) * last

    _, grads = value_and_grad(method, meta | {"rates": rates})
    assert_close(np.stack([grads["params"], grads["rates"]]), mean_over_tasks(by_hand))


@pytest.mark.parametrize("kind", [fewshot.MetaSGD, fewshot.MAMLPlusPlus])
def test_max_norm_bounds_a_step(kind):
    method = kind(linear, half_square, rate=RATE, steps=1, max_norm=1e-3)
    support = TASKS.support[0][0], TASKS.support[1][0]
    slope = gradient(START, support)
    expected = START - RATE * 1e-3 * slope / np.linalg.norm(slope)
    assert_close(method.adapt(trained_state(method), support).params, expected)


def test_imaml():
    method = fewshot.IMAML(linear, half_square, optax.sgd(0.2), strength=2.0, steps=100)

    def by_hand(support, query):
        curvature = hessian(support) + 2 * np.eye(4)
        minimum = START - np.linalg.solve(curvature, gradient(START, support))
        return 2 * np.linalg.solve(curvature, gradient(minimum, query))

    assert_close(
        value_and_grad(method, method.init(START)[0])[1]["params"], mean_over_tasks(by_hand), 1e-8
    )


@pytest.mark.parametrize(
    ("step", "weights"), [(0, [1, 1, 1]), (5, [0.5, 0.5, 2]), (99, [0.03, 0.03, 2.94])]
)
def test_maml_plus_plus(step, weights):
    method = fewshot.MAMLPlusPlus(
        in_two_parts, half_square, rate=RATE, steps=3, norms=lambda p: p == "body", anneal_steps=10
    )
    meta = random_like(method.init({"body": START[:2], "head": START[2:]})[0], 1, 0.3)

    def by_hand(meta):
        def task_loss(support, query):
            head, total = meta["params"]["head"], 0
            for body, rate, weight in zip(
                meta["norms"]["body"], meta["rates"]["head"], weights, strict=True
            ):
                head = head - rate * gradient(np.concatenate([body, head]), support)[2:]
                total += weight / 3 * loss(np.concatenate([body, head]), query)
            return total

        return mean_over_tasks(task_loss)

    value, grads = value_and_grad(method, meta, step=step)
    assert_close(value, by_hand(meta))
    for direction in (random_like(meta, seed) for seed in range(3)):
        assert_close(dot(grads, direction), finite_difference(by_hand, meta, direction), 1e-6)


def test_prototypes():
    labels = np.array([[0, 1, 2, 2, 0], [2, 1, 1, 0, 1]]), np.array([[0, 1, 2] * 2] * 2)
    tasks = mg.data.Task((TASKS.support[0], labels[0]), (TASKS.query[0], labels[1]))
    method = fewshot.ProtoNet(linear, CROSS_ENTROPY, ways=3)
    meta, direction = (random_like({"params": jnp.zeros((4, 2))}, seed) for seed in range(2))

    def by_hand(meta):
        def task_loss(support, query):
            w, (x, y) = np.asarray(meta["params"]), support
            centres = [(x[y == label] @ w).mean(0) for label in range(3)]
            kernels = np.exp([[-np.sum((row @ w - c) ** 2) for c in centres] for row in query[0]])
            return -np.log(kernels[np.arange(6), query[1]] / kernels.sum(1)).mean()

        return mean_over_tasks(task_loss, tasks)

    value, grads = value_and_grad(method, meta, tasks)
    assert_close(value, by_hand(meta))
    assert_close(dot(grads, direction), finite_difference(by_hand, meta, direction), 1e-6)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norm(x)))


METHODS = {
    "maml": lambda *both: fewshot.MAML(*both, SGD, steps=2),
    "fomaml": lambda *both: fewshot.FirstOrderMAML(*both, SGD, steps=2),
    "reptile": lambda *both: fewshot.Reptile(*both, SGD, steps=2),
    "anil": lambda *both: fewshot.ANIL(*both, SGD, head=lambda path: "head" in path, steps=2),
    "metasgd": lambda *both: fewshot.MetaSGD(*both, rate=RATE, steps=2),
    "maml++": lambda *both: fewshot.MAMLPlusPlus(
        *both, rate=RATE, steps=2, norms=lambda p: "norm" in p
    ),
    "imaml": lambda *both: fewshot.IMAML(*both, SGD, strength=1.0, steps=2),
    "protonet": lambda *both: fewshot.ProtoNet(*both, ways=2),
}


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.costly
def test_one_interface_with_statistics_and_dropout(name, float32):
    net = mg.models.split(Network(nnx.Rngs(0)))
    tasks = mg.data.episodes(
        jax.random.key(0), 3 + np.random.default_rng(0).normal(size=(4, 6, 4)), 3, ways=2, shots=2
    )
    method = METHODS[name](net, CROSS_ENTROPY)
    meta, model_state = method.init(net.params, net.model_state)
    outer = mg.Learner(method.loss, optax.adam(0.01))

    trained, info = outer.step(
        outer.init(meta, model_state=model_state, key=jax.random.key(1)), tasks
    )

    assert 0 <= info.aux <= 1
    assert 0 < optax.tree.norm(optax.tree.sub(trained.params, meta)) < 1
    # Each support pass moves a mean halfway, and each step of MAML++ has a mean of its own.
    share = 0.5 if name in ("maml++", "protonet") else 0.75
    expected = jnp.broadcast_to(
        share * tasks.support[0].mean((0, 1)), model_state["norm"]["mean"].shape
    )
    assert_close(trained.model_state["norm"]["mean"], expected, 1e-5)
    score = fewshot.evaluate(method, trained, tasks, steps=3)
    assert score.episodes == 3
    assert np.isfinite([score.loss, score.accuracy]).all()


def trained_state(method, params=START):
    return mg.Learner(method.loss, SGD).init(method.init(params)[0])


def test_evaluation_gives_the_mean_and_students_interval():
    method = fewshot.MAML(linear, half_square, SGD)
    one_each = mg.each(jax.tree.map(lambda x: x[:, None], TASKS))
    rows = [jax.tree.map(lambda x, i=i: x[i], TASKS) for i in range(2)]
    first, second = (loss(descend(START, task.support, steps=2), task.query) for task in rows)
    for tasks in (TASKS, one_each):
        score = fewshot.evaluate(method, trained_state(method), tasks, steps=2)
        assert (score.episodes, score.accuracy) == (2, None)
        assert_close(
            [score.loss, score.loss_ci95],
            [(first + second) / 2, 12.7062 * abs(first - second) / 2],
            1e-5,
        )


def test_accuracy_counts_the_right_queries():
    method = fewshot.MAML(lambda w, x: w * x, CROSS_ENTROPY, SGD, steps=0)
    examples = np.array([np.eye(2)] * 2), np.array([[0, 1], [0, 0]])
    score = fewshot.evaluate(method, trained_state(method, 1.0), mg.data.Task(examples, examples))
    assert score.accuracy == 0.75
    assert "75.0%" in str(score)


MAML = fewshot.MAML(linear, half_square, SGD)


def score(method, params=START):
    return fewshot.evaluate(method, trained_state(method, params), TASKS)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fewshot.MAML(Network(nnx.Rngs(0)), half_square, SGD), r"Network.*models\.split"),
        (lambda: fewshot.MAML(linear, half_square, 0.4), "optax.sgd"),
        (lambda: fewshot.MAML(linear, None, SGD), "`criterion`"),
        (lambda: fewshot.IMAML(linear, half_square, SGD, strength=0), "`strength`"),
        (lambda: MAML.adapt({"params": START}, TASKS.support), "outer Learner's State"),
        (lambda: MAML.adapt(mg.Learner(MAML.loss, SGD).init(START), TASKS.support), "method.init"),
        (lambda: MAML.adapt(trained_state(MAML), TASKS.support[0]), r"\(x, y\)"),
        (lambda: fewshot.evaluate(MAML, trained_state(MAML), TASKS.support), "data.Task"),
        (
            lambda: fewshot.evaluate(
                MAML, trained_state(MAML), jax.tree.map(lambda x: x[:1], TASKS)
            ),
            "at least 2",
        ),
        (lambda: score(fewshot.ProtoNet(linear, CROSS_ENTROPY, ways=2)), "integer label"),
        (
            lambda: score(
                fewshot.ANIL(in_two_parts, half_square, SGD, head=lambda p: p == "top"),
                {"head": START},
            ),
            r"`head` picks no leaf.*'head'",
        ),
    ],
)
def test_mistakes_are_explained(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit])
def test_a_class_without_examples_takes_no_query(transform):
    method = fewshot.ProtoNet(lambda w, x: w * x, CROSS_ENTROPY, ways=3)
    x = np.array([[3.0, 0], [0, 4.0]])

    def logits(w, labels):
        state = mg.Learner(method.loss, optax.sgd(0.1)).init(method.init(w)[0])
        return method.predict(method.adapt(state, (x, labels)), np.array([[0.5, 0.0]]))[0]

    assert_close(transform(logits)(1.0, np.arange(2)), np.array([-6.25, -16.25, -np.inf]))
    slope = transform(jax.grad(lambda w: CROSS_ENTROPY(logits(w, np.arange(2)), np.array(0))))(1.0)
    assert_close(slope, -20 * jax.nn.sigmoid(-10.0))
    assert np.isnan(transform(logits)(1.0, np.array([0, 3]))).all()
