"""Generative models p(x | θ)."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts
from jgprior._core.types import Batch, Key, Theta
from jgprior.models.base import check_inputs
from jgprior.models.likelihoods.base import distributions


def _inputs(batch: Batch) -> Any:
    return batch[0] if isinstance(batch, tuple | list) else batch


class GaussianMixture(eqx.Module):
    """A mixture of diagonal Gaussians. A batch is x, or a tuple that starts with x.

    θ has `logits` (components), and `loc` and `log_scale` (components, features).
    """

    num_features: int = eqx.field(static=True)
    num_components: int = eqx.field(static=True, default=2)
    is_density: ClassVar[bool] = True

    def __check_init__(self) -> None:
        check_counts(num_features=self.num_features, num_components=self.num_components)

    def init(self, key: Key) -> Theta:
        loc = jax.random.normal(key, (self.num_components, self.num_features))
        return {"logits": jnp.zeros(self.num_components), "loc": loc, "log_scale": jnp.zeros_like(loc)}

    def loss(self, theta: Theta, batch: Batch) -> Float[Array, "n"]:
        x = jnp.asarray(_inputs(batch))
        check_inputs(x, self.num_features)
        standardised = (x[:, None] - theta["loc"]) * jnp.exp(-theta["log_scale"])
        components = (jax.scipy.stats.norm.logpdf(standardised) - theta["log_scale"]).sum(-1)
        return -jax.nn.logsumexp(components + jax.nn.log_softmax(theta["logits"]), axis=1)

    def predict(self, theta: Theta, x: Any = None) -> Any:
        """The distribution of one row; it does not depend on `x`."""
        dist = distributions()
        components = dist.Normal(theta["loc"], jnp.exp(theta["log_scale"])).to_event(1)
        return dist.MixtureSameFamily(dist.Categorical(logits=theta["logits"]), components)
