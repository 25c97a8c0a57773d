import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metagrad import attribution, data
from metagrad._finetuning import objectives
from tests._finetuning import tiny
from tests.support import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float32")]

ROWS = data.Texts([x["text"] for x in tiny.ROWS], [x["label"] for x in tiny.ROWS])
POOL = data.Texts(["a cat cuts " * 6, "", "the saw", "owl"], ["tool", "", "tool", "animal"])


@pytest.mark.parametrize(
    ("model", "options"),
    [("language", {"optimizer": "adamw", "adam_eps": 1e-3}), ("encoder", {"lora": 2})],
)
def test_a_score_is_that_of_a_run_with_the_row_at_weight_zero(model, options, tiny_models):
    options |= {"batch_size": 8, "epochs": 3, "rate": 0.01, "max_length": 24}
    job = attribution.Finetuning(tiny_models[model], ROWS, **options)
    target = job.encode(ROWS[[0, 9]])

    def measure(params):
        return job.losses(params, target).mean()

    numbers, batches = zip(*job.by_length(POOL), strict=True)
    assert [batch["mask"].shape[1] for batch in batches] == [16, 24]
    found, _ = attribution.candidates(job.train, measure, 16, job.added, batches, steps=[1])
    places = np.concatenate(numbers)

    # The same run, whose second batch has the pool too. All else is as the pool's docs say.
    order = np.pad(job.batches, [(0, 0), (0, 4)], constant_values=-1)
    order[1, 8:] = np.arange(16, 20)
    own = job._training.objective
    shared = job._network, job.encode(ROWS + POOL), order, own._counts is not None
    wider = (objectives.Padded if model == "language" else objectives.Centred)(1, *shared)
    if model == "language":
        wider._counts = wider._counts.at[16:].set(0)
    else:
        wider._scale, counts = own._scale * 12 / 8, own._class_counts(jnp.ones(16))
        wider._class_counts = lambda weights: counts
    before, job._training.objective = measure(job.train(jnp.ones(16))), wider
    at = jnp.arange(20) < 16.0
    value, slopes = jax.value_and_grad(lambda x: measure(job.train(x)))(at * 1.0)
    assert_close(value, before, 1e-4)
    assert sorted(places[places >= 0]) == [0, 2, 3]
    assert_close(found[places >= 0], np.asarray(slopes)[16 + places[places >= 0]], 2e-3)


def test_other_rows_train_as_a_new_job_on_them_does(tiny_models):
    options = {"lora": 2, "rate": 0.01, "epochs": 2}
    job, fresh = (
        attribution.Finetuning(tiny_models["language"], x, **options) for x in (ROWS, POOL)
    )
    other = job.with_texts(POOL)
    assert (other.batches == fresh.batches).all()
    assert (other.settings["empty"], job.settings["empty"], job.shape[0]) == (1, 0, 16)
    assert_close(other.train(jnp.ones(4)), fresh.train(jnp.ones(4)), 1e-4, 1e-6)
