import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metagrad import attribution, data
from metagrad.attribution._recipe import Recipe
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float32")

TEXTS = data.Texts(["the cat runs", "", "a saw", "owl runs runs runs runs"], ["x", "", "y", "x"])


@pytest.mark.parametrize("kind", ["language", "encoder"])
def test_the_loss_is_pytorchs_and_the_tokens_scores_add_up(kind, tiny_models):
    import torch

    job = attribution.Finetuning(tiny_models[kind], TEXTS, lora=2, max_length=4, rate=0.03)
    rows = job.encode(TEXTS)
    assert (job.shape, job.settings["cut"], job.settings["empty"]) == ((4, 4), 1, 1)
    assert job.tokens(3) == ["owl", " runs", " runs", " runs", " runs"]

    def measure(weights):
        params = job.train(weights)
        return job.loss(params, jax.tree.map(lambda x: x[2], rows)), params

    by_token, params = jax.jit(jax.grad(measure, has_aux=True))(jnp.ones(job.shape))
    by_row = jax.jit(jax.jacfwd(lambda weights: measure(weights)[0]))(jnp.ones(4))
    assert_close(by_token.sum(1), by_row, 1e-3, 1e-6)
    assert_close(by_token != 0, rows["mask"])
    assert by_row[2] < 0  # a row helps itself

    ids = torch.tensor(rows["ids"][2:3, : 3 if kind == "language" else 2]).long()
    labels = ids if kind == "language" else torch.tensor([job.classes.index("y")])
    expected = job.merge(params)(ids, labels=labels).loss.item()
    after = job.losses(params, rows)
    assert_close(after[2], expected, 1e-4)
    assert after.sum() < job.losses(job.start, rows).sum()


@pytest.mark.parametrize("rows", [1, 7, 100, 1000, 100_000])
def test_the_default_recipe_takes_enough_steps_and_each_row_once_per_epoch(rows):
    recipe = Recipe.choose(rows, 10**8, True, None, None, None)
    order = recipe.order(np.arange(rows), 0)
    assert recipe.steps == len(order) >= (16 if rows >= 100 else 8)
    assert recipe.batch_size <= 256
    assert order.shape[1] % recipe.microbatches == 0
    assert (np.bincount(order[order >= 0]) == recipe.epochs).all()
    assert (order >= 0).any(1).all()
