"""The Gaussian prior with a full precision matrix."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jgprior._core.checks import as_float, check_counts, is_concrete
from jgprior._core.gaussian import Gaussian
from jgprior._core.trees import count_parameters, flatten, unflatten_samples
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior.errors import InputError
from jgprior.priors.independent import as_location, check_like

Matrix = Float[Array, "d d"]


def _is_symmetric(matrix: np.ndarray) -> bool:
    return not np.abs(matrix - matrix.T).max() > 1e-3 * np.abs(matrix).max()


class MultivariateNormal(eqx.Module):
    """N(loc, precision⁻¹). The matrix is over θ flattened by `jax.flatten_util.ravel_pytree`.

    Give `precision`, or `root`: any matrix R of d columns with RᵀR = precision. The second is accurate where
    forming the product would lose the small eigenvalues.

    >>> prior = MultivariateNormal(jnp.zeros(2), precision=4 * jnp.eye(2))
    >>> prior.covariance.tolist()
    [[0.25, 0.0], [0.0, 0.25]]
    """

    loc: Theta
    root: Matrix
    """Upper triangular."""
    is_log_concave: ClassVar[bool] = True

    def __init__(self, loc: Theta, *, precision: ArrayLike | None = None, root: ArrayLike | None = None) -> None:
        if (precision is None) == (root is None):
            raise InputError("Give MultivariateNormal either `precision` or `root`.")
        self.loc = as_location(loc)
        size, matrix = count_parameters(self.loc), as_float(root if precision is None else precision)
        if matrix.shape[1:] != (size,) or len(matrix) < size or (root is None and len(matrix) > size):
            raise InputError(f"`loc` has {size} parameters, so the matrix must be {(size, size)}, not {matrix.shape}.")
        if root is None and is_concrete(matrix) and not _is_symmetric(np.asarray(matrix)):
            raise InputError("`precision` must be symmetric. For a Cholesky factor L, pass root=L.T.")
        self.root = jnp.linalg.cholesky(matrix).T if root is None else jnp.linalg.qr(matrix, mode="r")
        if is_concrete(self.root) and not (np.isfinite(self.root).all() and np.diag(self.root).all()):
            raise InputError(
                "`precision` is not positive definite. Cov(yx) of one-hot features is singular, for example: "
                "add a small multiple of the identity, or use priors.cov_yx, which does."
            )

    @classmethod
    def from_scale(cls, loc: Theta, scale: Matrix) -> "MultivariateNormal":
        """The distribution of loc + scale @ noise."""
        return cls(loc, root=jnp.linalg.inv(scale))

    @property
    def precision(self) -> Matrix:
        return self.root.T @ self.root

    @property
    def covariance(self) -> Matrix:
        return self.flat_gaussian().covariance

    def flat_gaussian(self, like: Theta | None = None) -> Gaussian:
        return Gaussian(flatten(self.loc), self.colour(jnp.eye(len(self.root), dtype=self.root.dtype)))

    def colour(self, noise: Any) -> Any:
        """Columns of standard noise become deviations from `loc`."""
        return jax.scipy.linalg.solve_triangular(self.root, noise)

    def log_prob(self, theta: Theta) -> Scalar:
        check_like(theta, self.loc)
        z = self.root @ (flatten(theta) - flatten(self.loc))
        return jnp.log(jnp.abs(jnp.diag(self.root))).sum() - 0.5 * (z @ z + len(z) * math.log(2 * math.pi))

    def sample(self, key: Key, num_samples: int) -> Thetas:
        check_counts(num_samples=num_samples)
        noise = jax.random.normal(key, (len(self.root), num_samples), self.root.dtype)
        return unflatten_samples(flatten(self.loc) + self.colour(noise).T, self.loc)
