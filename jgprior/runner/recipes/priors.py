"""The priors that a config can name. Each says what a strength of 1 means."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp

from jgprior import priors
from jgprior._core.types import Batch, Scalar
from jgprior.errors import InputError
from jgprior.estimators.fits.defaults import LAYER_RATE
from jgprior.estimators.fits.general import ridge
from jgprior.estimators.fits.general import shared_scale as shared_scale
from jgprior.models import Model, Simulator
from jgprior.models.simulators import gap_under
from jgprior.regularizers import InputGradient, JensenGap, LossVariance
from jgprior.regularizers._grouping import Groups

Spare = tuple[str, ...]


def none(base: priors.Prior) -> priors.Prior:
    return base


def _normal(base: Any, name: str) -> priors.Normal:
    if not isinstance(base, priors.Normal):
        raise InputError(f"The prior {name} needs the normal base, not a prior file. Use none or jensen_gap.")
    return base


def l2(base: Any, strength: Scalar, spare: Spare) -> priors.Prior:
    """Adds `strength` to the precision of every parameter."""
    return ridge(_normal(base, "l2"), strength, spare)


def l1(base: priors.Prior, strength: Scalar, spare: Spare) -> priors.Prior:
    """The penalty strength·Σ|θ|."""
    return priors.Tilted(base, priors.L1(), strength, spare=spare)


def layer_scales(base: Any, strength: Scalar, spare: Spare) -> priors.Prior:
    """In place of the base: each array's scale is learned. 1 is the estimators' prior; more favours small scales."""
    if spare:
        raise InputError("The prior layer_scales gives every array its own scale, so it spares none. Remove `spare`.")
    return priors.LayerScales(_normal(base, "layer_scales").loc, rate=LAYER_RATE / strength)


def multivariate_normal(base: Any, strength: Scalar, precision: list[list[float]]) -> priors.Prior:
    """Adds strength·precision, a matrix over the flattened θ, to the base's precision."""
    scale, matrix = _normal(base, "multivariate_normal").flat_parameters()[1], jnp.asarray(precision, float)
    if matrix.shape != 2 * scale.shape:
        raise InputError(f"prior.args.precision must have shape {2 * scale.shape}, but has {matrix.shape}.")
    return priors.MultivariateNormal(base.loc, precision=jnp.diag(scale**-2) + strength * matrix)


def _rows(reference: Batch | Simulator, weights: Any) -> tuple[Batch, Any]:
    return reference.population() if isinstance(reference, Simulator) else (reference, weights)


def cov_yx(
    base: Any, reference: Any, weights: Any, n: Any, lam: Scalar, strength: Scalar, spare: Spare
) -> priors.Prior:
    """1 is the precision n·λ²/4·Cov(yx)."""
    rows, weights = _rows(reference, weights)
    return priors.cov_yx(_normal(base, "cov_yx"), rows, strength * n * lam**2 / 4, weights=weights, spare=spare)


def g_prior(base: Any, reference: Any, weights: Any, strength: Scalar, spare: Spare) -> priors.Prior:
    """1 is the precision E[xxᵀ]: at unit noise, Zellner's g = n."""
    rows, weights = _rows(reference, weights)
    return priors.g_prior(_normal(base, "g_prior"), rows[0], strength, weights=weights, spare=spare)


def variance(
    base: priors.Prior,
    model: Model,
    reference: Any,
    weights: Any,
    n: Any,
    lam: Scalar,
    strength: Scalar,
    spare: Spare,
    groups: Groups | None,
) -> priors.Prior:
    """1 is the penalty n·λ²/2·Var ℓ."""
    rows, weights = _rows(reference, weights)
    penalty = LossVariance(model.loss, rows, weights=weights, **_across(groups))
    return priors.Tilted(base, penalty, strength * n * lam**2 / 2, spare=spare)


def _across(groups: Groups | None) -> dict[str, Any]:
    return {} if groups is None else {"groups": groups.ids, "num_groups": groups.count}


def jensen_gap(
    base: priors.Prior,
    model: Model,
    reference: Any,
    weights: Any,
    n: Any,
    lam: Scalar,
    strength: Scalar,
    spare: Spare,
    groups: Groups | None,
) -> priors.Prior:
    """1 is the penalty n·J."""
    if groups is None:
        gap = gap_under(reference, model.loss, lam, weights)
    else:
        gap = JensenGap(model.loss, reference, lam, weights=weights, **_across(groups))
    tilted = priors.Tilted(base, gap, abs(strength) * n, spare=spare)
    # `Tilted` refuses a negative strength, which is no prior; a config allows one only as an objective.
    return eqx.tree_at(lambda each: each.strength, tilted, jnp.copysign(tilted.strength, strength))


def input_gradient(
    base: priors.Prior, model: Model, reference: Any, weights: Any, n: Any, lam: Scalar, strength: Scalar, spare: Spare
) -> priors.Prior:
    """1 is the penalty n·λ²/2·mean ‖∇ₓℓ‖²: the Jensen gap of the linearised loss, if the inputs are white."""
    rows, weights = _rows(reference, weights)
    return priors.Tilted(base, InputGradient(model.loss, rows, weights=weights), strength * n * lam**2 / 2, spare=spare)
