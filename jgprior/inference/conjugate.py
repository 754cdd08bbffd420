"""The posterior of a linear model with normal noise of unknown size: exact but for a grid in ln σ.

    y ~ N(X·β, σ²),        ln σ = centre + noise_sd·t,        β = mean + slope·t + root·e,        t and e ~ N(0, I)

Any Gaussian prior over (β, ln σ) has that form. Rotate e so that rootᵀXᵀX·root is diagonal, with the entries d. At each
t, let r = y − X·(mean + slope·t) and p = rootᵀXᵀr. Then e is integrated out in closed form:

    e | t, y ~ N(p/(d + σ²), σ²/(d + σ²))
    −2·ln p(t, y) = t² + (‖r‖² − Σ p²/(d + σ²))/σ² + Σ ln(1 + d/σ²) + n·ln σ² + (n + 1)·ln 2π

t is summed over a grid. See Bishop, Pattern Recognition and Machine Learning, sections 3.3 and 3.5.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.inference.linear import Site
from jgprior.models.table import Table, or_zero
from jgprior.priors.gaussians import Gaussians, lower_root

_GRID = np.linspace(0, 1, 48)
_REFINEMENTS = 3
_NEGLIGIBLE = 1e-7
_ROWS_AT_ONCE = 2**14
_LEAST_LOG_SCALE = -14.0
"""Below this, the residuals of a standardised target are rounding."""


class Sums(NamedTuple):
    """All that the likelihood needs of the rows."""

    gram: np.ndarray
    """Of [1, x, y], each row divided by its noise."""
    weight: float
    log_noise: float

    @classmethod
    def of(cls, rows: Table) -> "Sums":
        gram = np.zeros((rows.x.shape[1] + 2,) * 2)
        for start in range(0, len(rows.x), _ROWS_AT_ONCE):
            block = rows.take(slice(start, start + _ROWS_AT_ONCE)).for_normal_noise()
            columns = np.column_stack([np.ones(block.num_rows), block.x, block.y])
            gram += columns.T * (block.weights / block.column**2) @ columns
        log_noise = np.log(rows.column) + or_zero(rows.log_noise)
        return cls(gram, float(rows.weights.sum()), float(rows.weights @ log_noise))

    def site_at(self, theta: np.ndarray) -> Site:
        """With Fisher's curvature, in which the coefficients and the noise do not interact."""
        indices = np.r_[0, 2 : len(theta)]
        scaled = self.gram * math.exp(-2 * theta[1])
        to_residuals = np.append(theta[indices], -1)
        gradient = np.zeros(len(theta))
        gradient[indices] = (scaled @ to_residuals)[:-1]
        gradient[1] = self.weight - to_residuals @ scaled @ to_residuals
        hessian = np.zeros((len(theta), len(theta)))
        hessian[np.ix_(indices, indices)] = scaled[:-1, :-1]
        hessian[1, 1] = 2 * self.weight
        return Site.at(theta, gradient, hessian)


class _Given(NamedTuple):
    """What holds at each t of a grid."""

    log_scales: Float[np.ndarray, "components nodes"]
    coefficients: Float[np.ndarray, "components nodes coefficients"]
    """The mean of β."""
    variances: Float[np.ndarray, "components nodes coefficients"]
    """Of e."""
    energies: Float[np.ndarray, "components nodes"]
    """−2·ln p(t, y), less its constant."""


class _Rotated(NamedTuple):
    """The prior and the rows. An axis of 2 holds the constant and the slope of something that is linear in t."""

    centre: Float[np.ndarray, "components 1"]
    noise_sd: Float[np.ndarray, "components 1"]
    prior_means: Float[np.ndarray, "components 2 coefficients"]
    root: Float[np.ndarray, "components coefficients coefficients"]
    diagonal: Float[np.ndarray, "components 1 coefficients"]
    projections: Float[np.ndarray, "components 2 coefficients"]
    residual_gram: Float[np.ndarray, "components 2 2"]
    weight: float

    @classmethod
    def of(cls, prior: Gaussians, gram: np.ndarray, weight: float) -> "_Rotated":
        indices = np.r_[0, 2 : prior.means.shape[1]]
        lower = lower_root(prior.roots[:, np.r_[1, indices]])  # with ln σ first
        prior_means = np.stack([prior.means[:, indices], lower[:, 1:, 0]], axis=1)
        root = lower[:, 1:, 1:]
        diagonal, rotation = np.linalg.eigh(root.mT @ gram[:-1, :-1] @ root)
        is_seen = (diagonal > 1e-13 * diagonal[:, -1:])[:, None]
        root = root @ rotation

        to_residuals = np.pad(-prior_means, ((0, 0), (0, 0), (0, 1)))  # times [X, y]
        to_residuals[:, 0, -1] = 1
        products = to_residuals @ gram
        return cls(
            centre=prior.means[:, 1:2],
            noise_sd=lower[:, 0, :1],
            prior_means=prior_means,
            root=root,
            diagonal=diagonal[:, None] * is_seen,
            projections=products[..., :-1] @ root * is_seen,
            residual_gram=products @ to_residuals.mT,
            weight=weight,
        )

    def given(self, t: Float[np.ndarray, "components nodes"]) -> _Given:
        one_and_t = np.stack([np.ones_like(t), t], axis=-1)
        log_scales = self.centre + self.noise_sd * t
        noise = np.exp(2 * log_scales)[..., None]
        projections = one_and_t @ self.projections
        effects = projections / (self.diagonal + noise)
        squares = np.sum(one_and_t @ self.residual_gram * one_and_t, axis=-1)
        unexplained = np.maximum(squares - np.sum(projections * effects, axis=-1), 0)
        log_determinants = np.log1p(self.diagonal / noise).sum(-1) + 2 * self.weight * log_scales
        return _Given(
            log_scales=log_scales,
            coefficients=one_and_t @ self.prior_means + effects @ self.root.mT,
            variances=noise / (self.diagonal + noise),
            energies=t**2 + unexplained / noise[..., 0] + log_determinants,
        )


def _densities(energies: np.ndarray) -> np.ndarray:
    """As shares of each component's greatest."""
    return np.exp((energies.min(1, keepdims=True) - energies) / 2)


def _grid(rotated: _Rotated) -> Float[np.ndarray, "components nodes"]:
    """Of t. Each one spans what had any weight in the one before."""
    low = np.maximum(-12, (_LEAST_LOG_SCALE - rotated.centre) / rotated.noise_sd)
    high = np.minimum(60, (12 - rotated.centre) / rotated.noise_sd)
    for _ in range(_REFINEMENTS - 1):
        t = low + (high - low) * _GRID
        step = (high - low) * _GRID[1]
        weighty = np.where(_densities(rotated.given(t).energies) > _NEGLIGIBLE, t, np.nan)
        low = np.fmax(np.nanmin(weighty, 1, keepdims=True) - step, low)
        high = np.nanmax(weighty, 1, keepdims=True) + step
    return low + (high - low) * _GRID


def conjugate(sums: Sums, prior: Gaussians, lam: float = 1.0) -> Gaussians:
    """Under each Gaussian over (bias, ln σ, weights), the posterior's mean and covariance, weighted by its evidence."""
    rotated = _Rotated.of(prior, lam * sums.gram, lam * sums.weight)
    t = _grid(rotated)
    given = rotated.given(t)
    densities = _densities(given.energies)
    constant = lam * sums.log_noise + (rotated.weight + 1) * math.log(2 * math.pi) / 2
    log_evidence = np.log(densities.sum(1) * (t[:, 1] - t[:, 0])) - given.energies.min(1) / 2 - constant

    shares = (densities / densities.sum(1, keepdims=True))[..., None]
    thetas = np.insert(given.coefficients, 1, given.log_scales, axis=-1)
    means = np.sum(shares * thetas, axis=1)
    within = rotated.root * np.sqrt(np.sum(shares * given.variances, axis=1, keepdims=True))
    between = ((thetas - means[:, None]) * np.sqrt(shares)).mT
    columns = np.concatenate([np.insert(within, 1, 0, axis=1), between], axis=-1)
    return Gaussians(prior.log_weights + log_evidence, means, lower_root(columns), prior.like)
