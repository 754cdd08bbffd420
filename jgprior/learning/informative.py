"""The informative prior π_I, the optimal prior π₁, and the iteration that repeats the two steps."""

import itertools
import math
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts, checked_scalar
from jgprior._core.trees import flatten, parameter_axis, ravel, take_sample
from jgprior._core.types import Batch, Key, LossFn, Number, Scalar, Theta
from jgprior.errors import FitError, InputError
from jgprior.inference import Posterior, model_average_loss
from jgprior.inference.annealing import check_annealable
from jgprior.inference.laplace import Laplace, check_dense
from jgprior.inference.marginal import log_tilt
from jgprior.inference.vi import VI
from jgprior.learning.tasks import Tasks, hold_out_rows
from jgprior.models.simulators import FiniteSimulator, Simulator, gap_under
from jgprior.priors import Discrete, Mixture, MultivariateNormal, Prior, Tilted
from jgprior.priors.tilted import untilted

Form = Literal["gaussian", "mixture"]
_MAX_ENUMERATED = 200_000


def _every_dataset(source: FiniteSimulator, n: int) -> tuple[Any, Any]:
    """The counts of each outcome in every possible data set, and its probability."""
    probabilities = source.population()[1]
    size = len(probabilities)
    if math.comb(n + size - 1, n) * size > 10 * _MAX_ENUMERATED:
        raise InputError(
            f"There are too many data sets of {n} rows from {size} outcomes to enumerate. Pass a pool instead."
        )
    counts = np.array(
        [np.bincount(rows, minlength=size) for rows in itertools.combinations_with_replacement(range(size), n)]
    )
    return counts, jax.nn.softmax((xlogy(counts, probabilities) - gammaln(counts + 1.0)).sum(1))


def _discrete(key: Key, loss_fn: LossFn, prior: Prior, source: Any, n: int, lam: Scalar, count: int) -> Discrete:
    base = untilted(prior)
    per_atom = lambda fn: jax.vmap(lambda index: fn(take_sample(base.atoms, index)))(jnp.arange(len(base.logits)))
    if isinstance(source, FiniteSimulator):
        counts, shares = _every_dataset(source, n)
        totals = counts @ per_atom(lambda theta: loss_fn(theta, source.outcomes)).T
    else:
        rows = Tasks.drawn(key, source, n, count).pooled()[0]
        totals, shares = (
            per_atom(lambda theta: loss_fn(theta, rows).reshape(count, n).sum(1)).T,
            jnp.full(count, 1 / count),
        )
    log_prior = base.logits + per_atom(lambda theta: log_tilt(prior, theta))
    return Discrete(base.atoms, shares @ jax.nn.softmax(log_prior - lam * totals))


@eqx.filter_jit
def _fit_all(key: Key, method: Any, loss_fn: LossFn, prior: Prior, init: Theta, tasks: Tasks, lam: Scalar) -> Any:
    def one(key: Key, rows: Batch) -> Any:
        fit = method.fit(key, Posterior(loss_fn, prior, rows, lam), init)
        return flatten(fit.theta), fit.scale, fit.converged & jnp.isfinite(fit.scale).all()

    return jax.vmap(one)(jax.random.split(key, len(tasks)), tasks.rows)


def informative_prior(
    key: Key,
    loss_fn: LossFn,
    base: Prior,
    source: Batch | Simulator,
    n: int,
    lam: Number = 1.0,
    *,
    num_datasets: int = 128,
    form: Form = "gaussian",
    method: Literal["laplace", "vi"] = "laplace",
) -> Any:
    """π_I: the average of the posteriors of data sets of n rows, drawn from a simulator or a pool.

    It lowers the expected −LM. The posteriors are Gaussian fits made in one vmap, kept as a `"mixture"` or
    merged into one `"gaussian"` with the same moments. For a `Discrete` base they are exact, and with a
    `FiniteSimulator` every data set is enumerated too.
    """
    check_annealable(untilted(base), "The informative prior")
    check_counts(n=n, num_datasets=num_datasets)
    if form not in ("gaussian", "mixture") or method not in ("laplace", "vi"):
        raise InputError(
            f"`form` must be gaussian or mixture, and `method` laplace or vi, not {form!r} and {method!r}."
        )
    lam, (data_key, init_key, key) = checked_scalar("lam", lam), jax.random.split(key, 3)
    if isinstance(untilted(base), Discrete):
        return _discrete(data_key, loss_fn, base, source, n, lam, num_datasets)
    draws = untilted(base).sample(init_key, 64)
    init = jax.tree.map(lambda leaf: leaf.mean(0) if eqx.is_inexact_array(leaf) else leaf, draws)
    check_dense(init, "learn_prior")
    fitter = Laplace() if method == "laplace" else VI(full_rank=True)
    means, scales, good = _fit_all(
        key, fitter, loss_fn, base, init, Tasks.drawn(data_key, source, n, num_datasets), lam
    )
    if not good.all():
        raise FitError(
            f"{(~good).sum()} of {num_datasets} posteriors had no {method} fit. Narrow the base, or use float64 or "
            "the other method."
        )
    unravel = ravel(init)[1]
    if form == "mixture":
        component = lambda mean, scale: MultivariateNormal.from_scale(unravel(mean), scale)
        return Mixture(eqx.filter_vmap(component, out_axes=parameter_axis)(means, scales))
    roots = jnp.vstack([means - means.mean(0), scales.transpose(0, 2, 1).reshape(-1, means.shape[1])])
    return MultivariateNormal.from_scale(unravel(means.mean(0)), jnp.linalg.qr(roots, mode="r").T / num_datasets**0.5)


def optimal_prior(
    key: Key, loss_fn: LossFn, base: Prior, source: Batch | Simulator, n: int, lam: Number = 1.0, **options: Any
) -> Tilted:
    """π₁ ∝ π_I·exp(−n·J), whose expectation bound is at most the base's. Keywords as in `informative_prior`."""
    return Tilted(informative_prior(key, loss_fn, base, source, n, lam, **options), gap_under(source, loss_fn, lam), n)


class Iteration(NamedTuple):
    prior: Tilted
    """The last prior; from a pool, the one with the best held-out loss."""
    history: tuple[Tilted, ...]
    validation_loss: Float[Array, "iterations"] | None


def iterate_prior(
    key: Key,
    loss_fn: LossFn,
    base: Prior,
    source: Batch | Simulator,
    n: int,
    lam: Number = 1.0,
    *,
    num_iterations: int = 10,
    validation: float = 0.25,
    **options: Any,
) -> Iteration:
    """Repeat π ← E_D[posterior under π]·exp(−n·J). With exact posteriors it never raises the bound.

    On a pool it ends by overfitting the pool, so a share `validation` is held out, and the iteration stops
    once the loss there of the averaged posterior has risen twice running.
    """
    check_counts(num_iterations=num_iterations)
    split_key, score_key, key = jax.random.split(key, 3)
    source, held = (source, None) if isinstance(source, Simulator) else hold_out_rows(split_key, source, validation)
    history: list[Tilted] = []
    losses: list[Scalar] = []
    for each in jax.random.split(key, num_iterations):
        history.append(optimal_prior(each, loss_fn, history[-1] if history else base, source, n, lam, **options))
        if held is not None:
            losses.append(model_average_loss(loss_fn, untilted(history[-1]).sample(score_key, 512), held))
            if np.argmin(losses) < len(losses) - 2:
                break
    return Iteration(
        history[np.argmin(losses) if losses else -1], tuple(history), jnp.array(losses) if losses else None
    )
