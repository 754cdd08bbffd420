"""The training rows weigh a network of one noise level against one whose noise depends on the inputs.

    share = argmax Σᵢ ln(share·p₀(yᵢ | the other rows) + (1 − share)·p₁(yᵢ | the other rows))

That is stacking (Yao, Vehtari, Simpson and Gelman 2018), with each p by truncated importance sampling of a chain.
"""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.special import logsumexp

from jgprior._core.compiling import quick_jit
from jgprior._core.trees import split_parameters
from jgprior._core.types import Batch, Scalar, Theta, Thetas

_SHARES = np.linspace(0.06, 0.66, 61)
"""Either kind can learn a row by heart, which its own draws cannot show. So neither gets all the weight."""


class SwitchedLoss(eqx.Module):
    """A network's loss, with its noise's dependence on the inputs on or off. One program serves both."""

    model: Any
    varies: Scalar

    def switched(self, theta: Theta) -> Theta:
        return theta | {"noise": theta["noise"] * self.varies}

    def __call__(self, theta: Theta, batch: Batch) -> Float[Array, "n"]:
        return self.model.loss(self.switched(theta), batch)


@quick_jit(precise=True)
def _losses(loss: SwitchedLoss, thetas: Thetas, batch: Batch) -> Float[Array, "draws n"]:
    arrays, rest = split_parameters(thetas)
    return jax.lax.map(lambda theta: loss(eqx.combine(theta, rest), batch), arrays)


def left_out_densities(loss: SwitchedLoss, thetas: Thetas, batch: Batch, num_chains: int) -> Float[np.ndarray, "n"]:
    """Their logarithms."""
    losses = np.asarray(_losses(loss, thetas, batch), float)
    losses = losses.reshape(num_chains, -1, losses.shape[1])
    log_weights = np.minimum(losses - logsumexp(losses, 1, keepdims=True), -np.log(losses.shape[1]) / 2)
    by_chain = logsumexp(log_weights - losses, 1) - logsumexp(log_weights, 1)
    return logsumexp(by_chain, 0) - np.log(num_chains)


def share_of_one_level(level: Float[Any, "n"], varying: Float[Any, "n"], weights: Float[Any, "n"]) -> float:
    mixed = np.logaddexp(np.log(_SHARES)[:, None] + level, np.log1p(-_SHARES)[:, None] + varying)
    return float(_SHARES[np.argmax(mixed @ weights)])
