"""A mean from a network: outputs = m(x) + [1, x, φ(x)]·coefficients, where all groups share m and φ."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.compiling import quick_jit
from jgprior._core.types import Scalar
from jgprior.errors import InputError
from jgprior.models.predictors import LINEAR, LinearPredictor
from jgprior.models.table import Table

WIDTH = 32
NUM_FEATURES = 4


class FeatureNetwork(eqx.Module):
    """The default network, from one encoded row to hidden units."""

    first: Float[Any, "inputs width"]
    second: Float[Any, "width width"]
    biases: Float[Any, "2 width"]

    def __init__(self, num_inputs: int, *, seed: Any = 0, width: int = WIDTH) -> None:
        rng = np.random.default_rng(seed)
        self.first = rng.normal(0, 0.3 * max(num_inputs, 1) ** -0.5, (num_inputs, width)).astype(np.float32)
        self.second = rng.normal(0, width**-0.5, (width, width)).astype(np.float32)
        self.biases = rng.normal(0, 0.5, (2, width)).astype(np.float32)

    def __call__(self, x: Float[Array, "inputs"]) -> Float[Array, "width"]:
        hidden = jnp.tanh(3 * (x @ self.first + self.biases[0]))  # the factor lets thresholds sharpen in few steps
        return hidden + jnp.tanh(hidden @ self.second + self.biases[1])

    def penalty(self, moved: "FeatureNetwork") -> Scalar:
        """−2·ln of its hyperprior, given how far it has `moved`. Heavy tails let a unit read a few inputs sharply."""
        return jnp.log1p(100 * self.first**2).sum() + 0.3 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(moved))


class Features(NamedTuple):
    """What a network adds to some rows. The last three are as in a `Table`."""

    inputs: Float[Any, "n features"]
    offset: Float[Any, "n outputs"]
    log_noise: Float[Any, "n"]
    log_amplitudes: Float[Any, "n 2"] | None


def _bounded(log_scale: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A user's network may be unbounded, and a scale that runs away costs without limit."""
    return 3 * jnp.tanh(log_scale / 3)


class FeatureMap(eqx.Module):
    """A network with linear heads for φ, for m, and for each row's noise."""

    network: Any
    head: Float[Any, "width heads"]
    amplitudes: Float[Any, "width 2"] | None = None
    """A head for those of a process in time, as a multiple of the noise."""

    @classmethod
    def start(cls, network: Any, num_inputs: int, num_outputs: int, *, has_process: bool = False) -> "FeatureMap":
        """One that adds nothing yet."""
        try:
            width = eqx.filter_eval_shape(lambda: network(jnp.zeros(num_inputs, jnp.float32))).size
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The network must map one row of {num_inputs} inputs to an array: {error}") from None
        head = np.zeros((width, NUM_FEATURES + num_outputs + 1), np.float32)
        return cls(network, head, np.zeros((width, 2), np.float32) if has_process else None)

    def __call__(self, x: Float[Any, "n inputs"]) -> Features:
        hidden = jax.vmap(self.network)(x).reshape(len(x), -1)
        inputs, offset, noise = jnp.split(hidden @ self.head, [NUM_FEATURES, self.head.shape[1] - 1], axis=1)
        log_amplitudes = None if self.amplitudes is None else _bounded(noise + hidden @ self.amplitudes)
        return Features(inputs, offset, _bounded(noise[:, 0]), log_amplitudes)


@quick_jit
def _features(feature_map: FeatureMap, x: Float[Any, "n inputs"]) -> Features:
    return feature_map(x)


class FeaturePredictor(LinearPredictor):
    """The learned inputs follow those that the network reads, and precede any that a later table added."""

    feature_map: FeatureMap
    projection: Float[Any, "coefficients learned"]
    """The least-squares fit, on the old rows, of φ and m by [1, x]. It gives the average slopes."""

    @classmethod
    def unprojected(cls, feature_map: FeatureMap, num_inputs: int) -> "FeaturePredictor":
        return cls(feature_map, np.zeros((1 + num_inputs, 0)))

    @classmethod
    def of(cls, feature_map: FeatureMap, x: Float[Any, "rows inputs"]) -> "FeaturePredictor":
        """`x` are some of the rows that it was learned from."""
        features = cls.unprojected(feature_map, x.shape[1]).features(x)
        learned = np.hstack([features.inputs, features.offset])
        design = LINEAR.prepare(Table.of(x)).x
        return cls(feature_map, np.linalg.lstsq(design, learned, rcond=1e-6)[0])

    @property
    def num_inputs(self) -> int:
        """That the network reads."""
        return len(self.projection) - 1

    def features(self, x: Float[Any, "rows inputs"]) -> Features:
        size = 64 if len(x) <= 256 else 4096  # the only shapes that are compiled
        padded = np.zeros((max(1, -(-len(x) // size)), size, self.num_inputs), np.float32)
        padded.reshape(padded.shape[0] * size, -1)[: len(x)] = x[:, : self.num_inputs]
        blocks = [_features(self.feature_map, block) for block in padded]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, dtype=float)[: len(x)], *blocks)

    def prepare(self, rows: Table) -> Table:
        features = self.features(rows.x)
        read, later = np.split(rows.x, [self.num_inputs], axis=1)
        x = np.column_stack([np.ones(rows.num_rows), read, features.inputs, later])
        rows = rows._replace(x=x, log_amplitudes=features.log_amplitudes)
        return rows.plus("offset", features.offset).plus("log_noise", features.log_noise)

    def average_slopes(self, num_coefficients: int) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the shift that take its coefficients to those of a line in [1, x], with φ and m projected."""
        first = len(self.projection)
        learned = slice(first, first + NUM_FEATURES)
        matrix = np.delete(np.eye(num_coefficients), learned, axis=0)
        matrix[:first, learned] = self.projection[:, :NUM_FEATURES]
        shift = np.pad(self.projection[:, NUM_FEATURES:], ((0, len(matrix) - first), (0, 0)))
        return matrix, shift
