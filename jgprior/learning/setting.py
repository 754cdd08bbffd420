"""All that a task's posterior depends on, other than its rows."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.batches import Rows
from jgprior._core.trees import ravel, take_sample
from jgprior._core.types import Key, LossFn, Scalar, Theta, Vector
from jgprior.errors import InputError
from jgprior.inference import Posterior
from jgprior.learning.tasks import Tasks
from jgprior.models.simulators import gap_under
from jgprior.priors import LastLayer, Tilted
from jgprior.regularizers import JensenGap, jensen_gap


def given(family: Any, rows: Any) -> Any:
    """The prior for the task of these rows. A family may read a task's covariates."""
    return family.given(rows) if hasattr(family, "given") else family


class Setting(eqx.Module):
    family: Any
    model: Any
    """A `Model`, or a loss function."""
    lam: Scalar
    tilt_weight: Any
    """None when it is known to be zero, which saves computing J."""
    reference: Any
    like: Theta

    @property
    def loss_fn(self) -> LossFn:
        return getattr(self.model, "loss", self.model)

    def init(self, key: Key) -> Theta | None:
        """The model's own starting θ, if it has one."""
        model = getattr(self.model, "__self__", self.model)
        return model.init(key) if hasattr(model, "init") else None

    def losses(self, flat: Vector, task: Tasks) -> Float[Array, "rows"]:
        return Rows(task.rows, task.mask).losses(self.loss_fn, ravel(self.like)[1](flat))

    def energy(self, flat: Vector, task: Tasks) -> Scalar:
        """λn·L̂ + w·n·J."""
        losses = self.losses(flat, task)
        if self.tilt_weight is None:
            return self.lam * losses.sum()
        if self.reference is None:
            gap = jensen_gap(losses, self.lam, where=task.mask)
        else:
            gap = gap_under(self.reference, self.loss_fn, self.lam)(ravel(self.like)[1](flat))
        return self.lam * losses.sum() + self.tilt_weight * task.mask.sum() * gap

    def posterior(self, task: Tasks) -> Posterior:
        prior = given(self.family, task.rows)
        if self.tilt_weight is not None:
            gap = (
                JensenGap(self.loss_fn, task.rows, self.lam, where=task.mask)
                if self.reference is None
                else gap_under(self.reference, self.loss_fn, self.lam)
            )
            prior = Tilted(prior, gap, self.tilt_weight * task.mask.sum())
        return Posterior(self.loss_fn, prior, task.rows, self.lam, where=task.mask)


def theta_like(family: Any) -> Theta:
    """Zeros."""
    if isinstance(family, LastLayer):
        return None  # a task's θ depends on its classes
    if not (hasattr(family, "log_prob") and hasattr(family, "sample")):
        raise InputError("A family is an Equinox module with log_prob and sample, such as priors.FullGaussian(theta).")
    shapes = eqx.filter_eval_shape(lambda: take_sample(family.sample(jax.random.key(0), 1), 0))
    zeros = lambda leaf: (
        jax.device_put(np.zeros(leaf.shape, leaf.dtype)) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
    )
    return jax.tree.map(zeros, shapes)
