"""A learned prior beside a fitted mixed-effects model, on unseen groups that get 10 training rows each.

Exam: statsmodels' MixedLM with a random intercept and slope. VerbAgg: a logistic model with a random intercept,
by maximum likelihood with Gauss–Hermite quadrature. Both are scored on the rows that the prior is scored on.
Run: python -m experiments.mixed_effects [NUM_SEEDS]
"""

import sys
import warnings
from typing import Any

import jax
import numpy as np
from scipy import optimize, special, stats

from jgprior.runner import config
from jgprior.runner.tasks.learn import prepare


def unpadded(tasks: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    x, y, mask = (np.asarray(each) for each in (*tasks.rows, tasks.mask))
    return [(np.column_stack([np.ones(m.sum()), a[m]]), np.float64(b[m])) for a, b, m in zip(x, y, mask, strict=True)]


def linear_mixed(training: list[Any], support: list[Any], query: list[Any]) -> float:
    from statsmodels.regression.mixed_linear_model import MixedLM

    fixed, random = [0, 1, 3], [0, 3]  # of intercept, sex = F, sex = M, standLRT
    x, y = (np.concatenate(parts) for parts in zip(*training, strict=True))
    groups = np.repeat(np.arange(len(training)), [len(labels) for _, labels in training])
    with warnings.catch_warnings(action="ignore"):
        fit = MixedLM(y, x[:, fixed], groups, x[:, random]).fit()
    losses = []
    for (x, y), (new_x, new_y) in zip(support, query, strict=True):
        z, new_z = x[:, random], new_x[:, random]
        gain = fit.cov_re @ z.T @ np.linalg.inv(z @ fit.cov_re @ z.T + fit.scale * np.eye(len(z)))
        mean = new_x[:, fixed] @ fit.fe_params + new_z @ gain @ (y - x[:, fixed] @ fit.fe_params)
        variance = fit.scale + np.einsum("ni,ij,nj->n", new_z, fit.cov_re - gain @ z @ fit.cov_re, new_z)
        losses.append(-stats.norm.logpdf(new_y, mean, np.sqrt(variance)))
    return float(np.concatenate(losses).mean())


def logistic_mixed(training: list[Any], support: list[Any], query: list[Any]) -> float:
    nodes, weights = special.roots_hermitenorm(40)

    def log_likelihoods(p: np.ndarray, tasks: list[Any]) -> np.ndarray:
        x, y = (np.stack(parts) for parts in zip(*tasks, strict=True))
        return -np.logaddexp(0, (1 - 2 * y)[..., None] * ((x @ p[:-1])[..., None] + np.exp(p[-1]) * nodes))

    joint = lambda p, tasks: log_likelihoods(p, tasks).sum(1) + np.log(weights)
    best = optimize.minimize(
        lambda p: -special.logsumexp(joint(p, training), axis=1).sum(),
        np.zeros(training[0][0].shape[1] + 1),
        method="L-BFGS-B",
    ).x
    posterior = special.log_softmax(joint(best, support), axis=1)
    return float(-special.logsumexp(posterior[:, None] + log_likelihoods(best, query), axis=-1).mean())


def compare(name: str, seed: int, *overrides: str) -> np.ndarray:
    """The test loss of the learned prior, no pooling, complete pooling and the mixed model."""
    (trial,) = config.load("related_tasks", [f"data={name}", f"seed={seed}", *overrides]).trials
    learner, test, encoding = prepare(trial.settings)
    assert test is not None
    assert encoding is not None
    state = learner.advance(learner.start(), jax.numpy.asarray(0), jax.numpy.asarray(learner.total_steps))
    mixed = (linear_mixed if name == "exam" else logistic_mixed)(*map(unpadded, (learner.curriculum.tasks, *test)))
    return np.array([*learner.compare(state, test, final=True), mixed]) + np.log(encoding.target.scale)


if __name__ == "__main__":
    for name in ("exam", "verbal_aggression"):
        losses = np.array(
            [compare(name, seed, *sys.argv[2:]) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 5)]
        )
        for label, values in zip(
            ("learned prior", "no pooling", "complete pooling", "mixed effects"), losses.T, strict=True
        ):
            paired = values - losses[:, 0]
            print(
                f"{name:18} {label:17} {values.mean():.4f} ± {stats.sem(values):.4f}   minus learned: "
                f"{paired.mean():+.4f} ± {stats.sem(paired):.4f}",
                flush=True,
            )
