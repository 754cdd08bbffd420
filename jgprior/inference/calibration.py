"""Draws whose spread is the estimate's sampling error, whether or not the model is right.

Across the draws, regress on θ the energy's gradient, the prior's gradient and each unit's loss. The slopes are the
precision A, the prior's share P of it, and the unit's score gᵤ. For exact draws, A⁻¹ is their covariance, and −A⁻¹gᵤ is
the unit's influence on their mean. No Hessian is needed, so a loss may have kinks. The calibrated covariance is

    A⁻¹·(t²·G + P)·A⁻¹,        G = Σ δᵤδᵤᵀ, centred,        δᵤ = gᵤ/(1 − hᵤ)

hᵤ is the unit's leverage: the curvature of its loss along gᵤ, by Stein's identity. t is Student's quantile over the
normal's, for a 90% interval. See Giordano and Broderick (2023), The Bayesian infinitesimal jackknife for variance.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jgprior._core.compiling import quick_jit
from jgprior._core.trees import count_parameters, count_samples, flatten_samples, ravel, take_sample, unflatten_samples
from jgprior._core.types import Scalar, Theta, Thetas, Vector
from jgprior.errors import InputError
from jgprior.inference.curvature import Matrix
from jgprior.inference.energy import Energy
from jgprior.inference.laplace import MAX_FULL_COVARIANCE
from jgprior.inference.method import Checked
from jgprior.inference.posterior import Posterior
from jgprior.inference.widening import LEAST_UNITS, student_factor

_BLOCK = 50
"""Draws in a row. The differences between blocks give the Monte Carlo noise."""
_READ_DRAWS, _READ_DRAWS_A_PARAMETER = 1000, 40
_LEAST_DRAWS, _LEAST_DRAWS_A_PARAMETER = 200, 10
_MOST_NOISE = 0.25
_MOST_LEVERAGE = 0.8


class Calibrated(Checked):
    thetas: Thetas
    """The given draws, stretched about their mean."""
    ratio: Theta
    """Each parameter's calibrated sd, over that of the given draws."""
    lam: Scalar
    """The λ at which the posterior is as wide as it should be, on average over what the data inform."""
    noise_share: Scalar
    """The Monte Carlo noise that was subtracted, as a share of the variance before that."""
    leverage: Scalar
    """The greatest of any unit."""
    num_units: Scalar

    def failure(self) -> str | None:
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(eqx.filter(self.ratio, eqx.is_inexact_array))):
            return None
        return (
            "Calibration met a NaN. The draws must vary in every parameter, which modes do not, and the loss and the "
            "prior must be finite at each."
        )

    def problems(self) -> list[str]:
        problems, size, count = [], count_parameters(self.ratio), count_samples(self.thetas)
        wanted = max(_LEAST_DRAWS, _LEAST_DRAWS_A_PARAMETER * size)
        if count < wanted or self.noise_share > _MOST_NOISE:
            problems.append(
                f"{count} draws are too few to calibrate {size} parameters: {self.noise_share:.0%} of the variance was "
                f"Monte Carlo noise. Draw at least {max(wanted, 4 * count)}, and check that the chains mix."
            )
        if self.num_units < max(LEAST_UNITS, 2 * size):
            problems.append(
                f"{self.num_units:g} units are too few to show the sampling error of {size} parameters, so the "
                "calibrated draws may be too narrow. Use more rows or groups, or keep the posterior's own draws."
            )
        elif self.leverage >= _MOST_LEVERAGE:
            problems.append(
                "One unit nearly decides some direction of θ, and one is too few to show its sampling error. Merge "
                "rare categories, or keep the posterior's own draws for them."
            )
        return problems


class _Units(NamedTuple):
    codes: Int[Array, "n"] | None
    """None if each row is a unit."""
    counts: Float[Array, "units"]
    """How many times each one counts. A row of weight k is k units."""

    @classmethod
    def of(cls, posterior: Posterior, codes: Any, num_groups: int) -> "_Units":
        weights = posterior.rows.weights
        if codes is None and (weights is None or weights.ndim == 1):
            return cls(None, jnp.ones(posterior.rows.count) if weights is None else weights)
        count = posterior.rows.count
        codes, totals = jnp.arange(count) if codes is None else codes, jnp.ones(count) if weights is None else weights
        has_rows = jax.ops.segment_sum(totals.reshape(count, -1).sum(1), codes, num_groups or count) > 0
        return cls(codes, 1.0 * has_rows)

    def totals(self, posterior: Posterior, losses: Any) -> Float[Array, "units"]:
        """Each unit's share of the energy."""
        if self.codes is not None:
            weighted = losses if posterior.rows.weights is None else losses * posterior.rows.weights
            losses = jax.ops.segment_sum(weighted.reshape(len(losses), -1).sum(1), self.codes, len(self.counts))
        return jnp.where(self.counts > 0, posterior.lam / posterior.temperature * losses, 0)


def _positive_power(matrix: Matrix, power: float) -> Matrix:
    """Of its symmetric part, with any negative eigenvalue taken as zero."""
    values, vectors = jnp.linalg.eigh((matrix + matrix.T) / 2)
    return vectors * jnp.maximum(values, 0) ** power @ vectors.T


def _whitening(offsets: Float[Array, "draws d"]) -> tuple[Matrix, Matrix]:
    """L and its inverse, with L·Lᵀ the draws' covariance. QR keeps narrow directions beside wide ones."""
    lower = jnp.linalg.qr(offsets, mode="r").T / len(offsets) ** 0.5
    return lower, jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)


def _inverse_root(precision: Matrix) -> Matrix:
    """Of A. Draws that suit the energy give it a trace of d. If not, as where a loss has jumps, they stand for it."""
    root, mean = _positive_power(precision, -0.5), jnp.diag(precision).mean()
    return jnp.where(jnp.isfinite(root).all() & (mean > 0.5), root, jnp.eye(len(root), dtype=root.dtype))


@quick_jit(precise=True)
def _calibrate(posterior: Posterior, thetas: Thetas, codes: Any, num_groups: int) -> Calibrated:
    draws, like, units = flatten_samples(thetas), take_sample(thetas, 0), _Units.of(posterior, codes, num_groups)
    (total, size), unravel = draws.shape, ravel(like)[1]
    block = min(_BLOCK, total // 2)
    count = min(total, max(_READ_DRAWS, _READ_DRAWS_A_PARAMETER * size)) // block * block
    read = draws[np.arange(count) * total // count]
    lower, inverse = _whitening(read - read.mean(0))
    blocks = read.reshape(-1, block, size), ((read - read.mean(0)) @ inverse.T).reshape(-1, block, size)

    def energies(flat: Vector) -> Any:
        return units.totals(posterior, posterior.rows.losses(posterior.loss_fn, unravel(flat))).astype(flat.dtype)

    at_centre = energies(read[0])  # differences from these keep their digits

    def add_slopes(sums: Any, block: Any) -> Any:
        def of_draw(flat: Vector) -> Any:
            values, pull_back = jax.vjp(energies, flat)
            of_prior = jax.grad(lambda flat: -posterior.prior.log_prob(unravel(flat)) / posterior.temperature)(flat)
            return values - at_centre, pull_back(units.counts.astype(flat.dtype))[0] @ lower, of_prior @ lower

        (values, *gradients), z = jax.vmap(of_draw)(block[0]), block[1]
        new = values.sum(0), *(z.T @ each for each in (values, *gradients))
        return jax.tree.map(lambda old, new: old + new / count, sums, new), None

    square = jnp.zeros_like(lower)
    zeros = jnp.zeros_like(at_centre), jnp.zeros((size, len(at_centre)), draws.dtype), square, square
    (means, scores, of_rows, of_prior), _ = jax.lax.scan(add_slopes, zeros, blocks)
    root = _inverse_root(of_rows + of_prior)
    steps = root @ (root @ scores)
    lengths = jnp.sum(scores * steps, axis=0) + jnp.finfo(draws.dtype).tiny ** 0.5

    def add_curvatures(sums: Any, block: Any) -> Any:
        z = block[1]
        residuals = jax.vmap(energies)(block[0]) - at_centre - means - z @ scores
        errors = z.T @ residuals / count
        curvatures = jnp.sum((z @ steps) ** 2 * residuals, axis=0) / count
        return (sums[0] + curvatures, sums[1] + (errors * units.counts.astype(z.dtype)) @ errors.T), None

    (curvatures, noise), _ = jax.lax.scan(add_curvatures, (zeros[0], square), blocks)
    leverages = jnp.clip(curvatures / lengths, 0, _MOST_LEVERAGE)
    counts = units.counts.astype(draws.dtype)
    num_units, left_out = counts.sum(), scores / (1 - leverages)
    left_out -= (left_out @ counts / num_units)[:, None]

    # From here on, A is the identity.
    whole = root @ (left_out * counts) @ left_out.T @ root * (num_units - 1) / num_units
    noise, of_prior = root @ noise @ root, root @ of_prior @ root
    variation = _positive_power(whole - noise, 1)
    of_prior = _positive_power(of_prior + 0 * variation, 1)  # one LAPACK call at a time; see `elimination`
    covariance = root @ (student_factor(num_units - 1) ** 2 * variation + of_prior) @ root

    centre = draws.mean(0)
    own, own_inverse = _whitening(draws - centre + 0 * covariance[0, 0])
    change = own_inverse @ lower
    stretch = own @ _positive_power(change @ covariance @ change.T, 0.5) @ own_inverse
    stretched = centre + (draws - centre) @ stretch.T
    informed = jnp.maximum(size - jnp.trace(of_prior), 0)
    return Calibrated(
        thetas=unflatten_samples(stretched, like),
        ratio=unravel(stretched.std(0) / draws.std(0)),
        lam=posterior.lam * informed / jnp.trace(variation),
        noise_share=jnp.trace(noise) / jnp.trace(whole + of_prior),
        leverage=jnp.max(leverages, where=counts > 0, initial=0),
        num_units=num_units,
    )


def calibration(posterior: Posterior, thetas: Thetas, groups: Any) -> Calibrated:
    """`calibrate`, with its problems left to be read."""
    count, num_rows = count_samples(thetas), posterior.rows.count
    size = count_parameters(thetas) // count
    Energy(posterior, None)  # refuses a stream
    if size > MAX_FULL_COVARIANCE:
        raise InputError(f"Calibration is limited to {MAX_FULL_COVARIANCE} parameters, not {size}. Freeze some.")
    if count < 2 * (size + 1):
        raise InputError(f"{count} draws are too few to calibrate {size} parameters. Draw at least {10 * size + 200}.")
    if groups is None:
        return _calibrate(posterior, thetas, None, 0)
    if np.shape(groups) != (num_rows,):
        raise InputError(f"`groups` needs one label for each of {num_rows} rows, but has shape {np.shape(groups)}.")
    labels, codes = np.unique(np.asarray(groups), return_inverse=True)
    if len(labels) < 2:
        raise InputError("One group is too few to show any sampling error. Give at least two, or leave `groups` out.")
    return _calibrate(posterior, thetas, codes, len(labels))


def calibrate(posterior: Posterior, thetas: Thetas, groups: Any = None) -> Calibrated:
    """Draws whose spread is the estimate's sampling error, whether or not the model is right. It needs no refit.

    The result has `.thetas`, each parameter's `.ratio` of sds, and `.lam`. A direction that only the prior informs
    keeps the prior's width. It does not mend a biased estimate. It warns if the draws or the units are too few.

    Args:
        thetas: Draws from this posterior, or from any approximation of it, in the order in which they were made.
        groups: A label for each row, if groups and not rows were sampled independently. It cannot be traced.

    >>> from jgprior.priors import Flat
    >>> y = 3 * jnp.tile(jnp.array([-1.0, 1.0]), 200)  # three times the noise that this loss takes
    >>> thetas = jax.random.normal(jax.random.key(0), (1000,)) / 20
    >>> round(float(calibrate(Posterior(lambda theta, y: (y - theta) ** 2 / 2, Flat(), y), thetas).lam), 2)
    0.11
    """
    return calibration(posterior, thetas, groups).reported()
