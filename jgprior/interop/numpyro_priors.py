"""jgprior's priors inside a model that the user samples with NumPyro."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro
from numpyro import handlers
from numpyro.distributions import Distribution, constraints

from jgprior._core.batches import count_rows
from jgprior._core.checks import checked_scalar
from jgprior._core.trees import (
    count_parameters,
    flatten_samples,
    map_parameters,
    named_parameters,
    ravel,
    take_sample,
    unflatten_samples,
)
from jgprior._core.types import Key, Number, Theta
from jgprior.errors import InputError
from jgprior.interop.numpyro_models import Arguments, NumPyroModel, find_row_sites, is_observed, row_losses, trace_at
from jgprior.priors import Prior
from jgprior.priors.tilted import untilted
from jgprior.regularizers import jensen_gap


def with_jensen_gap(
    model: Callable[..., Any], reference: Arguments, lam: Number = 1.0, *, strength: Number | None = None
) -> Callable[..., Any]:
    """The model with its prior tilted by exp(−strength·J(θ, λ)), and its likelihood raised to the power λ.

    `reference` replaces the model's per-row arguments, by name. The strength defaults to the number of rows
    that the model is called with, which biases the fit at every n (see `priors.Tilted`). The tilt is a factor,
    so prior predictive draws ignore it.
    """
    lam, reference = checked_scalar("lam", lam), jax.tree.map(jnp.asarray, dict(reference))
    strength = None if strength is None else checked_scalar("strength", strength)

    @functools.wraps(model)
    def tilted(*args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(inspect.signature(model).parameters, args, strict=False)), **kwargs}
        with handlers.trace() as trace:
            result = model(*args, **kwargs)
        static = {name: value for name, value in arguments.items() if name not in reference}
        sites = find_row_sites(model, reference, static)
        if all(is_observed(trace[name]) for name, _ in sites):  # when predicting, there is nothing to tilt
            losses = row_losses(trace, sites)
            on_reference = row_losses(
                trace_at(model, {**static, **reference}, lambda site: trace[site["name"]]["value"]), sites
            )
            penalty = (len(losses) if strength is None else strength) * jensen_gap(on_reference, lam)
            numpyro.factor("jensen_gap", (1 - lam) * losses.sum() - penalty)
        return result

    count_rows(reference, "reference")
    return tilted


class _FlatPrior(Distribution):
    support = constraints.real_vector
    pytree_data_fields: ClassVar = ("prior", "like")

    def __init__(self, prior: Any, like: Theta) -> None:
        self.prior, self.like = prior, like
        super().__init__(event_shape=(count_parameters(like),))

    def unravel(self, value: Any) -> Theta:
        """θ from a vector; from a batch of them, θ with the batch's axes in front."""
        if jnp.ndim(value) == 1:
            return ravel(self.like)[1](value)
        thetas = unflatten_samples(value.reshape(-1, value.shape[-1]), self.like)
        return map_parameters(lambda leaf: leaf.reshape(*value.shape[:-1], *leaf.shape[1:]), thetas)

    def log_prob(self, value: Any) -> Any:
        return jnp.vectorize(lambda vector: self.prior.log_prob(self.unravel(vector)), signature="(d)->()")(value)

    def sample(self, key: Key, sample_shape: tuple[int, ...] = ()) -> Any:
        if not hasattr(self.prior, "sample"):
            raise NotImplementedError("A tilted or improper prior cannot be sampled directly. Use MCMC.")
        return flatten_samples(self.prior.sample(key, math.prod(sample_shape))).reshape(*sample_shape, -1)


def as_distribution(prior: Prior, like: Theta | None = None) -> Any:
    """A prior as a NumPyro distribution over the flattened θ. Its `.unravel(value)` gives θ back.

    `like` is a θ; it is needed only if the prior's base cannot be sampled.
    """
    if like is None and not hasattr(untilted(prior), "sample"):
        raise InputError("This prior does not know the shape of theta. Pass one as `like`.")
    return _FlatPrior(prior, take_sample(untilted(prior).sample(jax.random.key(0), 1), 0) if like is None else like)


def sample_sites(prior: Any, model: NumPyroModel | None = None, *, name: str = "theta") -> dict[str, Any]:
    """Call inside a NumPyro model: draw from a prior, and record each of its parameters as a named site.

    `prior` may be what `jg.learn_prior` returned. If it was learned for a `NumPyroModel`, or that is given as
    `model`, the values are constrained as in that model. A prior from `estimators.learn_prior` gives the terms of
    its `summary`, in the columns' own units. The flat draw is the site `name`.
    """
    if hasattr(prior, "without_rows"):
        new_group = prior.without_rows()
        values = new_group.terms.named(numpyro.sample(name, as_distribution(new_group.coefficients)))
    else:
        if hasattr(prior, "held_out"):
            if prior.tilt_weight:
                raise InputError("This prior has a tilt, which depends on the new rows. Pass its `.prior(data)`.")
            prior, model = prior.base, model or (prior.model if isinstance(prior.model, NumPyroModel) else None)
        flat = as_distribution(prior)
        theta = flat.unravel(numpyro.sample(name, flat))
        trace = model.trace(theta, model.data) if model else {}
        values = {site: trace[site]["value"] for site in theta} if model else named_parameters(theta)
    return {site: value if site == name else numpyro.deterministic(site, value) for site, value in values.items()}
