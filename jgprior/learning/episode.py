"""Some rows of one group under a `FeaturePrior`: their evidence, and what they predict of its other rows."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.lax import stop_gradient
from jaxtyping import Float

from jgprior._core.types import Scalar, Vector
from jgprior.learning.implicit import inverse_and_log_determinant, laplace_energy, log_determinant
from jgprior.models.likelihoods import Likelihood
from jgprior.models.likelihoods.base import log_rising
from jgprior.priors.features import FeaturePrior

_STEP_SIZES = np.array([1, 0.4, 0.1, 0.01, 0], np.float32)
_MAX_NEWTON_STEPS = 25


def normal_nodes(count: int) -> tuple[Any, Any]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return np.float32(nodes), np.float32(np.log(weights / weights.sum()))


class Episode(NamedTuple):
    """Rows of one group. Padding has no weight."""

    x: Float[Any, "rows inputs"]
    y: Float[Any, "rows"]
    column: Float[Any, "rows"]
    weights: Float[Any, "rows"]


class _Effects(NamedTuple):
    """An episode's energy as a function of the group's standard normal effects."""

    likelihood: Any
    mean: Any
    features: Any
    own: dict[str, Any]
    rows: Episode
    tilt: Any = None

    @classmethod
    def of(cls, prior: FeaturePrior, rows: Episode) -> "_Effects":
        return cls(prior.likelihood, *prior(rows.x), rows)

    def at_level(self, level: Any) -> "_Effects":
        if "log_scale" not in self.own:
            return self
        features = self.features * jnp.exp(level) if self.likelihood.is_normal else self.features
        return self._replace(features=features, own=self.own | {"log_scale": self.own["log_scale"] + level})

    def losses(self, outputs: Any) -> Vector:
        shaped = outputs.reshape(-1, *self.likelihood.output_shape)
        return self.likelihood.loss(self.own, shaped, self.rows.y, self.rows.column)

    def _softmax(self, losses: Vector) -> tuple[Scalar, Vector]:
        """n·J, and n times each row's share of the likelihood."""
        weights = self.rows.weights
        total, terms = jnp.maximum(weights.sum(), 1e-9), jnp.log(weights + 1e-30) - jnp.where(weights > 0, losses, 1e4)
        gap = weights.sum() * (jax.nn.logsumexp(terms) - jnp.log(total)) + weights @ losses
        return gap, weights.sum() * jax.nn.softmax(terms)

    def energy(self, effects: Vector) -> Scalar:
        losses = self.losses(self.mean + self.features @ effects)
        value = self.rows.weights @ losses + effects @ effects / 2
        return value if self.tilt is None else value + self.tilt * self._softmax(losses)[0]

    def hessian(self, effects: Vector) -> Any:
        """Less any negative curvature of a row, which a heavy tail or a tilt can bring."""
        outputs, weights = self.mean + self.features @ effects, self.rows.weights
        slope = jax.grad(lambda outputs: self.losses(outputs).sum())
        units = jnp.broadcast_to(
            jnp.eye(outputs.shape[1], dtype=outputs.dtype)[:, None], (outputs.shape[1], *outputs.shape)
        )
        bends = jax.vmap(lambda unit: jax.jvp(slope, (outputs,), (unit,))[1], out_axes=1)(units)
        bends, found = (
            jnp.maximum(bends, 0) if outputs.shape[1] == 1 else bends,
            jnp.eye(len(effects), dtype=effects.dtype),
        )
        if self.tilt is not None:
            shares, gradients = (
                self._softmax(self.losses(outputs))[1],
                jnp.einsum("nk,nke->ne", slope(outputs), self.features),
            )
            centred = gradients - shares @ gradients / jnp.maximum(weights.sum(), 1e-9)
            found, weights = (
                found + self.tilt * centred.T * shares @ centred,
                jnp.maximum(weights + self.tilt * (weights - shares), 0),
            )
        bent = jnp.sum((bends * weights[:, None, None])[..., None] * self.features[:, None], axis=2)
        return found + jnp.tensordot(self.features, bent, ((0, 1), (0, 1)))

    def mode(self) -> Vector:
        frozen = _Effects(self.likelihood, *stop_gradient(self[1:]))

        def step(state: Any) -> Any:
            count, effects, _ = state
            gradient = jax.grad(frozen.energy)(effects)
            direction = inverse_and_log_determinant(frozen.hessian(effects))[0] @ gradient
            tried = effects - _STEP_SIZES[:, None] * direction
            best = jnp.argmin(jnp.nan_to_num(jax.vmap(frozen.energy)(tried), nan=jnp.inf))
            # Near the mode the energies differ by less than their rounding, and the full step is right.
            decrement = gradient @ direction
            return count + 1, tried[jnp.where(decrement < 0.01, 0, best)], decrement

        dtype = self.features.dtype
        tolerance = 0.02 if dtype == jnp.float32 else 1e-12
        first = 0, jnp.zeros(self.features.shape[-1], dtype), jnp.asarray(jnp.inf, dtype)
        return jax.lax.while_loop(lambda s: (s[0] < _MAX_NEWTON_STEPS) & (s[2] > tolerance), step, first)[1]

    def compressed(self) -> "_Effects":
        """The same evidence, and the same gradient, from no more effects than the rows have outputs."""
        rows, outputs, count = self.features.shape
        if count <= 1.5 * rows * outputs:
            return self
        basis = sequential_vmap(lambda flat: jnp.linalg.qr(flat.T)[0])(stop_gradient(self.features.reshape(-1, count)))
        return self._replace(features=self.features @ basis)


def _normal_energy(prior: FeaturePrior, effects: _Effects) -> Scalar:
    """Exact: a multivariate normal, or with a level of noise for each group a multivariate Student t."""
    rows, count = effects.rows, effects.rows.weights.sum()
    log_scale = effects.likelihood.log_scale(effects.own) + jnp.log(rows.column)
    whiten = jnp.sqrt(rows.weights) * jnp.exp(-log_scale)
    features, residual = effects.features[:, 0] * whiten[:, None], (rows.y - effects.mean[:, 0]) * whiten
    hessian = features.T @ features + jnp.eye(features.shape[1], dtype=features.dtype)
    inverse, logarithm = inverse_and_log_determinant(hessian)
    mode = stop_gradient(inverse @ (residual @ features))
    squares = jnp.sum((residual - features @ mode) ** 2) + mode @ mode
    value = (
        rows.weights @ log_scale + (log_determinant(hessian, inverse, logarithm) + count * math.log(2 * math.pi)) / 2
    )
    if "log_scale" not in effects.own:
        return value + squares / 2
    return (
        value
        + (prior.freedom + count) / 2 * jnp.log1p(squares / prior.freedom)
        - log_rising(count / 2, prior.freedom / 2)
    )


def free_energy(prior: FeaturePrior, rows: Episode) -> Scalar:
    """−ln of the rows' evidence: exact for normal noise, and otherwise Laplace's, with implicit gradients."""
    effects = _Effects.of(prior, rows).compressed()
    if prior.likelihood.is_normal:
        return _normal_energy(prior, effects)
    laplace = lambda each: laplace_energy(each.energy, each.hessian, each.mode())
    if "log_scale" not in prior.own:
        return laplace(effects)
    nodes, log_weights = normal_nodes(3)
    energies = jax.vmap(lambda level: laplace(effects.at_level(level)))(nodes * jnp.exp(prior.log_level))
    return -jax.nn.logsumexp(log_weights - energies)


class Forecast(NamedTuple):
    log_evidence: Any
    """Of the rows that were seen."""
    losses: Any
    residuals: Any
    """Minus the slope of each row's loss in its first output, at the predicted outputs."""


def _smoothed_losses(likelihood: Likelihood, new: _Effects, mean: Any, variance: Any) -> Vector:
    """Of rows whose outputs are normal."""
    if likelihood.is_normal:
        noise = likelihood.moments(new.own, mean[:, 0], new.rows.column)[1] + variance[:, 0]
        return ((new.rows.y - mean[:, 0]) ** 2 / noise + jnp.log(2 * math.pi * noise)) / 2
    if likelihood.output_shape:  # the probit approximation
        return new.losses(mean * jax.lax.rsqrt(1 + math.pi / 8 * variance))
    nodes, log_weights = normal_nodes(15)
    losses = jax.vmap(lambda node: new.losses(mean + node * jnp.sqrt(variance)))(nodes)
    return -jax.nn.logsumexp(log_weights[:, None] - losses, axis=0)


def forecast(prior: FeaturePrior, seen: Episode, scored: Episode, tilt: Any = None) -> Forecast:
    """What a new group's posterior, under a tilt of this weight, makes of its other rows."""
    old, new = _Effects.of(prior, seen)._replace(tilt=tilt), _Effects.of(prior, scored)
    nodes, log_weights = normal_nodes(1 if "log_scale" not in prior.own else 9 if prior.likelihood.is_normal else 3)
    levels = nodes * jnp.exp(prior.log_level)
    if prior.likelihood.is_normal and "log_scale" in prior.own:
        levels = nodes * jax.lax.rsqrt(2 * prior.freedom - 2) * 1.2
        log_weights = jax.nn.log_softmax(
            log_weights + nodes**2 / 2 - prior.freedom * (levels + jnp.exp(-2 * levels) / 2)
        )

    def at_level(level: Scalar) -> Forecast:
        before, after = old.at_level(level), new.at_level(level)
        inverse, logarithm = inverse_and_log_determinant(before.hessian(mode := before.mode()))
        mean, variance = after.mean + after.features @ mode, jnp.sum(after.features @ inverse * after.features, -1)
        losses = lambda mean: _smoothed_losses(prior.likelihood, after, mean, variance)
        values, slopes = jax.jvp(losses, (mean,), (jnp.zeros_like(mean).at[:, 0].set(1),))
        return Forecast(-before.energy(mode) - logarithm / 2, values, -slopes)

    found = jax.vmap(at_level)(levels)
    log_shares = jax.nn.log_softmax(joint := log_weights + found.log_evidence)
    losses = -jax.nn.logsumexp(log_shares[:, None] - found.losses, axis=0)
    return Forecast(jax.nn.logsumexp(joint), losses, jnp.exp(log_shares) @ found.residuals)
