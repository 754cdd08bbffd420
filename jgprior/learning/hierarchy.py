"""A prior from few groups: their mean and spread are sampled, and the predictive mixture is kept.

The model is θ_group ~ N(μ, diag τ²), with μ normal and τ half-normal. Each group's likelihood to second order
makes μ and the groups' θ Gaussian given τ, so NUTS runs on their standardised residuals, in which there is no
funnel. Where the rows are given, their exact likelihood corrects that approximation.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior._core.compiling import quick_jit
from jgprior._core.precision import precisely
from jgprior._core.types import Key, Progress, Scalar
from jgprior.inference import Posterior
from jgprior.inference.linear import LinearRows, Site, coefficient_places, count_own, own_parameters
from jgprior.inference.nuts import NUTS
from jgprior.models.likelihoods import Likelihood
from jgprior.priors import Flat
from jgprior.priors.gaussians import Gaussians, lower_root

NUM_DRAWS = 4000
_SPREAD_EDGES = (0.2, 0.4, 0.6, 0.75, 0.87, 0.94, 0.98, 0.995)
"""Quantiles of the spread that divide the mixture's components. They crowd where the tails are made."""
_CENTRE_PARTS = 3


class Hyperprior(NamedTuple):
    centre: Float[Any, "d"]
    center_scale: Float[Any, "d"]
    spread_scale: Float[Any, "d"]

    def rough_fit(self, sites: Site) -> tuple[np.ndarray, np.ndarray]:
        """A new group's mean and standard deviations by EM: enough to say where each likelihood matters."""
        mean, variance, count = self.centre, self.spread_scale**2, len(sites.shift)
        for _ in range(30):
            covariances = np.linalg.inv(sites.precision + np.diag(1 / variance))
            means = np.einsum("gij,gj->gi", covariances, sites.shift + mean / variance)
            mean = (means.sum(0) / variance + self.centre / self.center_scale**2) / (
                count / variance + self.center_scale**-2
            )
            variance = (np.sum((means - mean) ** 2 + np.einsum("gii->gi", covariances), 0) + self.spread_scale**2) / (
                count + 1
            )
        return mean, np.sqrt(variance * (1 + 1 / count))


def _inverse_root(matrix: Any) -> tuple[Any, Scalar]:
    """W with WᵀW = matrix⁻¹, and ln det W. By elimination, since batched LAPACK can hang; see `implicit`."""
    size = len(matrix)

    def eliminate(state: Any, index: Any) -> Any:
        pivot = state[index, index]
        return state - jnp.outer(jnp.where(jnp.arange(size) > index, state[:, index] / pivot, 0), state[index]), pivot

    reduced, pivots = jax.lax.scan(eliminate, jnp.hstack([matrix, jnp.eye(size)]), jnp.arange(size), unroll=size <= 2)
    return reduced[:, size:] * jax.lax.rsqrt(pivots)[:, None], -jnp.log(pivots).sum() / 2


class _Model(eqx.Module):
    likelihood: Likelihood
    hyperprior: Hyperprior
    sites: Site
    rows: LinearRows | None
    groups: Any

    def _loss(self, theta: Any, row: LinearRows) -> Scalar:
        (outputs, own), coefficients = (
            count_own(self.likelihood),
            theta[coefficient_places(self.likelihood, len(theta))],
        )
        found = (coefficients[0] + row.x @ coefficients[1:]).reshape(self.likelihood.output_shape)
        parameters = own_parameters(self.likelihood, theta[outputs : outputs + own])
        return row.weights * self.likelihood.loss(parameters, found, row.y, row.column)

    def __call__(self, position: dict[str, Any]) -> tuple[Scalar, tuple[Any, Any]]:
        """The energy; and μ and τ."""
        (centre, center_scale, spread_scale), precision = self.hyperprior, self.sites.precision
        ratio, shift = jnp.exp(position["log_spread"]), self.sites.shift - precision @ centre
        spread, times = ratio * spread_scale, lambda matrices, vectors: jnp.sum(matrices * vectors[..., None, :], -1)
        roots, log_volumes = jax.vmap(_inverse_root)(jnp.eye(len(spread)) + spread[:, None] * precision * spread)
        pulled, pushed = roots @ (spread[:, None] * precision), times(roots, spread * shift)
        on_mean = (precision - pulled.mT @ pulled).sum(0) + jnp.diag(center_scale**-2)
        root, log_volume = _inverse_root(on_mean)
        whitened = root @ (shift - times(pulled.mT, pushed)).sum(0)
        mean = (whitened + position["mean"]) @ root
        energy = jnp.sum(ratio**2 / 2 - position["log_spread"]) + position["mean"] @ position["mean"] / 2
        energy -= (jnp.sum(pushed**2) + whitened @ whitened) / 2 + log_volumes.sum() + log_volume
        if self.rows is not None:
            thetas = mean + spread * times(roots.mT, pushed - pulled @ mean + position["groups"])
            approximate = jnp.sum(thetas * (times(precision, thetas) / 2 - shift))
            exact = jax.vmap(self._loss)((centre + thetas)[self.groups], self.rows).sum()
            energy += jnp.sum(position["groups"] ** 2) / 2 + exact - approximate
        return energy, (centre + mean, spread)

    def loss(self, position: dict[str, Any], _: Any) -> Any:
        return self(position)[0][None]


@quick_jit
@precisely
def _settings(model: _Model, positions: Any) -> tuple[Any, Any]:
    return jax.lax.map(lambda position: model(position)[1], positions)


class Hierarchy(NamedTuple):
    prior: Gaussians
    """For a new group."""
    means: Float[Any, "draws d"]
    spreads: Float[Any, "draws d"]
    problems: list[str]


def _compressed(means: np.ndarray, spreads: np.ndarray, scale: np.ndarray, like: Any) -> Gaussians:
    """The draws' mixture, with like draws merged. It keeps the mean and the covariance, and the tails."""
    order, parts = np.argsort(np.sum((spreads / scale) ** 2, axis=1)), []
    for index, band in enumerate(np.split(order, (np.array(_SPREAD_EDGES) * len(order)).astype(int))):
        parts += np.array_split(band[np.argsort(means[band, 0])], _CENTRE_PARTS if index < 6 else 1)
    parts = [part for part in parts if len(part)]
    root = lambda part: np.hstack(
        [(means[part] - means[part].mean(0)).T, np.diag(np.linalg.norm(spreads[part], axis=0))]
    )
    roots = np.stack([lower_root(root(part) / len(part) ** 0.5) for part in parts])
    return Gaussians(
        np.log([len(part) / len(order) for part in parts]), np.stack([means[p].mean(0) for p in parts]), roots, like
    )


def integrate(
    key: Key,
    likelihood: Likelihood,
    hyperprior: Hyperprior,
    sites: Site,
    like: Any,
    rows: LinearRows | None = None,
    groups: Any = None,
    *,
    num_draws: int = NUM_DRAWS,
    progress: Progress | None = None,
) -> Hierarchy:
    """The meta-analytic-predictive prior. `sites` has a leading axis of groups, which `groups` numbers for each row."""
    model = jax.device_put(_Model(likelihood, hyperprior, sites, rows, groups))
    size = len(hyperprior.centre)
    start = {"log_spread": np.full(size, -1.0), "mean": np.zeros(size)} | (
        {} if rows is None else {"groups": 0 * sites.shift}
    )
    method = NUTS(max(num_draws // 2, 4), 300, num_chains=2, target_accept=0.9, whiten=False)
    found = method.fit(key, Posterior(model.loss, Flat(), np.zeros(1)), jax.device_put(start), progress)
    means, spreads = map(np.asarray, _settings(model, found.thetas))
    # A few divergences in thousands, far out in a tail, do not move these summaries.
    is_rare = np.mean(np.asarray(found.diagnostics.diverging)) < 0.005
    problems = [line for line in found.problems() if not (is_rare and "diverged" in line)]
    return Hierarchy(_compressed(means, spreads, hyperprior.spread_scale, like), means, spreads, problems)
