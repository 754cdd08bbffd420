"""20 L2 strengths × 5 folds of logistic MAP on Adult, beside scikit-learn's `LogisticRegressionCV`.

All use float64, the same folds and an unpenalised intercept. The distance is the largest difference in any
fold's validation loss from a Newton solver run to a tolerance of 1e-10.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from joblib import parallel_config
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit
from threadpoolctl import threadpool_limits

import jgprior as jg
from experiments.benchmarks.common import Row, rows_of, timed
from jgprior.inference.selection import assign_folds

STRENGTHS = np.geomspace(0.1, 1000, 20)
PEERS = {
    "scikit-learn's default": {},
    "its Newton solver": {"solver": "newton-cholesky", "tol": 1e-6},
}


def ridge(reference: Any, weights: Any, lam: Any, strength: Any) -> jg.priors.Normal:
    # The floor only serves strength 0, which `cross_validate` always adds and is timed for.
    scales = {"weight": jnp.maximum(strength, 0.01) ** -0.5, "bias": 1e4}
    return jg.priors.Normal({"weight": jnp.zeros(reference[0].shape[1]), "bias": jnp.zeros(())}, scales)


def with_scikit_learn(x: Any, y: Any, folds: Any, **options: Any) -> np.ndarray:
    # One thread for each fold is faster than scikit-learn's default of threads inside each fit.
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1), parallel_config("threading", n_jobs=-1):
        search = LogisticRegressionCV(
            Cs=1 / (0.8 * STRENGTHS[::-1]), cv=PredefinedSplit(folds), scoring="neg_log_loss", refit=False, **options
        ).fit(x, y)
    return -search.scores_[1].T[::-1]


def measure(quick: bool) -> Iterator[Row]:
    x, y = rows_of("adult", 500 if quick else 32_560)  # a multiple of 5, so that every fold trains on 80%
    x, key, model = np.float64(x), jax.random.key(0), jg.models.Logistic(x.shape[1])
    with jax.enable_x64(True):
        folds = np.asarray(assign_folds(key, len(y), 5))
        wanted = with_scikit_learn(x, y, folds, solver="newton-cholesky", tol=1e-10)
        with timed() as ours:
            found = jg.cross_validate(
                key, model.loss, ridge, (x, y), model.init(), strengths=STRENGTHS, warm_start=True
            )
    our_distance = np.abs(np.asarray(found.fold_losses)[0, 1:] - wanted).max()
    for label, options in PEERS.items():
        with timed() as peer:
            distance = np.abs(with_scikit_learn(x, y, folds, **options) - wanted).max()
        note = f"{our_distance:.0e} from the optimum, against {distance:.0e}"
        yield Row("20 strengths × 5 folds on Adult", ours, label, peer, note)
