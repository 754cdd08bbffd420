"""The weights of J and of weight decay, learned from validation rows during one training run."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jgprior._core.checks import checked_scalar
from jgprior._core.trees import as_pytree, choose, split_parameters
from jgprior._core.types import Batch, LossFn, Number, Scalar, Theta
from jgprior.regularizers.running import RunningGap
from jgprior.regularizers.statistics import jensen_gap

_MEMORY = 0.98
_MAX_GAP = 100
_DECAY_RANGE = (1e-7, 1.0)


class Weights(NamedTuple):
    """Carry it beside the optimizer's state."""

    gap: Scalar
    """J's weight, from −1/λ to 100/λ."""
    decay: Any
    """The weight decay of each array of θ."""
    squared_gradients: Any
    num_updates: Scalar


def normalised(gradients: Any, squares: Any, count: Any) -> tuple[Any, Any]:
    """Each gradient over its running root mean square, and the squares after this step."""
    squares = jax.tree.map(lambda old, gradient: _MEMORY * old + (1 - _MEMORY) * gradient**2, squares, gradients)
    step = lambda gradient, square: gradient / (jnp.sqrt(square / (1 - _MEMORY ** (count + 1))) + 1e-30)
    return jax.tree.map(step, gradients, squares), squares


class LearnedWeights(eqx.Module):
    """The objective L + gap·J(λ) + Σ decay·‖θ‖²/2, whose weights are learned from validation rows as θ trains.

    The decays lower those rows' log-loss. J's weight raises their mean likelihood, a smooth stand-in for accuracy:
    under wrong labels the log-loss rewards mere caution, and would drive it the wrong way.

    A training step moves θ against each penalty's gradient. So a weight should rise when that gradient agrees with
    the validation rows'. This looks one step ahead, and needs no second derivatives. J is each batch's own.

    Args:
        loss_fn: `loss_fn(theta, batch)`, with one loss per example.
        learning_rate: The usual step of one update: in ln(decay), and in asinh(λ·gap).
        gap, decay: Where the weights start.

    >>> tuner = LearnedWeights(lambda theta, y: (theta - y) ** 2)
    >>> theta, train, validation = jnp.array(1.0), jnp.array([0.5, 1.5]), jnp.array([0.0, 0.1])
    >>> weights = tuner.init(theta)
    >>> gradient = jax.grad(tuner.objective)(theta, train, weights)
    >>> bool(tuner.update(weights, theta, train, validation).decay > weights.decay)
    True
    """

    loss_fn: LossFn
    lam: Scalar
    learning_rate: Scalar
    gap: Scalar
    decay: Scalar

    def __init__(
        self,
        loss_fn: LossFn,
        lam: Number = 0.75,
        *,
        learning_rate: Number = 0.06,
        gap: Number = 0.0,
        decay: Number = 3e-3,
    ) -> None:
        self.loss_fn, self.lam = as_pytree(loss_fn), checked_scalar("lam", lam, positive=True)
        self.learning_rate = checked_scalar("learning_rate", learning_rate)
        self.gap, self.decay = RunningGap(lam, gap).weight, checked_scalar("decay", decay, positive=True)

    __hash__ = object.__hash__

    def init(self, theta: Theta) -> Weights:
        fresh = lambda value: jnp.zeros((), jnp.result_type(float)) + value
        gap, decay = fresh(self.gap), jax.tree.map(lambda _: fresh(self.decay), split_parameters(theta)[0])
        return Weights(gap, decay, jax.tree.map(jnp.zeros_like, (gap, decay)), fresh(0))

    def objective(self, theta: Theta, batch: Batch, weights: Weights) -> Scalar:
        """Differentiate this in θ, in place of the mean loss."""
        losses = self.loss_fn(theta, batch)
        decays = jax.tree.map(lambda leaf, decay: decay * jnp.sum(leaf**2), split_parameters(theta)[0], weights.decay)
        return losses.mean() + weights.gap * jensen_gap(losses, self.lam) + sum(jax.tree.leaves(decays)) / 2

    def update(self, weights: Weights, theta: Theta, batch: Batch, validation: Batch) -> Weights:
        """Call every few steps; it costs about three. A step with NaN leaves the weights as they were."""
        parameters, rest = split_parameters(theta)
        losses = lambda rows: lambda parameters: self.loss_fn(eqx.combine(parameters, rest), rows)
        held_out, pull_back = jax.vjp(losses(validation), parameters)
        (for_gap,), (for_decay,) = pull_back(jax.nn.softmax(-held_out)), pull_back(jnp.ones_like(held_out))
        gap = lambda parameters: jensen_gap(losses(batch)(parameters), self.lam)
        agreements = jax.jvp(gap, (parameters,), (for_gap,))[1], jax.tree.map(jnp.vdot, parameters, for_decay)
        agreements = jax.tree.map(lambda each: each.astype(weights.gap.dtype), agreements)
        (on_gap, on_decay), squares = normalised(agreements, weights.squared_gradients, weights.num_updates)
        moved = jnp.sinh(jnp.arcsinh(self.lam * weights.gap) + self.learning_rate * on_gap)
        scaled = lambda decay, step: jnp.clip(decay * jnp.exp(self.learning_rate * step), *_DECAY_RANGE)
        following = Weights(
            jnp.clip(moved, -1, _MAX_GAP) / self.lam,
            jax.tree.map(scaled, weights.decay, on_decay),
            squares,
            weights.num_updates + 1,
        )
        return choose(jnp.isfinite(sum(jax.tree.leaves(squares))), following, weights)
