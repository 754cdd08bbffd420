"""The predictive distribution of some rows, as a finite mixture of one likelihood."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jgprior.models.box_cox import BoxCox, WarpedNormal
from jgprior.models.layout import Dispersion, coefficient_indices, dispersion_by_name, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.likelihoods.base import special
from jgprior.models.predictors import LINEAR
from jgprior.models.table import Table, or_zero
from jgprior.priors.gaussians import Gaussians, lower_root

_FEW_ROWS, MANY_ROWS = 32, 2048
"""The two sizes of block that are ever compiled."""
_FEW_ATOMS, _ATOMS_AT_ONCE = (16, 64), 128
_FEW_PAIRS, _MANY_PAIRS = 1024, 2**16
_NEWTON_STEPS = 10


class Draws(NamedTuple):
    """How many joint draws are wanted, and their source."""

    size: int
    rng: np.random.Generator

    def choices(self, log_weights: Float[Any, "n options"], *, together: bool = False) -> Int[Any, "n draws"]:
        """By each row's weights. `together`, rows with the same weights make the same choices."""
        totals = np.cumsum(np.exp(log_weights - log_weights.max(1, keepdims=True)), axis=1)
        rows = np.arange(len(totals))[:, None]
        levels = self.rng.random((1 if together else len(rows), self.size))
        indices = np.searchsorted((rows + totals / totals[:, -1:]).ravel(), rows + levels, side="right")
        return np.minimum(indices - rows * totals.shape[1], totals.shape[1] - 1)


Question = Callable[["Predictive", Any], Any]
"""From a predictive distribution and a value for each row, to an answer for each row."""


class Predictive(NamedTuple):
    """Σₛ weightₛ·p(y | outputsₛ, dispersionₛ). Every array has the axes [atoms, rows]."""

    likelihood: Likelihood
    log_weights: Float[Any, "atoms rows"]
    outputs: Float[Any, "atoms rows ..."]
    dispersion: Dispersion
    column: Float[Any, "atoms rows"]

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        log_weights: Any,
        outputs: Any,
        dispersion: Dispersion,
        column: Any,
        log_noise: Any = 0.0,
    ) -> "Predictive":
        """From each atom's parameters, and each row's column and addition to `log_scale`."""
        shape = outputs.shape[:2]
        dispersion = {
            name: np.broadcast_to(value[:, None], (*shape, *value.shape[1:])) for name, value in dispersion.items()
        }
        if "log_scale" in dispersion:
            dispersion["log_scale"] = dispersion["log_scale"] + log_noise
        return cls(
            likelihood,
            np.broadcast_to(log_weights[:, None], shape),
            outputs,
            dispersion,
            np.broadcast_to(column, shape),
        )

    def widened(self, variance: Any, nodes: Any) -> "Predictive":
        """With a normal error in the outputs: exactly for normal noise, else at each atom's standard `nodes`."""
        if self.likelihood.is_normal:
            scale = np.exp(self.dispersion["log_scale"]) if self.dispersion else np.asarray(self.likelihood.noise_scale)  # type: ignore[attr-defined]
            return self._replace(column=np.sqrt(self.column**2 + variance / scale**2))
        noise = (np.sqrt(variance)[..., None] * nodes[:, None]).reshape(self.outputs.shape)
        return self._replace(outputs=self.outputs + noise)

    def moved(self, shifts: Float[Any, "atoms rows outputs"]) -> "Predictive":
        return self._replace(outputs=self.outputs + shifts.reshape(self.outputs.shape))

    def of_atoms(self, indices: Any) -> "Predictive":
        return Predictive(self.likelihood, *jax.tree.map(lambda leaf: leaf[indices], self[1:]))

    def of_rows(self, indices: Any) -> "Predictive":
        return Predictive(self.likelihood, *jax.tree.map(lambda leaf: leaf[:, indices], self[1:]))

    def unwarped(self, box_cox: BoxCox | None) -> "Predictive":
        """From the scale on which the noise is normal, to the target's scale."""
        if box_cox is None:
            return self
        dispersion = self.dispersion | {"power": np.broadcast_to(box_cox.power, self.column.shape)}
        return self._replace(likelihood=WarpedNormal(box_cox.amounts), dispersion=dispersion)

    def leave_one_out(self, y: np.ndarray, power: Any) -> "Predictive":
        """Leave-one-out by truncated importance sampling, for draws that saw each row's likelihood to this power."""
        count = len(self.log_weights)
        ratios = power * self.ask(atom_losses, y).T[:count]
        return self._replace(log_weights=np.minimum(ratios, np.logaddexp.reduce(ratios) - np.log(count) / 2))

    @staticmethod
    def joined(mixtures: "list[Predictive]") -> "Predictive":
        if len(mixtures) == 1:
            return mixtures[0]
        arrays = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(mixture[1:] for mixture in mixtures))
        return Predictive(mixtures[0].likelihood, *arrays)

    def ask(self, question: Question, values: Any = None, *, least_rows: int = _FEW_ROWS) -> Any:
        """`question(predictive, values)` over blocks of a fixed shape, so that it compiles once."""
        count, rows = self.column.shape
        size = least_rows if rows < MANY_ROWS else MANY_ROWS
        step = next((few for few in _FEW_ATOMS if count <= few), _ATOMS_AT_ONCE)
        atoms = np.arange(-(-count // step) * step) % count

        def block(start: int) -> Any:
            indices = np.minimum(np.arange(start, start + size), rows - 1)
            columns = indices if start + size > rows else slice(start, start + size)
            log_weights, *arrays = jax.tree.map(lambda leaf: np.asarray(leaf[:, columns][atoms], float), self[1:])
            log_weights[count:] = -np.inf
            return question(
                Predictive(self.likelihood, log_weights, *arrays), None if values is None else values[indices]
            )

        return np.concatenate([block(start) for start in range(0, rows, size)])[:rows]

    def by_atom(self, question: Question, rng: np.random.Generator) -> Any:
        """`question(pairs, seed)` of every pair of an atom and a row by itself, over blocks of a fixed shape."""
        shape, count = self.column.shape, self.column.size
        size = _FEW_PAIRS if count <= 8 * _FEW_PAIRS else _MANY_PAIRS

        def block(start: int) -> Any:
            indices = np.unravel_index(np.minimum(np.arange(start, start + size), count - 1), shape)
            pairs = jax.tree.map(lambda leaf: np.asarray(leaf[indices], float), self[1:])
            return question(Predictive(self.likelihood, *pairs), rng.integers(2**62))

        answers = np.concatenate([block(start) for start in range(0, count, size)])[:count]
        return answers.reshape(*shape, *answers.shape[1:])

    def each(self, method: str, *values: Any, with_column: bool = True) -> Any:
        """A method of the likelihood, at every atom and row."""

        def one(dispersion: Any, outputs: Any, column: Any, *values: Any) -> Any:
            return getattr(self.likelihood, method)(dispersion, outputs, *values, *[column] * with_column)

        return jax.vmap(jax.vmap(one), (0, 0, 0, *[None] * len(values)))(
            self.dispersion, self.outputs, self.column, *values
        )

    def average(self, values: Any) -> Any:
        return jnp.sum(jax.nn.softmax(self.log_weights, axis=0).T * values.T, axis=-1).T


@jax.jit
def losses(mixture: Predictive, y: Any) -> Float[Any, "rows"]:
    return -jax.nn.logsumexp(jax.nn.log_softmax(mixture.log_weights, axis=0) - mixture.each("loss", y), axis=0)


@jax.jit
def atom_losses(mixture: Predictive, y: Any) -> Float[Any, "rows atoms"]:
    return mixture.each("loss", y).T


@jax.jit
def probabilities(mixture: Predictive, _: Any = None) -> Float[Any, "rows classes"]:
    return mixture.average(mixture.each("probabilities", with_column=False))


@jax.jit
def expected(pairs: Predictive, _: Any) -> Float[Any, "pairs ..."]:
    """The target, or the probabilities of its classes."""
    if pairs.likelihood.has_classes:
        return jax.vmap(pairs.likelihood.probabilities)(pairs.dispersion, pairs.outputs)
    return jax.vmap(pairs.likelihood.moments)(pairs.dispersion, pairs.outputs, pairs.column)[0]


@jax.jit
def outcomes(pairs: Predictive, seed: Any) -> Float[Any, "pairs"]:
    return pairs.likelihood.draw(jax.random.key(seed), pairs.dispersion, pairs.outputs, pairs.column)


@np.errstate(over="ignore")
def cdf(mixture: Predictive, y: Any) -> Float[Any, "rows"]:
    weights = np.exp(mixture.log_weights - mixture.log_weights.max(0))
    return np.sum(
        weights * mixture.likelihood.cdf(mixture.dispersion, mixture.outputs, y, mixture.column), 0
    ) / weights.sum(0)


@jax.jit
def mean_and_sd(mixture: Predictive, _: Any = None) -> Float[Any, "rows 2"]:
    means, variances = mixture.each("moments")
    mean = mixture.average(means)
    return jnp.stack([mean, jnp.sqrt(mixture.average((means - mean) ** 2 + variances))], -1)


@np.errstate(all="ignore")
def quantile(mixture: Predictive, level: Any) -> Float[Any, "rows"]:
    """The least y at which each row's cdf reaches its level, by Newton's method inside a bracket."""
    (mean, sd), is_discrete = np.asarray(mean_and_sd(mixture)).T, mixture.likelihood.is_discrete
    # Cantelli's inequality brackets it. Halving on the scale of arcsinh copes with a bracket of any size.
    low, high = np.fmax(mean - sd / np.sqrt(level), -1e15), np.fmin(mean + sd / np.sqrt(1 - level), 1e15)
    low, high = (np.maximum(np.floor(low) - 1, -1), np.ceil(high)) if is_discrete else (low, high)
    uncensored = mixture._replace(column=np.ones_like(mixture.column)) if mixture.likelihood.is_censored else mixture
    guess = mean + sd * special().ndtri(level)
    for count in range(64 + _NEWTON_STEPS):
        enough = 1 if is_discrete else 1e-6 * np.fmin(sd, np.abs(low) + np.abs(high) + 1e-9)
        is_open = high - low > enough
        if not is_open.any():
            break
        is_usable = (low < guess) & (guess < high) & (count < _NEWTON_STEPS)
        middle = np.where(is_usable, guess, np.sinh((np.arcsinh(low) + np.arcsinh(high)) / 2))
        middle = np.clip(np.round(middle), low + 1, high - 1) if is_discrete else middle
        excess = cdf(mixture, middle) - level
        step = excess * np.exp(losses(uncensored, middle))
        low, high = np.where(is_open & (excess < 0), middle, low), np.where(is_open & (excess >= 0), middle, high)
        if is_discrete:
            guess, low = middle - np.floor(step), np.where(is_open & (excess >= 0) & (step < 1), middle - 1, low)
        else:
            guess, is_done = middle - step, is_open & (np.abs(step) < 1e-4 * np.fmin(sd, np.abs(middle)))
            low, high = np.where(is_done, guess, low), np.where(is_done, guess, high)
    return np.where(np.isnan(mean), np.nan, high)


@functools.lru_cache(32)
def even_normals(count: int, size: int) -> np.ndarray:
    """Points whose every column holds the same evenly spread normal quantiles, in pairs of opposite sign."""
    half = special().ndtri((np.arange(count // 2) + 0.5) / count)
    rng = np.random.default_rng(0)
    points = rng.permuted(np.tile(half / np.sqrt(np.mean(half**2)), (size, 1)), axis=1).T * rng.choice(
        [-1, 1], (len(half), size)
    )
    points = np.concatenate([points, -points])
    points.flags.writeable = False  # callers share it
    return points


class Atoms(NamedTuple):
    """Points of a linear model's θ. Where `leftover` is given, each stands for a Gaussian in the coefficients."""

    log_weights: Float[Any, "atoms"]
    thetas: Float[Any, "atoms d"]
    nodes: Float[Any, "atoms outputs"]
    components: Any = None
    leftover: Float[Any, "components coefficients coefficients"] | None = None

    @classmethod
    def of_draws(cls, likelihood: Likelihood, thetas: np.ndarray) -> "Atoms":
        # Twice over, and at least a block of them, so that any uncertainty about the outputs has nodes enough.
        thetas = np.tile(thetas, (1 if len(thetas) % 2 == 0 and len(thetas) >= 64 else 2 * -(-32 // len(thetas)), 1))
        return cls(np.zeros(len(thetas)), thetas, even_normals(len(thetas), layout_of(likelihood).outputs))

    @classmethod
    def of(cls, likelihood: Likelihood, gaussians: Gaussians, count: float, *, whole: bool = False) -> "Atoms":
        """About `count` atoms. One output needs no draws of its coefficients, unless they are wanted `whole`."""
        layout, size = layout_of(likelihood), gaussians.means.shape[1]
        indices = coefficient_indices(likelihood, size).ravel()
        num_drawn = size if whole or layout.outputs > 1 else layout.dispersions
        order = np.r_[layout.dispersion_slice, indices]
        roots = lower_root(gaussians.roots[:, order])[:, np.argsort(order)]
        # By the root of the weight, so that a light component still covers its share of the tails.
        shares = gaussians.weights**0.5 / np.sum(gaussians.weights**0.5)
        counts = 2 * np.maximum(np.round(count / 2 * shares), 1).astype(int)
        components = np.repeat(np.arange(len(counts)), counts)
        normals = [even_normals(each, num_drawn + layout.outputs) for each in counts]
        moves = [each[:, :num_drawn] @ root[:, :num_drawn].T for root, each in zip(roots, normals, strict=True)]
        thetas = gaussians.means[components] + np.concatenate(moves)
        leftover = None if num_drawn == size else roots[:, indices, num_drawn:]
        log_weights = (gaussians.log_weights - np.log(counts))[components]
        return cls(log_weights, thetas, np.concatenate(normals)[:, num_drawn:], components, leftover)

    def predictive(self, likelihood: Likelihood, rows: Table, variance: Any = 0.0) -> Predictive:
        """`variance` is added to that of each row's outputs."""
        design = LINEAR.prepare(rows).x
        coefficients = self.thetas[:, coefficient_indices(likelihood, self.thetas.shape[1])]
        outputs = np.tensordot(design, coefficients, (1, 1)).swapaxes(0, 1)
        outputs = outputs.reshape(len(self.thetas), rows.num_rows, *likelihood.output_shape)
        dispersion = dispersion_by_name(likelihood, self.thetas[:, layout_of(likelihood).dispersion_slice])
        mixture = Predictive.of(likelihood, self.log_weights, outputs, dispersion, rows.column, or_zero(rows.log_noise))
        if self.leftover is not None:
            variance = variance + np.sum((design @ self.leftover) ** 2, -1)[self.components]
        elif not np.any(variance):
            return mixture
        return mixture.widened(np.broadcast_to(variance, outputs.shape[:2]), self.nodes)


def lam_derivatives(log_weights: np.ndarray, training: np.ndarray, test: np.ndarray) -> np.ndarray:
    """The derivative in λ of each test row's loss under the model average: −Cov(p, S)/E p.

    `training` is each draw's total loss, which is −S, and `test` the losses as [rows, draws].
    """
    normalised = lambda logs: np.exp(logs - np.logaddexp.reduce(logs, axis=-1, keepdims=True))
    return np.sum((normalised(log_weights - test) - normalised(log_weights)) * (training - training.mean()), axis=-1)
