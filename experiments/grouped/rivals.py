"""Six rivals, all with normal or logistic noise. Each returns every new group's mean loss.

`pooled` and `trees` ignore the new group's rows. `intercepts` and `slopes` are mixed models fitted by the gpboost
package, `correlated` has a full covariance fitted by EM, and `GPBoost` is trees with a random intercept. Trees
choose their depth, step and rounds on a held-out fifth of the old rows, and are then refitted to all.
"""

from typing import Any

import gpboost
import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.linear_model import LinearRegression, LogisticRegression

from experiments.grouped.tables import Split

_NODES, _WEIGHTS = special.roots_hermitenorm(30)
_SHAPES = [(depth, rate) for depth in (2, 3, 5) for rate in (0.01, 0.1)]
_TREES = {"min_data_in_leaf": 10, "num_leaves": 32, "verbose": -1, "num_threads": 1}


def design(split: Split) -> np.ndarray:
    x = pd.get_dummies(split.x, drop_first=True).to_numpy(float)
    return np.column_stack([np.ones(len(x)), (x - x[split.old].mean(0)) / (x[split.old].std(0) + 1e-12)])


def row_losses(y: np.ndarray, mean: np.ndarray, variance: Any, noise: float | None) -> np.ndarray:
    """Of rows whose linear predictor is normal."""
    if noise is not None:
        return -stats.norm.logpdf(y, mean, np.sqrt(variance + noise))
    logits = mean[:, None] + np.sqrt(variance + 0 * mean)[:, None] * _NODES
    return -np.log(special.expit((2 * y - 1)[:, None] * logits) @ _WEIGHTS / _WEIGHTS.sum())


def _effects(y: np.ndarray, fixed: np.ndarray, z: np.ndarray, noise: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of standard normal effects: exact for normal noise, else Laplace's."""
    mode = np.zeros(z.shape[1])
    for _ in range(1 if noise else 100):
        p = special.expit(fixed + z @ mode)
        slope, bend = ((y - fixed) / noise, np.full(len(y), 1 / noise)) if noise else (y - p, p * (1 - p))
        covariance = np.linalg.inv(np.eye(len(mode)) + z.T * bend @ z)
        step = covariance @ (z.T @ slope - mode)
        mode += step if noise else step / max(1, np.abs(z @ step).max() / 2)
        if np.abs(step).max() < 1e-6:
            break
    return mode, covariance


def _scored(split: Split, fixed: np.ndarray, z: np.ndarray, noise: float | None) -> np.ndarray:
    found = []
    for seen, scored in split.new:
        mode, covariance = _effects(split.y[seen], fixed[seen], z[seen], noise)
        mean, variance = fixed[scored] + z[scored] @ mode, np.sum(z[scored] @ covariance * z[scored], axis=1)
        found.append(row_losses(split.y[scored], mean, variance, noise).mean())
    return np.array(found)


def pooled(split: Split) -> np.ndarray:
    x, y, old = design(split), split.y, split.old
    if split.is_binary:
        return _scored(split, LogisticRegression(max_iter=1000).fit(x[old], y[old]).decision_function(x), 0 * x, None)
    fixed = LinearRegression().fit(x[old], y[old]).predict(x)
    return _scored(split, fixed, 0 * x, np.mean((y - fixed)[old] ** 2))


def _random_effects(split: Split, rows: np.ndarray, slopes: np.ndarray | None = None) -> Any:
    extra = (
        {} if slopes is None else {"group_rand_coef_data": slopes, "ind_effect_group_rand_coef": [1] * len(slopes.T)}
    )
    likelihood = "bernoulli_logit" if split.is_binary else "gaussian"
    return gpboost.GPModel(group_data=split.groups[rows], likelihood=likelihood, num_parallel_threads=1, **extra)


def _variances(split: Split, model: Any) -> tuple[float | None, np.ndarray]:
    found = np.asarray(model.get_cov_pars(), float).ravel()
    return (None, found) if split.is_binary else (found[0], found[1:])


def _mixed(split: Split, with_slopes: bool) -> np.ndarray:
    x, old = design(split), split.old
    model = _random_effects(split, old, x[old, 1:] if with_slopes else None).fit(y=np.float64(split.y[old]), X=x[old])
    noise, variances = _variances(split, model)
    return _scored(split, x @ np.asarray(model.get_coef()).ravel(), x[:, : len(variances)] * variances**0.5, noise)


def correlated(split: Split) -> np.ndarray:
    x, y, old = design(split), split.y, split.old
    members = [old[split.groups[old] == group] for group in np.unique(split.groups[old])]
    unit = 1.0 if split.is_binary else y[old].std()
    mean, root, noise = np.zeros(x.shape[1]), unit * np.eye(x.shape[1]), None if split.is_binary else unit**2
    mean[0] = 0 if split.is_binary else y[old].mean()
    for _ in range(200):
        found = [_effects(y[rows], x[rows] @ mean, x[rows] @ root, noise) for rows in members]
        means = np.array([mean + root @ mode for mode, _ in found])
        spreads = [root @ covariance @ root.T for _, covariance in found]
        if noise:
            parts = zip(members, means, spreads, strict=True)
            noise = sum(np.sum((y[r] - x[r] @ m) ** 2) + np.sum(x[r] @ s * x[r]) for r, m, s in parts) / len(old)
        mean = means.mean(0)
        root = np.linalg.cholesky(np.cov(means.T, ddof=0) + np.mean(spreads, 0) + 1e-10 * np.eye(len(mean)))
    return _scored(split, x @ mean, x @ root, noise)


def _boosted(split: Split, with_groups: bool) -> np.ndarray:
    unit = 1.0 if split.is_binary else split.y[split.old].std()  # GPBoost's steps depend on the target's scale
    split = split if split.is_binary else split._replace(y=split.y / unit)
    x, y, old = design(split)[:, 1:], np.float64(split.y), split.old
    held, kept = np.split(np.random.default_rng(0).permutation(old), [len(old) // 5])
    objective = {} if with_groups else {"objective": "binary" if split.is_binary else "regression_l2"}

    def train(rows: np.ndarray, shape: tuple[int, float], rounds: int, stop: bool) -> tuple[Any, Any]:
        effects, data = _random_effects(split, rows) if with_groups else None, gpboost.Dataset(x[rows], y[rows])
        options: dict[str, Any] = {}
        if stop:
            options = {"valid_sets": gpboost.Dataset(x[held], y[held], reference=data), "early_stopping_rounds": 20}
            if effects:
                effects.set_prediction_data(group_data_pred=split.groups[held])
        settings = {**_TREES, **objective, "max_depth": shape[0], "learning_rate": shape[1]}
        return gpboost.train(settings, data, rounds, gp_model=effects, verbose_eval=False, **options), effects

    tried = {shape: train(kept, shape, 1000, True)[0] for shape in _SHAPES}
    score = lambda shape: next(iter(tried[shape].best_score["valid_0"].values()))
    shape = min(tried, key=score)
    booster, effects = train(old, shape, max(tried[shape].best_iteration, 1), False)
    if effects is None:
        noise = None if split.is_binary else np.mean((tried[shape].predict(x[held]) - y[held]) ** 2)
        return _scored(split, booster.predict(x, pred_latent=True), 0 * x, noise) + np.log(unit)
    fixed = booster.predict(x, group_data_pred=split.groups, pred_latent=True)["fixed_effect"]
    noise, variances = _variances(split, effects)
    return _scored(split, fixed, np.full((len(x), 1), variances[0] ** 0.5), noise) + np.log(unit)


RIVALS = {
    "pooled": pooled,
    "trees": lambda split: _boosted(split, False),
    "intercepts": lambda split: _mixed(split, False),
    "slopes": lambda split: _mixed(split, True),
    "correlated": correlated,
    "GPBoost": lambda split: _boosted(split, True),
}
