"""The distribution of a group's parameters, and weighted sets of such distributions.

    coefficients of group g = mean + root·u_g,        u_g ~ N(0, I)

Each group may also have its own level of noise, ln σ_g = ln σ + level_g, and its own Gaussian process in time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from jgprior.models.box_cox import BoxCox
from jgprior.models.features import FeaturePredictor
from jgprior.models.layout import Dispersion
from jgprior.models.predictors import LINEAR, Predictor
from jgprior.models.process import Process
from jgprior.models.table import Table


class NoiseLevels(NamedTuple):
    """How the noise differs between groups.

    For normal noise about a linear mean, exp(2·level) is inverse-gamma with `freedom` degrees, and a group's effects
    are scaled by exp(tie·level). Otherwise the level is normal, and `tie` must be None.
    """

    spread: Float[Any, "*batch"]
    """About the standard deviation of the level."""
    tie: Float[Any, "*batch"] | None = None
    """None is 1, where the evidence of normal rows is a multivariate Student t."""

    @property
    def freedom(self) -> Any:
        return 2 + 0.5 / self.spread**2

    @property
    def sds(self) -> Dispersion:
        return {"log_scale": self.spread}


class DispersionSds(NamedTuple):
    """Each of the likelihood's parameters is normal between groups, with these sds."""

    sds: Dispersion


class Population(NamedTuple):
    """The distribution of a group's coefficients: N(mean, root·rootᵀ). It is a pytree, so it has a gradient."""

    mean: Float[Any, "inputs *outputs"]
    root: Float[Any, "inputs *outputs effects"]
    """A row of zeros makes a coefficient the same in every group."""
    own: Dispersion
    """The likelihood's dispersion parameters, named as in its `parameters()`."""
    levels: NoiseLevels | DispersionSds | None = None
    """None for one noise level."""
    process: Process | None = None
    """Each group's Gaussian process in time."""


def stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def taken(tree: Any, index: Any) -> Any:
    """Along the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def principal_root(covariance: Float[Any, "*batch d d"], rank: int) -> Float[Any, "*batch d rank"]:
    values, vectors = np.linalg.eigh(covariance)
    return (vectors * np.sqrt(np.maximum(values, 0))[..., None, :])[..., ::-1][..., :rank]


class Submodel(NamedTuple):
    """Weighted populations that share a predictor and any warp of the target.

    In component c, a group's coefficients are mean_c + mean_root_c·z + root_c·u. All groups share z, which is the
    uncertainty about the mean, and each has its own u. Both are standard normal.
    """

    log_weights: Float[Any, "components"]
    populations: Population
    """With a leading axis of components."""
    mean_roots: Float[Any, "components coefficients shared"]
    """In a prior they have no columns, since a new group's root includes that uncertainty."""
    predictor: Predictor = LINEAR
    box_cox: BoxCox | None = None
    """If one submodel of a mixture has one, all do."""
    time_index: int | None = None
    """The input that is the time of any process."""

    @classmethod
    def of_prior(cls, log_weights: np.ndarray, populations: Population) -> "Submodel":
        return cls(log_weights, populations, np.zeros((len(log_weights), populations.mean[0].size, 0)))

    @property
    def num_components(self) -> int:
        return len(self.log_weights)

    @property
    def weight(self) -> float:
        return float(np.exp(self.log_weights).sum())

    @property
    def has_network(self) -> bool:
        return isinstance(self.predictor, FeaturePredictor)

    @property
    def is_plain(self) -> bool:
        """A linear model of the target as it is, with independent rows."""
        is_line = self.predictor.is_linear and not self.has_network
        return is_line and self.box_cox is None and self.populations.process is None

    @property
    def likeliest(self) -> Population:
        return taken(self.populations, self.log_weights.argmax())

    def weighted(self, total: float) -> "Submodel":
        """With weights that sum to `total`."""
        return self._replace(log_weights=self.log_weights - np.logaddexp.reduce(self.log_weights) + np.log(total))

    def with_process(self, process: Process | None, time_index: int | None) -> "Submodel":
        processes = process and stacked([process] * self.num_components)
        return self._replace(populations=self.populations._replace(process=processes), time_index=time_index)

    def warped(self, rows: Table) -> tuple[Table, np.ndarray]:
        """With their times, and the targets that it takes for normal; and each row's weighted ln Jacobian."""
        if self.time_index is not None:
            rows = rows._replace(time=rows.x[:, self.time_index].astype(float))
        if self.box_cox is None:
            return rows, np.zeros(rows.num_rows)
        y, log_jacobians = self.box_cox(rows.y)
        return rows._replace(y=y), rows.weights * log_jacobians

    def prepare(self, rows: Table) -> Table:
        return self.predictor.prepare(self.warped(rows)[0])


def with_total_weight(submodels: Sequence[Submodel], total: float) -> tuple[Submodel, ...]:
    whole = sum(submodel.weight for submodel in submodels)
    return tuple(submodel.weighted(total * submodel.weight / whole) for submodel in submodels)


class PopulationPosterior(eqx.Module):
    """What earlier groups say about the population: the prior of the next group.

    Its submodels may have different predictors, and so share no θ. It has no `log_prob`.
    """

    submodels: tuple[Submodel, ...]

    @property
    def is_plain(self) -> bool:
        return all(submodel.is_plain for submodel in self.submodels)
