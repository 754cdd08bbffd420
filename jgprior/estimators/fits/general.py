"""A table under any `Method`: where one is asked for, or the model is too large or not linear."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior import _defaults, priors
from jgprior._core.trees import count_parameters, count_samples, flatten, named_parameters, ravel, take_sample
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior.data.dataset import Dataset
from jgprior.errors import FitError
from jgprior.estimators.fits import defaults
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.inference import MAP, NUTS, VI, Laplace, Posterior
from jgprior.inference.curvature import Spectrum, quadratic_model
from jgprior.inference.energy import Energy
from jgprior.inference.geometry import MAX_DENSE
from jgprior.inference.laplace import MAX_FULL_COVARIANCE
from jgprior.inference.linear import Design, site_at
from jgprior.inference.map import suited
from jgprior.inference.selection import score_candidates
from jgprior.models.layout import linear_like
from jgprior.models.table import Table
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.tilted import has_kinks, spared_entries


def ridge(base: priors.Normal, strength: Any, spare: Any) -> priors.Normal:
    precision = base.flat_parameters()[1] ** -2 + strength * ~spared_entries(base.loc, spare)
    return priors.Normal(base.loc, ravel(base.loc)[1](precision**-0.5))


def shared_scale(base: priors.Prior, init: Theta, strength: Any, spare: Any) -> priors.Prior:
    """Normal weights with one unknown scale, integrated out: a Student t of 2 degrees and scale 0.2/√strength."""
    is_weight, precision = ~spared_entries(init, spare), strength / (2 * defaults.SHARED_SCALE**2)
    # A tilt sees the spared entries at the base's centre, which would add to the radius.
    return priors.Tilted(base, eqx.Partial(_log_radius, precision, is_weight), (2 + is_weight.sum()) / 2, spare=spare)


def _log_radius(precision: Scalar, is_weight: Any, theta: Theta) -> Scalar:
    return jnp.log1p(precision * jnp.sum(flatten(theta) ** 2, where=is_weight))


def thinned(thetas: Thetas, limit: int) -> Thetas:
    count = count_samples(thetas)
    return thetas if count <= limit else take_sample(jax.device_get(thetas), np.arange(limit) * count // limit)


@eqx.filter_jit
def _root_at(posterior: Posterior, theta: Theta) -> Any:
    return Spectrum.of(quadratic_model(lambda z: Energy(posterior, theta)(z), flatten(theta))[2]).inverse_root()


def with_thetas(unfitted: Fitted, thetas: Thetas, rows: Table, at_mode: Posterior | None = None) -> Fitted:
    """Modes get Laplace's covariance for their coefficients, if the posterior that they are modes of is given."""
    fitted = dataclasses.replace(unfitted, thetas=jax.device_get(named_parameters(thetas)))
    if not (fitted.is_linear and fitted.model.intercept) or count_parameters(take_sample(thetas, 0)) > MAX_DENSE:
        return fitted
    centre = fitted.coefficients.mean
    if at_mode is not None and not has_kinks(at_mode.prior):
        root = np.asarray(_root_at(at_mode, take_sample(thetas, count_samples(thetas) // 2)), float)
        like = linear_like(fitted.likelihood, rows.x.shape[1])
        fitted = dataclasses.replace(fitted, gaussians=Gaussians(np.zeros(1), centre[None], root[None], like))
    return dataclasses.replace(fitted, site=site_at(Design.of(fitted.likelihood, rows), centre))


def _default_prior(model: Any, rows: Table, is_wide: bool) -> tuple[priors.Normal, Any]:
    """The normal base, and the prior on it."""
    start, dispersion = model.init(), model.likelihood.parameters()
    start["bias"] += np.average(model.likelihood.link(rows.y, rows.column), weights=rows.weights)
    scale = (
        defaults.WIDE_SCALE
        if is_wide
        else defaults.CLASSIFIER_SCALE
        if model.likelihood.has_classes
        else defaults.INTERCEPT_SCALE
    )
    base = priors.Normal(start, {name: model.likelihood.prior_scale if name in dispersion else scale for name in start})
    return base, base if is_wide else shared_scale(base, start, 1.0, ("bias", *dispersion))


def key_for_rows(key: Key, data: Dataset) -> Key:
    """With one seed, the samplers of two tables must not share their random numbers."""
    return jax.random.fold_in(key, int(data.checksum[:7], 16))


def fit_by_method(
    unfitted: Fitted, rows: Table, prior: Any, method: Any, lam: float, folds: Any, key: Key
) -> tuple[Fitted, str]:
    """`folds` is given for a classifier under the default prior, whose strength they choose."""
    model, (init_key, key, draw_key) = unfitted.model, jax.random.split(key, 3)
    x = np.column_stack([rows.x, rows.column]) if unfitted.likelihood.has_column else rows.x
    batch, init, warnings = (x, rows.y), model.init(init_key), []
    make = lambda prior, weights=rows.weights: Posterior(model.loss, prior, batch, lam, weights=weights)
    if isinstance(prior, CarriedPrior):
        chosen, init = prior.density, getattr(prior.density, "loc", init)
        if prior.tilt_weight:
            from jgprior.regularizers import JensenGap

            chosen = priors.Tilted(
                chosen, JensenGap(model.loss, batch, lam, weights=rows.weights), prior.tilt_weight * rows.weights.sum()
            )
    else:
        base, chosen = _default_prior(model, rows, prior == "wide")
        init = base.loc
        if folds is not None:
            fold_of_row, strengths = folds().argmax(1), defaults.strengths(rows.weights.sum(), x.shape[1] + 1)[::-1]
            candidate = lambda fold, _, strength: make(
                ridge(base, strength, ["bias"]), rows.weights * (fold_of_row != fold)
            )
            search = jnp.asarray(fold_of_row), _defaults.NUM_FOLDS, jnp.ones(1), jnp.asarray(strengths, float)
            validation = score_candidates(candidate, init, *search, MAP(), method is None)
            chosen, warnings = ridge(base, validation.strength, ["bias"]), validation.problems()
            if method is None:
                fitted = with_thetas(unfitted, validation.average(init), rows)
                return dataclasses.replace(
                    fitted, warnings=tuple(warnings)
                ), "L2 fits, averaged by their cross-validated likelihood"
    if method is None:
        sampler = defaults.as_settings(False, x.size)["inference"]
        if not unfitted.is_linear:
            method = VI()
        elif sampler == "laplace":
            method = Laplace(diagonal=count_parameters(init) > MAX_FULL_COVARIANCE)
        else:
            method = NUTS(**{name: value for name, value in sampler.items() if name != "name"})
    posterior = make(chosen)
    fit = suited(method, posterior, init).fit(key, posterior, init)
    failure = fit.failure()
    if failure:
        raise FitError(failure)
    thetas = thinned(fit.draws(draw_key, _defaults.NUM_AVERAGED), _defaults.NUM_AVERAGED)
    fitted = with_thetas(unfitted, thetas, rows, posterior if count_samples(thetas) == 1 else None)
    return dataclasses.replace(fitted, warnings=(*warnings, *fit.problems())), type(method).__name__
