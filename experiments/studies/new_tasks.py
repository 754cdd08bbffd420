"""A new function from 5 points: `LastLayer`'s defaults, beside a Gaussian process tuned on the same earlier tasks.

The network has two tanh layers of 32. The process has a constant mean and a squared-exponential kernel, at the
optimum of the earlier tasks' evidence. Each seed has 100 earlier tasks of 20 points, and 300 new ones.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import optimize, stats

import jgprior as jg
from experiments.studies import display

SHOWN = 5
Family = Callable[[np.random.Generator, tuple[int, int]], tuple[np.ndarray, np.ndarray]]


def _sinusoids(rng: np.random.Generator, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    x, (amplitude, phase) = rng.uniform(-5, 5, shape), rng.uniform([0.1, 0], [5, np.pi], (shape[0], 1, 2)).T.mT
    return x[..., None], rng.normal(amplitude * np.sin(x + phase), 0.1)


def _growth(rng: np.random.Generator, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Logistic curves, in units far from 1."""
    x, (height, middle, rate) = (
        rng.uniform(-3, 3, shape),
        rng.normal([900, 0, 2], [150, 0.7, 0.3], (shape[0], 1, 3)).T.mT,
    )
    return x[..., None], rng.normal(2000 + height / (1 + np.exp(-rate * (x - middle))), 25)


def _bowls(rng: np.random.Generator, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Of two inputs."""
    x, centre = rng.uniform(-2, 2, (*shape, 2)), rng.normal(0, 0.7, (shape[0], 1, 2))
    return x, rng.normal(rng.uniform(0.5, 1.5, (shape[0], 1)) * np.sum((x - centre) ** 2, axis=-1), 0.2)


def _rough(rng: np.random.Generator, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Draws from a Gaussian process, so the rival has the true model."""
    x = rng.uniform(-3, 3, (*shape, 1))
    root = np.linalg.cholesky(_kernel(x, x, 1.0, 1.0) + 0.01 * np.eye(shape[1]))
    return x, (root @ rng.normal(size=(*shape, 1)))[..., 0]


FAMILIES: dict[str, Family] = {"sinusoids": _sinusoids, "growth": _growth, "bowls": _bowls, "process": _rough}


def _kernel(a: np.ndarray, b: np.ndarray, amplitude: float, length: float) -> np.ndarray:
    return amplitude**2 * np.exp(-np.sum((a[:, :, None] - b[:, None]) ** 2, axis=-1) / (2 * length**2))


def _process(earlier: Any, shown: Any, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre, unit = earlier[1].mean(), earlier[1].std()

    def covariance(x: np.ndarray, amplitude: float, length: float, noise: float) -> np.ndarray:
        return _kernel(x, x, amplitude, length) + noise**2 * np.eye(x.shape[1])

    def energy(logs: np.ndarray) -> float:
        matrix, y = covariance(earlier[0], *np.exp(logs)), (earlier[1][..., None] - centre) / unit
        return np.mean(np.linalg.slogdet(matrix)[1] + np.sum(y * np.linalg.solve(matrix, y), axis=(1, 2)))

    amplitude, length, noise = np.exp(optimize.minimize(energy, [0, 0, -2], bounds=[(-6, 5)] * 3).x)
    cross = _kernel(shown[0], x, amplitude, length)
    weights = np.linalg.solve(covariance(shown[0], amplitude, length, noise), cross)
    variance = amplitude**2 + noise**2 - np.sum(weights * cross, axis=1)
    return centre + np.sum(weights * (shown[1][..., None] - centre), axis=1), unit * np.sqrt(variance)


def _last_layer(seed: int, earlier: Any, shown: Any, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    key, model = jax.random.key(seed), jg.models.MLP(x.shape[-1], width=32, depth=2)
    as_tasks = lambda rows: jg.learning.Tasks.from_batches(list(zip(*rows, strict=True)))
    learned = jg.learn_prior(key, model, jg.priors.LastLayer(model.init(key)), as_tasks(earlier), SHOWN)
    prediction = learned.fit(as_tasks(shown)).predict(x)
    return np.asarray(prediction.mean), np.asarray(prediction.sd)


def run(quick: bool = False) -> Iterator[display.Row]:
    for name, family in list(FAMILIES.items())[: 1 if quick else None]:
        for seed in range(1 if quick else 3):
            rng = np.random.default_rng(seed)
            earlier, (x, y) = family(rng, (100, 20)), family(rng, (300, SHOWN + 30))
            arguments = earlier, (x[:, :SHOWN], y[:, :SHOWN]), x[:, SHOWN:]
            for method in ("LastLayer", "Gaussian process"):
                began = time.perf_counter()
                mean, sd = _last_layer(seed, *arguments) if method == "LastLayer" else _process(*arguments)
                errors = y[:, SHOWN:] - mean
                yield {
                    "family": name,
                    "seed": seed,
                    "method": method,
                    "squared error": np.mean(errors**2),
                    "loss": -stats.norm.logpdf(errors, 0, sd).mean(),
                    "coverage": np.mean(abs(errors) < stats.norm.ppf(0.95) * sd),
                    "seconds": time.perf_counter() - began,
                }


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return display.table(results, ["family", "method"], ["squared error", "loss", "coverage", "seconds"])


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(1, len(FAMILIES), 1.4, sharey=True)
    for axes, (name, group) in zip(grid, results.groupby("family", sort=False), strict=False):
        display.dots(axes, group, "loss", "method")
        axes.set_title(name, loc="left")
    return figure
