"""The posterior of a linear model with normal noise of unknown size: exact but for a grid in ln σ."""

import math
from typing import NamedTuple

import numpy as np

from jgprior.inference.linear import LinearRows, Site
from jgprior.priors.gaussians import Gaussians, lower_root

_GRID = np.linspace(0, 1, 48)
_LEAST_LOG_SCALE = -14.0
"""Below this, the residuals of a standardised target are rounding."""


class Sums(NamedTuple):
    """All that the likelihood needs of the rows."""

    gram: np.ndarray
    """Of [1, x, y], each row divided by its noise."""
    weight: float
    log_noise: float

    @classmethod
    def of(cls, rows: LinearRows) -> "Sums":
        gram = np.zeros((rows.x.shape[1] + 2,) * 2)
        for part in (rows.take(slice(start, start + 2**14)) for start in range(0, len(rows.x), 2**14)):
            table = np.column_stack([np.ones(len(part.x)), part.x, part.y - part.offset[:, 0]])
            gram += table.T * (part.weights * np.exp(-2 * part.log_noise)) @ table
        return cls(gram, float(rows.weights.sum()), float(rows.weights @ rows.log_noise))

    def site_at(self, theta: np.ndarray) -> Site:
        """With Fisher's curvature, in which the coefficients and the noise do not interact."""
        places, scaled = np.r_[0, 2 : len(theta)], self.gram * math.exp(-2 * theta[1])
        error = np.append(theta[places], -1)
        gradient, hessian = np.zeros(len(theta)), np.zeros((len(theta),) * 2)
        gradient[places], gradient[1] = (scaled @ error)[:-1], self.weight - error @ scaled @ error
        hessian[np.ix_(places, places)], hessian[1, 1] = scaled[:-1, :-1], 2 * self.weight
        return Site.at(theta, gradient, hessian)


def conjugate(sums: Sums, prior: Gaussians, lam: float = 1.0) -> Gaussians:
    """Under each Gaussian over (bias, ln σ, weights), the posterior's mean and covariance, weighted by its evidence."""
    count, size = prior.means.shape
    places, gram, weight = np.r_[0, 2:size], lam * sums.gram, lam * sums.weight
    # With ln σ first, the prior is: ln σ = centre + spread·t, and coefficients = mean + slope·t + root·noise.
    lower = lower_root(prior.roots[:, np.r_[1, places]])
    centre, spread, root = prior.means[:, 1:2], lower[:, 0, :1], lower[:, 1:, 1:]
    lines = np.stack(
        [np.column_stack([prior.means[:, places], -np.ones(count)]), np.pad(lower[:, 1:, 0], ((0, 0), (0, 1)))], 1
    )
    values, vectors = np.linalg.eigh(root.mT @ gram[:-1, :-1] @ root)
    is_seen = values > 1e-13 * values[:, -1:]
    values, root = np.where(is_seen, values, 0)[:, None], root @ vectors
    pulls, squares = -(lines @ gram)[..., :-1] @ root * is_seen[:, None], lines @ gram @ lines.mT

    low, high = np.maximum(-12, (_LEAST_LOG_SCALE - centre) / spread), np.minimum(60, (12 - centre) / spread)
    for _ in range(3):  # each grid spans what had any weight in the one before
        t = low + (high - low) * _GRID
        powers, variance = np.stack([np.ones_like(t), t], -1), np.exp(2 * (centre + spread * t))[..., None]
        pull = powers @ pulls
        left = np.maximum(np.sum(powers @ squares * powers, -1) - np.sum(pull**2 / (values + variance), -1), 0)
        energy = (
            t**2 + left / variance[..., 0] + np.log1p(values / variance).sum(-1) + weight * np.log(variance[..., 0])
        )
        shares, step = np.exp((energy.min(1, keepdims=True) - energy) / 2), (high - low) * _GRID[1]
        ends = np.where(shares > 1e-7, t, np.nan)
        low, high = np.fmax(np.nanmin(ends, 1, keepdims=True) - step, low), np.nanmax(ends, 1, keepdims=True) + step
    constant = lam * sums.log_noise + (weight + 1) * math.log(2 * math.pi) / 2
    log_evidence = np.log(shares.sum(1) * step[:, 0]) - energy.min(1) / 2 - constant
    shares /= shares.sum(1, keepdims=True)
    coefficients = (powers @ lines)[..., :-1] + (pull / (values + variance)) @ root.mT
    nodes = np.insert(coefficients, 1, centre + spread * t, axis=-1)
    means = np.einsum("cg,cgd->cd", shares, nodes)
    within = np.insert(
        root * np.einsum("cg,cgd->cd", shares, variance / (values + variance))[:, None] ** 0.5, 1, 0, axis=1
    )
    between = ((nodes - means[:, None]) * shares[..., None] ** 0.5).mT
    return Gaussians(
        prior.log_weights + log_evidence, means, lower_root(np.concatenate([within, between], -1)), prior.like
    )
