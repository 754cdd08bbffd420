"""Neural networks."""

import equinox as eqx
import jax
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts
from jgprior._core.types import Key, Number, Theta
from jgprior.errors import InputError, suggest
from jgprior.models.base import Conditional, gaussian_noise
from jgprior.models.likelihoods import Classes

_ACTIVATIONS = {"tanh": jax.nn.tanh, "relu": jax.nn.relu, "gelu": jax.nn.gelu, "silu": jax.nn.silu}


class MLP(Conditional):
    """A multilayer perceptron: a classifier if `num_classes` is given, otherwise a regression.

    θ is `{"network": equinox.nn.MLP}`, with `log_scale` beside it when the noise scale is learned.
    `depth` counts hidden layers. L-BFGS, Laplace and NUTS do best with a smooth activation.
    """

    width: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    activation: str = eqx.field(static=True)

    def __init__(
        self,
        num_features: int,
        num_classes: int | None = None,
        *,
        width: int = 32,
        depth: int = 1,
        activation: str = "tanh",
        noise_scale: Number | None = None,
    ) -> None:
        check_counts(width=width, depth=depth)
        if activation not in _ACTIVATIONS:
            raise InputError(f"There is no activation {activation!r}. {suggest(activation, _ACTIVATIONS)}")
        if num_classes is not None:
            check_counts(2, num_classes=num_classes)
        super().__init__(num_features, gaussian_noise(noise_scale) if num_classes is None else Classes(num_classes))
        self.width, self.depth, self.activation = width, depth, activation

    def init(self, key: Key) -> Theta:
        network = eqx.nn.MLP(
            self.num_features,
            self.likelihood.num_classes if isinstance(self.likelihood, Classes) else "scalar",
            self.width,
            self.depth,
            _ACTIVATIONS[self.activation],
            key=key,
        )
        return {"network": network, **self.likelihood.parameters()}

    def outputs(self, theta: Theta, x: Float[Array, "n features"]) -> Float[Array, "n ..."]:
        return jax.vmap(theta["network"])(x)
