"""A group's parameters as linear functions of its random effects u and of the z that all groups share.

[coefficients, dispersion] = centre + root·u + shared_root·z
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.grouped.model.observation import is_conjugate
from jgprior.models.layout import flat_dispersion
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.populations import Submodel


class EffectMap(NamedTuple):
    """For each component of a submodel. The flattened coefficients come first."""

    centre: Float[Any, "components parameters"]
    root: Float[Any, "components parameters effects"]
    shared_root: Float[Any, "components parameters shared"]
    num_coefficients: int
    rank: int
    """The effects of the coefficients. Any others are the dispersion's."""

    @classmethod
    def of(cls, likelihood: Likelihood, submodel: Submodel) -> "EffectMap":
        (mean, root, dispersion, levels, _), count = submodel.populations, submodel.num_components
        centre = np.hstack([mean.reshape(count, -1), flat_dispersion(dispersion, count)])
        size, rank = mean[0].size, root.shape[-1]
        sds = {} if levels is None or is_conjugate(likelihood, submodel.predictor) else levels.sds
        is_varying = flat_dispersion(
            {name: np.full(value[0].shape, name in sds) for name, value in dispersion.items()}, 1
        )
        varying = size + np.flatnonzero(is_varying)
        whole = np.zeros((*centre.shape, rank + len(varying)))
        whole[:, :size, :rank] = root.reshape(count, size, rank)
        whole[:, varying, rank + np.arange(len(varying))] = flat_dispersion(sds, count)
        shared_root = np.pad(submodel.mean_roots, ((0, 0), (0, centre.shape[1] - size), (0, 0)))
        return cls(centre, whole, shared_root, size, rank)

    @property
    def num_effects(self) -> int:
        return self.root.shape[-1]

    @property
    def num_shared(self) -> int:
        return self.shared_root.shape[-1]

    def of_coefficients(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The centre as a column, and the two roots."""
        size = self.num_coefficients
        return self.centre[:, :size, None], self.root[:, :size], self.shared_root[:, :size]

    def split(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Into the coefficients and the dispersion."""
        return parameters[..., : self.num_coefficients], parameters[..., self.num_coefficients :]


def symmetric_root(covariance: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(np.nan_to_num(covariance))
    return vectors * np.sqrt(np.abs(values))[..., None, :] @ vectors.mT
