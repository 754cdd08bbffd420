"""How rows are observed. A row's loss depends on its *arguments*: its outputs, and then any of the likelihood's
dispersion parameters that vary between groups. Each of those has one more random effect, after the coefficients'.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior.grouped.model.rows import Rows, by_tile
from jgprior.inference.elimination import product
from jgprior.models.layout import Dispersion
from jgprior.models.likelihoods import Likelihood
from jgprior.models.predictors import Predictor
from jgprior.models.process import Process
from jgprior.models.table import or_zero
from jgprior.priors.populations import DispersionSds, NoiseLevels, Population

Arguments = Float[Any, "tiles tile arguments"]
MAX_FUSED_EFFECTS = 24
"""Up to this many, sums of broadcast products are quicker than matrix products."""


def is_conjugate(likelihood: Likelihood, predictor: Predictor) -> bool:
    """The random effects then have a closed form, and a level of noise is not one of them."""
    return likelihood.is_normal and predictor.is_linear


def count_dispersion_effects(likelihood: Likelihood, levels: NoiseLevels | DispersionSds | None) -> int:
    """Where the model is not conjugate."""
    return 0 if levels is None else sum(np.size(likelihood.parameters()[name]) for name in levels.sds)


def flattened(dispersion: Dispersion, names: Dispersion) -> Float[Any, "groups size"]:
    """Those with these `names`, from arrays with a leading axis of groups."""
    return jnp.hstack([dispersion[name].reshape(len(dispersion[name]), -1) for name in sorted(names)])


def with_arguments(likelihood: Likelihood, shared: Dispersion, varying: Any) -> Dispersion:
    """All the dispersion parameters. The last axis of `varying` holds those that `shared` lacks."""
    dispersion, start = dict(shared), 0
    for name, like in sorted(likelihood.parameters().items()):
        if name not in shared:
            dispersion[name] = varying[..., start : start + like.size].reshape((*varying.shape[:-1], *like.shape))
            start += like.size
    return dispersion


class Outputs(NamedTuple):
    """Each row's outputs, base + loadings·u, and the rest of each group's population."""

    base: Float[Any, "tiles tile outputs"]
    loadings: Float[Any, "tiles tile outputs effects"]
    dispersion: Dispersion
    levels: NoiseLevels | DispersionSds | None
    process: Process | None

    @classmethod
    def of(cls, populations: Population, rows: Rows) -> "Outputs":
        """For a linear predictor. `populations` has one for each group."""
        num_tiles, tile, num_inputs = rows.x.shape
        num_effects = populations.root.shape[-1]
        mean, root = by_tile(rows, (populations.mean, populations.root))
        x = rows.x.astype(mean.dtype)
        base = jnp.sum(x[..., None] * mean.reshape(num_tiles, 1, num_inputs, -1), axis=2)
        if num_effects > MAX_FUSED_EFFECTS:
            loadings = product(x, root.reshape(num_tiles, num_inputs, -1)).reshape(num_tiles, tile, -1, num_effects)
        else:
            loadings = jnp.sum(x[..., None, None] * root.reshape(num_tiles, 1, num_inputs, -1, num_effects), axis=2)
        return cls(base + or_zero(rows.offset), loadings, *populations[2:])


def for_every_group(shared: Any, num_groups: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (num_groups, *np.shape(leaf))), shared)


class Observation(NamedTuple):
    """The rows' weighted losses and their derivatives, as functions of their arguments."""

    likelihood: Likelihood
    dispersion: Dispersion
    """By tile: the parameters that are not among the arguments."""
    rows: Rows

    def dispersion_at(self, arguments: Any) -> Dispersion:
        shared = {name: value[:, None] for name, value in self.dispersion.items()}
        dispersion = with_arguments(self.likelihood, shared, arguments[..., math.prod(self.likelihood.output_shape) :])
        if "log_scale" in dispersion:
            dispersion["log_scale"] += or_zero(self.rows.log_noise)
        return dispersion

    def losses(self, arguments: Arguments) -> Float[Any, "tiles tile"]:
        rows, shape = self.rows, self.likelihood.output_shape
        outputs = arguments[..., : math.prod(shape)].reshape(*rows.y.shape, *shape)
        return rows.weights * self.likelihood.loss(self.dispersion_at(arguments), outputs, rows.y, rows.column)

    def gradients(self, arguments: Arguments) -> Arguments:
        return jax.grad(lambda arguments: self.losses(arguments).sum())(arguments)

    def hessians(self, arguments: Arguments) -> Float[Any, "tiles tile arguments arguments"]:
        def along(unit: Any) -> Any:
            return jax.jvp(self.gradients, (arguments,), (jnp.broadcast_to(unit, arguments.shape),))[1]

        units = np.eye(arguments.shape[-1], dtype=arguments.dtype)
        return along(units[0])[..., None] if len(units) == 1 else jax.vmap(along, out_axes=-1)(units)
