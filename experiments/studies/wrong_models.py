"""How often a slope's 90% interval holds when the model is wrong, before and after `jg.calibrate`, beside statsmodels.

Each case has 1,000 simulated sets, an intercept and a slope under N(0, 10²), and 1,000 draws of NUTS. The peer is HC3,
or the cluster-robust interval with Student's t; for quantiles it is `QuantReg`'s own. The hinge loss has none, and its
true slope minimises the loss on two million rows. The last two cases are an arm's effect in `Regressor`'s summary.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import statsmodels.api as sm
from matplotlib.figure import Figure
from scipy import optimize, special

import jgprior as jg
from experiments.studies import display
from jgprior.estimators import Regressor

Generator = np.random.Generator


class Case(NamedTuple):
    size: int
    targets: Callable[[Generator, np.ndarray], np.ndarray]
    """From x, where the true slope is 0.5."""
    loss: Callable[[Any, Any], Any]
    """Of the outputs and the targets."""
    peer: Callable[..., Any] | None
    cluster_size: int = 1


def _squared(outputs: Any, y: Any) -> Any:
    return (y - outputs) ** 2 / 2


def _hinge(outputs: Any, y: Any) -> Any:
    return (1 - (2 * y - 1) * outputs).clip(0)


def _hc3(y: Any, x: Any) -> Any:
    return sm.OLS(y, x).fit(cov_type="HC3", use_t=True)


def _clustered(y: Any, x: Any) -> Any:
    return sm.OLS(y, x).fit(cov_type="cluster", cov_kwds={"groups": np.arange(len(y)) // 10}, use_t=True)


def _glm(family: Any) -> Callable[..., Any]:
    return lambda y, x: sm.GLM(y, x, family).fit(cov_type="HC3")


def _unequal(rng: Generator, x: np.ndarray) -> np.ndarray:
    return rng.normal(x / 2, abs(x))


def _in_clusters(rng: Generator, x: np.ndarray) -> np.ndarray:
    return rng.normal(x / 2 + rng.normal(size=len(x) // 10).repeat(10), 1)


def _binary(rng: Generator, x: np.ndarray) -> np.ndarray:
    return 1.0 * (rng.random(len(x)) < special.expit(x / 2))


WRONG = {
    "noise sd |x|, 200": Case(200, _unequal, _squared, _hc3),
    "noise sd |x|, 50": Case(50, _unequal, _squared, _hc3),
    "Poisson on geometric counts": Case(
        200,
        lambda rng, x: rng.geometric(1 / (1 + np.exp(1 + x / 2))) - 1.0,
        lambda outputs, y: jnp.exp(outputs) - y * outputs,
        _glm(sm.families.Poisson()),
    ),
    "pinball at 0.9": Case(
        300,
        lambda rng, x: rng.normal(x / 2),
        lambda outputs, y: jnp.maximum(0.9 * (y - outputs), 0.1 * (outputs - y)),
        lambda y, x: sm.QuantReg(y, x).fit(0.9),
    ),
    "20 clusters of 10": Case(200, _in_clusters, _squared, _clustered, 10),
    "10 clusters of 10": Case(100, _in_clusters, _squared, _clustered, 10),
    "hinge": Case(200, lambda rng, x: _binary(rng, 4 * x), _hinge, None),
    "a loss times 100": Case(200, _unequal, lambda outputs, y: 100 * _squared(outputs, y), _hc3),
}
RIGHT = {
    "right: normal, 50": Case(50, lambda rng, x: rng.normal(x / 2), _squared, _hc3),
    "right: logistic, 200": Case(
        200, _binary, lambda outputs, y: jax.nn.softplus(outputs) - y * outputs, _glm(sm.families.Binomial())
    ),
}


def _inputs(rng: Generator, case: Case, size: int) -> np.ndarray:
    """In clusters, half of the variance of x is between them."""
    x = rng.normal(size=size)
    if case.cluster_size == 1:
        return x
    return (x + rng.normal(size=size // case.cluster_size).repeat(case.cluster_size)) / 2**0.5


def _true_slope(case: Case) -> float:
    if case.loss is not _hinge:
        return 0.5
    x = special.ndtri((np.arange(2_000_000) + 0.5) / 2_000_000)
    y = case.targets(np.random.default_rng(0), x)
    return optimize.minimize_scalar(lambda slope: _hinge(slope * x, y).mean(), (1, 2)).x


def _intervals(case: Case, arguments: Any) -> Any:
    key, x, y = arguments
    loss_fn = lambda theta, batch: case.loss(theta[0] + theta[1] * batch[0], batch[1])
    posterior = jg.Posterior(loss_fn, jg.priors.Normal(jnp.zeros(2), 10.0), (x, y))
    thetas = jg.sample_nuts(key, posterior, jnp.zeros(2), num_warmup=200, num_chains=1, num_samples=1000).thetas
    groups = np.arange(case.size) // case.cluster_size if case.cluster_size > 1 else None
    both = jnp.stack([thetas, jg.calibrate(posterior, thetas, groups).thetas])
    return jnp.quantile(both[..., 1], jnp.array([0.05, 0.95]), axis=1).T


def _scored(case: str, truth: float, intervals: dict[str, Any]) -> Iterator[display.Row]:
    for method, ends in intervals.items():
        lower, upper = np.transpose(ends)
        coverage = np.mean((lower < truth) & (truth < upper))
        yield {"case": case, "method": method, "coverage": coverage, "width": np.mean(upper - lower)}


def _arm(rng: Generator, noise: float) -> list[Any]:
    """The intervals for an effect of 2, in 20 rows of 200."""
    x = 1.0 * (np.arange(200) < 20)
    y = rng.normal(2 * x, np.where(x, noise, 1))
    with warnings.catch_warnings(action="ignore"):
        summary = Regressor().fit(pd.DataFrame({"arm": x}), y).summary()
    ends, mean = summary.loc["arm", ["lower", "upper"]].to_numpy(float), summary["mean"]["arm"]
    own = mean + (ends - mean) / summary.attrs["widened"].get("arm", 1)
    return [own, ends, _hc3(y, sm.add_constant(x)).conf_int(0.1)[1]]


def summaries(count: int) -> Iterator[display.Row]:
    for case, noise in (("summary: a small, noisy arm", 4.0), ("summary, right: a small arm", 1.0)):
        rng = np.random.default_rng(0)
        ends = np.swapaxes([_arm(rng, noise) for _ in range(count)], 0, 1)
        yield from _scored(case, 2.0, dict(zip(("posterior", "calibrated", "statsmodels"), ends, strict=True)))


def run(quick: bool = False) -> Iterator[display.Row]:
    count = 100 if quick else 1000
    for name, case in list((WRONG | RIGHT).items())[4:5] if quick else (WRONG | RIGHT).items():
        rng, truth = np.random.default_rng(0), _true_slope(case)
        x = np.array([_inputs(rng, case, case.size) for _ in range(count)])
        y = np.array([case.targets(rng, each) for each in x])
        keys = jax.random.split(jax.random.key(0), count)
        ends = np.asarray(jax.lax.map(functools.partial(_intervals, case), (keys, x, y)))
        intervals = {"posterior": ends[:, 0], "calibrated": ends[:, 1]}
        if case.peer is not None:
            with warnings.catch_warnings(action="ignore"):
                fits = (case.peer(targets, sm.add_constant(inputs)) for inputs, targets in zip(x, y, strict=True))
                intervals["statsmodels"] = np.array([fit.conf_int(0.1)[1] for fit in fits])
        yield from _scored(name, truth, intervals)
    yield from summaries(count)


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return results.pivot_table(["coverage", "width"], "case", "method", sort=False).round(3)


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(1, 3, 3, sharey=True, sharex=True)
    for axes, (method, group) in zip(grid, results.groupby("method", sort=False), strict=False):
        display.dots(axes, group, "coverage", "case")
        axes.set_title(method, loc="left")
    return figure
