"""Protection for a new task that does not resemble those that a prior was learned from."""

import equinox as eqx
import jax
import jax.numpy as jnp

from jgprior._core.checks import check_range
from jgprior._core.trees import choose, count_parameters, map_parameters
from jgprior._core.types import Scalar, Theta
from jgprior.errors import InputError
from jgprior.inference import Posterior
from jgprior.inference.geometry import MAX_DENSE
from jgprior.inference.laplace import Laplace
from jgprior.inference.method import Checked
from jgprior.learning.setting import theta_like
from jgprior.priors import Mixture, Normal, Prior
from jgprior.priors.tilted import untilted


def with_vague_component(prior: Prior, weight: float = 0.05, scale: float = 3.0) -> Mixture:
    """(1 − weight)·prior + weight·N(0, scale²). It costs a like task −ln(1 − weight) nats in all."""
    check_range("weight", weight, 0, 1, open_ends=True)
    return Mixture([prior, Normal(map_parameters(jnp.zeros_like, theta_like(prior)), scale)], [1 - weight, weight])


class Conflict(Checked):
    vague_probability: Scalar
    """The posterior probability of the vague component, by Laplace's method."""
    init: Theta
    """The mode under the more probable component. Start inference here, or it may settle in the other."""

    def problems(self) -> list[str]:
        if jnp.isnan(self.vague_probability):
            return ["Whether the data conflict with the learned prior could not be decided: a Laplace fit failed."]
        return (
            [
                f"The data conflict with the learned prior: its vague component has posterior probability "
                f"{self.vague_probability:.0%}, so the fit rests on these rows alone. Check that the task is alike."
            ]
            if self.vague_probability > 0.5
            else []
        )


def check_conflict(posterior: Posterior, init: Theta) -> Conflict:
    """For a prior made by `with_vague_component`: warn if the data prefer that component, and find the mode."""
    mixture = untilted(posterior.prior)
    if not isinstance(mixture, Mixture) or not isinstance(mixture.components, tuple) or len(mixture.components) != 2:
        raise InputError("check_conflict needs a prior made by with_vague_component.")
    method, fits = Laplace(diagonal=count_parameters(init) > MAX_DENSE), []
    for component in mixture.components:
        alone = eqx.tree_at(lambda each: untilted(each.prior), posterior, component)
        fits.append(method.fit(jax.random.key(0), alone, init))
    probability = jax.nn.softmax(mixture.logits + jnp.stack([fit.log_marginal for fit in fits]))[1]
    return Conflict(probability, choose(probability > 0.5, fits[1].theta, fits[0].theta)).reported()
