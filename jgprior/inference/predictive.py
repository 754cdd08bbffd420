"""The predictive distribution of some rows, as a finite mixture of one likelihood."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jgprior.inference.linear import coefficient_places, count_own, own_parameters
from jgprior.models.box_cox import BoxCox, WarpedNormal
from jgprior.models.likelihoods import Likelihood
from jgprior.models.likelihoods.base import special
from jgprior.priors.gaussians import Gaussians, lower_root

_FEW_ROWS, MANY_ROWS = 32, 2048
"""The two sizes of block that are ever compiled."""
_FEW_ATOMS, _ATOMS_AT_ONCE = (16, 64), 128
_FEW_CELLS, _MANY_CELLS = 1024, 2**16
_NEWTON_STEPS = 10


class Draws(NamedTuple):
    """How many joint draws are wanted, and their source."""

    size: int
    rng: np.random.Generator

    def choices(self, log_weights: Float[Any, "n options"], *, together: bool = False) -> Int[Any, "n draws"]:
        """By each row's own weights. `together`, rows with the same weights make the same choices."""
        totals = np.cumsum(np.exp(log_weights - log_weights.max(1, keepdims=True)), axis=1)
        rows = np.arange(len(totals))[:, None]
        levels = self.rng.random((1 if together else len(rows), self.size))
        places = np.searchsorted((rows + totals / totals[:, -1:]).ravel(), rows + levels, side="right")
        return np.minimum(places - rows * totals.shape[1], totals.shape[1] - 1)


class Predictive(NamedTuple):
    """Σₛ weightₛ·p(y | outputsₛ, ownₛ). Every array has the axes [atoms, rows]."""

    likelihood: Likelihood
    log_weights: Float[Any, "atoms rows"]
    outputs: Float[Any, "atoms rows ..."]
    own: dict[str, Any]
    column: Float[Any, "atoms rows"]

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        log_weights: Any,
        outputs: Any,
        own: dict[str, Any],
        column: Any,
        log_noise: Any = 0.0,
    ) -> "Predictive":
        """From each atom's parameters, and each row's column and addition to `log_scale`."""
        shape = outputs.shape[:2]
        own = {name: np.broadcast_to(value[:, None], (*shape, *value.shape[1:])) for name, value in own.items()}
        own |= {"log_scale": own["log_scale"] + log_noise} if "log_scale" in own else {}
        return cls(
            likelihood, np.broadcast_to(log_weights[:, None], shape), outputs, own, np.broadcast_to(column, shape)
        )

    def widened(self, variance: Any, nodes: Any) -> "Predictive":
        """With normal doubt about the outputs: exactly for normal noise, else at each atom's standard `nodes`."""
        if self.likelihood.is_normal:
            scale = np.exp(self.own["log_scale"]) if self.own else np.asarray(self.likelihood.noise_scale)  # type: ignore[attr-defined]
            return self._replace(column=np.sqrt(self.column**2 + variance / scale**2))
        noise = (np.sqrt(variance)[..., None] * nodes[:, None]).reshape(self.outputs.shape)
        return self._replace(outputs=self.outputs + noise)

    def moved(self, shifts: Float[Any, "atoms rows outputs"]) -> "Predictive":
        return self._replace(outputs=self.outputs + shifts.reshape(self.outputs.shape))

    def of_atoms(self, places: Any) -> "Predictive":
        return Predictive(self.likelihood, *jax.tree.map(lambda leaf: leaf[places], self[1:]))

    def unwarped(self, box_cox: BoxCox | None) -> "Predictive":
        """From the scale on which the noise is normal, to the target's own."""
        if box_cox is None:
            return self
        own = self.own | {"power": np.broadcast_to(box_cox.power, self.column.shape)}
        return self._replace(likelihood=WarpedNormal(box_cox.amounts), own=own)

    def without_own_rows(self, y: np.ndarray, power: Any) -> "Predictive":
        """Leave-one-out by truncated importance sampling, for draws that saw each row's likelihood to this power."""
        count = len(self.log_weights)
        ratios = power * self.ask(atom_losses, y).T[:count]
        return self._replace(log_weights=np.minimum(ratios, np.logaddexp.reduce(ratios) - np.log(count) / 2))

    @staticmethod
    def joined(parts: "list[Predictive]") -> "Predictive":
        arrays = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(part[1:] for part in parts))
        return Predictive(parts[0].likelihood, *arrays)

    def ask(self, question: Any, values: Any = None) -> Any:
        """`question(predictive, values)` over blocks of a fixed shape, so that it compiles once."""
        count, rows = self.column.shape
        size = _FEW_ROWS if rows < MANY_ROWS else MANY_ROWS
        step = next((few for few in _FEW_ATOMS if count <= few), _ATOMS_AT_ONCE)
        atoms = np.arange(-(-count // step) * step) % count

        def block(start: int) -> Any:
            places = np.minimum(np.arange(start, start + size), rows - 1)
            columns = places if start + size > rows else slice(start, start + size)
            log_weights, *arrays = jax.tree.map(lambda leaf: np.asarray(leaf[:, columns][atoms], float), self[1:])
            log_weights[count:] = -np.inf
            return question(
                Predictive(self.likelihood, log_weights, *arrays), None if values is None else values[places]
            )

        return np.concatenate([block(start) for start in range(0, rows, size)])[:rows]

    def by_atom(self, question: Any, rng: np.random.Generator) -> Any:
        """`question(cells, seed)` of every atom and row by itself, over blocks of a fixed shape."""
        shape, count = self.column.shape, self.column.size
        size = _FEW_CELLS if count <= 8 * _FEW_CELLS else _MANY_CELLS

        def block(start: int) -> Any:
            places = np.unravel_index(np.minimum(np.arange(start, start + size), count - 1), shape)
            cells = jax.tree.map(lambda leaf: np.asarray(leaf[places], float), self[1:])
            return question(Predictive(self.likelihood, *cells), rng.integers(2**62))

        answers = np.concatenate([block(start) for start in range(0, count, size)])[:count]
        return answers.reshape(*shape, *answers.shape[1:])

    def each(self, method: str, *values: Any, with_column: bool = True) -> Any:
        """A method of the likelihood, at every atom and row."""

        def one(own: Any, outputs: Any, column: Any, *values: Any) -> Any:
            return getattr(self.likelihood, method)(own, outputs, *values, *[column] * with_column)

        return jax.vmap(jax.vmap(one), (0, 0, 0, *[None] * len(values)))(self.own, self.outputs, self.column, *values)

    def average(self, values: Any) -> Any:
        return jnp.sum(jax.nn.softmax(self.log_weights, axis=0).T * values.T, axis=-1).T


@jax.jit
def losses(found: Predictive, y: Any) -> Float[Any, "rows"]:
    return -jax.nn.logsumexp(jax.nn.log_softmax(found.log_weights, axis=0) - found.each("loss", y), axis=0)


@jax.jit
def atom_losses(found: Predictive, y: Any) -> Float[Any, "rows atoms"]:
    return found.each("loss", y).T


@jax.jit
def probabilities(found: Predictive, _: Any = None) -> Float[Any, "rows classes"]:
    return found.average(found.each("probabilities", with_column=False))


@jax.jit
def expected(cells: Predictive, _: Any) -> Float[Any, "cells ..."]:
    """The target, or the probabilities of its classes."""
    if cells.likelihood.has_classes:
        return jax.vmap(cells.likelihood.probabilities)(cells.own, cells.outputs)
    return jax.vmap(cells.likelihood.moments)(cells.own, cells.outputs, cells.column)[0]


@jax.jit
def outcomes(cells: Predictive, seed: Any) -> Float[Any, "cells"]:
    return cells.likelihood.draw(jax.random.key(seed), cells.own, cells.outputs, cells.column)


@np.errstate(over="ignore")
def cdf(found: Predictive, y: Any) -> Float[Any, "rows"]:
    weights = np.exp(found.log_weights - found.log_weights.max(0))
    return np.sum(weights * found.likelihood.cdf(found.own, found.outputs, y, found.column), 0) / weights.sum(0)


@jax.jit
def mean_and_sd(found: Predictive, _: Any = None) -> Float[Any, "rows 2"]:
    means, variances = found.each("moments")
    mean = found.average(means)
    return jnp.stack([mean, jnp.sqrt(found.average((means - mean) ** 2 + variances))], -1)


@np.errstate(all="ignore")
def quantile(found: Predictive, level: Any) -> Float[Any, "rows"]:
    """The least y at which each row's cdf reaches its level, by Newton's method inside a bracket."""
    (mean, sd), is_discrete = np.asarray(mean_and_sd(found)).T, found.likelihood.is_discrete
    # Cantelli's inequality brackets it. Halving on the scale of arcsinh copes with a bracket of any size.
    low, high = np.fmax(mean - sd / np.sqrt(level), -1e15), np.fmin(mean + sd / np.sqrt(1 - level), 1e15)
    low, high = (np.maximum(np.floor(low) - 1, -1), np.ceil(high)) if is_discrete else (low, high)
    uncensored = found._replace(column=np.ones_like(found.column)) if found.likelihood.is_censored else found
    guess = mean + sd * special().ndtri(level)
    for count in range(64 + _NEWTON_STEPS):
        enough = 1 if is_discrete else 1e-6 * np.fmin(sd, np.abs(low) + np.abs(high) + 1e-9)
        if not (is_open := high - low > enough).any():
            break
        is_usable = (low < guess) & (guess < high) & (count < _NEWTON_STEPS)
        middle = np.where(is_usable, guess, np.sinh((np.arcsinh(low) + np.arcsinh(high)) / 2))
        middle = np.clip(np.round(middle), low + 1, high - 1) if is_discrete else middle
        excess = cdf(found, middle) - level
        step = excess * np.exp(losses(uncensored, middle))
        low, high = np.where(is_open & (excess < 0), middle, low), np.where(is_open & (excess >= 0), middle, high)
        if is_discrete:
            guess, low = middle - np.floor(step), np.where(is_open & (excess >= 0) & (step < 1), middle - 1, low)
        else:
            guess, is_found = middle - step, is_open & (np.abs(step) < 1e-4 * np.fmin(sd, np.abs(middle)))
            low, high = np.where(is_found, guess, low), np.where(is_found, guess, high)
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
        # Twice over, and at least a block of them, so that any doubt about the outputs has nodes enough.
        thetas = np.tile(thetas, (1 if len(thetas) % 2 == 0 and len(thetas) >= 64 else 2 * -(-32 // len(thetas)), 1))
        return cls(np.zeros(len(thetas)), thetas, even_normals(len(thetas), count_own(likelihood)[0]))

    @classmethod
    def of(cls, likelihood: Likelihood, found: Gaussians, count: float, *, whole: bool = False) -> "Atoms":
        """About `count` atoms. One output needs no draws of its coefficients, unless they are wanted `whole`."""
        (outputs, own), size = count_own(likelihood), found.means.shape[1]
        places = coefficient_places(likelihood, size).ravel()
        drawn, order = size if whole or outputs > 1 else own, np.r_[outputs : outputs + own, places]
        roots = lower_root(found.roots[:, order])[:, np.argsort(order)]
        # By the root of the weight, so that a light component still covers its share of the tails.
        counts = 2 * np.maximum(np.round(count / 2 * found.weights**0.5 / np.sum(found.weights**0.5)), 1).astype(int)
        components = np.repeat(np.arange(len(counts)), counts)
        noise = [even_normals(each, drawn + outputs) for each in counts]
        thetas = [
            mean + each[:, :drawn] @ root[:, :drawn].T
            for mean, root, each in zip(found.means, roots, noise, strict=True)
        ]
        leftover = None if drawn == size else roots[:, places, drawn:]
        log_weights = (found.log_weights - np.log(counts))[components]
        return cls(log_weights, np.concatenate(thetas), np.concatenate(noise)[:, drawn:], components, leftover)

    def predictive(
        self,
        likelihood: Likelihood,
        x: Any,
        column: Any,
        offset: Any = 0.0,
        log_noise: Any = 0.0,
        doubt: Any = 0.0,
        taken: Float[Any, "rows outputs coefficients"] | None = None,
    ) -> Predictive:
        """`taken` times the flattened coefficients is subtracted from the outputs."""
        outputs, own = count_own(likelihood)
        design = np.column_stack([np.ones(len(x)), x])
        coefficients = self.thetas[:, coefficient_places(likelihood, self.thetas.shape[1])]
        values = np.tensordot(design, coefficients, (1, 1)).swapaxes(0, 1) + offset
        if taken is not None:
            values -= np.tensordot(coefficients.reshape(len(coefficients), -1), taken, (1, 2))
        values = values.reshape(len(self.thetas), len(x), *likelihood.output_shape)
        parameters = own_parameters(likelihood, self.thetas[:, outputs : outputs + own])
        predictive = Predictive.of(likelihood, self.log_weights, values, parameters, column, log_noise)
        if self.leftover is not None:
            design = design if taken is None else design - taken[:, 0]
            doubt = doubt + np.sum((design @ self.leftover) ** 2, -1)[self.components]
        elif not np.any(doubt):
            return predictive
        return predictive.widened(np.broadcast_to(doubt, values.shape[:2]), self.nodes)


def lam_slopes(log_weights: np.ndarray, training: np.ndarray, test: np.ndarray) -> np.ndarray:
    """The derivative in λ of each test row's loss under the model average: −Cov(p, S)/E p.

    `training` is each draw's total loss, which is −S, and `test` the losses as [rows, draws].
    """
    normalised = lambda logs: np.exp(logs - np.logaddexp.reduce(logs, axis=-1, keepdims=True))
    return np.sum((normalised(log_weights - test) - normalised(log_weights)) * (training - training.mean()), axis=-1)
