import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import approx, as_stream, logistic_loss, logistic_rows
from scipy import special, stats

import jgprior as jg

rng = np.random.default_rng(0)
WEIGHTS = rng.normal([1.5, -1.0], 0.5, size=(70, 2))


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: as_stream(rows, 150)], ids=["memory", "stream"])
def test_classification_matches_numpy(wrap):
    x, y = logistic_rows(0, 400)
    p = special.expit(WEIGHTS @ x.T)
    likelihoods, mean = np.where(y, p, 1 - p), p.mean(0)
    confidence, right = np.maximum(mean, 1 - mean), (mean > 0.5) == y
    ece = sum(abs((confidence - right)[(confidence * 10).astype(int) == b].sum()) for b in range(10)) / 400
    found = jg.evaluate(jg.models.Logistic(2, intercept=False), {"weight": WEIGHTS}, wrap((x, y)))
    wanted = [-np.log(likelihoods.mean(0)).mean(), -np.log(likelihoods).mean(), 1 - right.mean(), ece]
    np.testing.assert_allclose([found.loss, found.gibbs_loss, found.error, found.calibration_error], wanted, rtol=1e-4)
    assert jg.model_average_loss(logistic_loss, WEIGHTS, wrap((x, y))) == approx(wanted[0], rel=1e-5)


def test_regression_matches_numpy():
    x, model = rng.normal(size=(300, 2)), jg.models.LinearGaussian(2, noise_scale=0.5)
    thetas, means = {"weight": WEIGHTS, "bias": np.full(70, 1e3)}, WEIGHTS @ x.T + 1e3
    y = means.mean(0) + rng.normal(size=300)
    prediction, found = jg.predict(model, thetas, x), jg.evaluate(model, thetas, (x, y))
    np.testing.assert_allclose(prediction.sd, np.sqrt(means.var(0) + 0.25), rtol=1e-3)
    assert found.rmse == approx(np.sqrt(np.mean((means.mean(0) - y) ** 2)), rel=1e-4)
    ranks, levels = stats.norm.cdf(y, means, 0.5).mean(0), np.arange(1, 10) / 10
    assert found.calibration_error == approx(np.abs((ranks[:, None] <= levels).mean(0) - levels).mean(), abs=2e-3)


def test_memory_is_flat_in_the_number_of_draws():
    loss = jax.jit(lambda thetas, rows: jg.model_average_loss(logistic_loss, thetas, rows))
    memory = lambda count: (
        loss.lower(jnp.ones((count, 2)), logistic_rows(0, 5000)).compile().memory_analysis().temp_size_in_bytes
    )
    assert memory(10_000) < 1.1 * memory(200)
