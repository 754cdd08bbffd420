import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import approx, logistic_loss, logistic_rows, squared_loss
from sklearn.linear_model import LogisticRegression

import jgprior as jg
from jgprior.inference.selection import assign_folds


def ridge(reference, weights, lam, strength):
    return jg.priors.Normal(0.0, (strength + 0.01) ** -0.5)


@pytest.mark.parametrize("warm_start", [False, True])
def test_grouped_losses_match_ridge_in_closed_form(key, warm_start):
    """One λ scores the modes, and several the model averages."""
    lams = [0.5] if warm_start else [0.5, 2]
    rng = np.random.default_rng(0)
    x, groups = rng.normal(size=(40, 10)), np.array(list("abcdefgh") * 5)
    y = 0.3 * x[:, 0] + rng.normal(size=40)
    options = {"lams": lams, "strengths": [30], "groups": groups, "num_folds": 4, "warm_start": warm_start}
    result = jg.cross_validate(key, squared_loss, ridge, (x, y), jnp.zeros(10), **options)
    folds = np.asarray(assign_folds(key, 40, 4, groups))
    assert all(len(set(folds[groups == group])) == 1 for group in groups)

    def loss(lam, strength, fold):
        train = folds != fold
        gram = lam * x[train].T @ x[train] + (strength * train.mean() + 0.01) * np.eye(10)
        at_mode = squared_loss(np.linalg.solve(gram, lam * x[train].T @ y[train]), (x[~train], y[~train]))
        variances = 1 + (len(lams) > 1) * np.diag(x[~train] @ np.linalg.solve(gram, x[~train].T))
        constant = np.log(2 * np.pi) / 2
        return np.mean((at_mode - constant) / variances + np.log(variances) / 2) + constant

    wanted = np.array([[[loss(lam, strength, fold) for fold in range(4)] for strength in (0, 30)] for lam in lams])
    np.testing.assert_allclose(result.fold_losses, wanted, rtol=0.08 if len(lams) > 1 else 1e-3)  # from 256 draws
    np.testing.assert_allclose(result.stderr, np.std(result.fold_losses, -1, ddof=1) / 2, rtol=1e-2)
    assert result.strength == 30
    assert result.posterior.lam == result.lam == lams[wanted.mean(-1)[:, 1].argmin()]


@pytest.mark.long
@pytest.mark.parametrize("double", [False, True], ids=["float32", "float64"])
def test_warm_starts_reach_scikit_learns_fits_on_separable_badly_scaled_rows(key, double):
    x = np.random.default_rng(0).normal(size=(60, 6)) * np.geomspace(0.03, 30, 6)
    y, search = (x[:, 3] + x[:, 4] > 0).astype(float), {"strengths": [0.1, 100], "num_folds": 3, "warm_start": True}
    with jax.enable_x64(double):
        result = jg.cross_validate(key, logistic_loss, ridge, (x, y), jnp.zeros(6), **search)
        folds = np.asarray(assign_folds(key, 60, 3))
        with pytest.warns(jg.FitWarning, match="did not converge"):
            jg.cross_validate(key, logistic_loss, ridge, (x, y), jnp.zeros(6), **search, max_steps=2)

    def loss(strength, held):
        peer = LogisticRegression(C=1 / (strength * 2 / 3 + 0.01), fit_intercept=False, solver="newton-cg", tol=1e-12)
        return np.logaddexp(0, (1 - 2 * y[held]) * peer.fit(x[~held], y[~held]).decision_function(x[held])).mean()

    wanted = [[loss(strength, folds == fold) for fold in range(3)] for strength in (0, 0.1, 100)]
    np.testing.assert_allclose(result.fold_losses[0], wanted, rtol=0.01, atol=1e-3)


@pytest.mark.long
def test_validation_rows_stay_out_of_the_reference(key, x64):
    data, base = logistic_rows(0, 30, np.zeros(12)), jg.priors.Normal(0.0, 1.0)
    shuffled = tuple(leaf[::-1] for leaf in data)
    result = jg.cross_validate(key, logistic_loss, base, data, jnp.zeros(12), strengths=[30], reference=shuffled)
    held = np.asarray(assign_folds(key, 30, 5)) == 2
    train = tuple(leaf[~held] for leaf in data)
    theta = jg.fit_map(jg.Posterior.with_jensen_gap(logistic_loss, base, train, train), jnp.zeros(12)).theta
    assert result.fold_losses[0, 1, 2] == approx(logistic_loss(theta, data)[held].mean(), rel=1e-4)
    with pytest.raises(jg.InputError, match="5 folds need as many groups"):
        jg.cross_validate(key, logistic_loss, base, data, jnp.zeros(12), groups=np.arange(30) % 3)
