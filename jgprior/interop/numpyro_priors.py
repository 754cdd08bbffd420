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
from jgprior._core.trees import count_parameters, flatten_samples, ravel, take_sample
from jgprior._core.types import Key, Number, Theta
from jgprior.errors import InputError
from jgprior.interop.numpyro_models import Arguments, find_row_sites, is_observed, row_losses, trace_at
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
        return ravel(self.like)[1](value)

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
