"""Choosing λ and a prior's strength by cross-validation."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jgprior import _defaults as defaults
from jgprior._core.batches import Rows, count_rows, row_bytes, take_rows
from jgprior._core.checks import as_float, check_counts, check_range
from jgprior._core.gaussian import Gaussian
from jgprior._core.precision import precise_jit
from jgprior._core.trees import flatten, parameter_axis, ravel, unflatten_samples
from jgprior._core.types import Batch, Key, LossFn, Scalar, Theta, Thetas, Vector
from jgprior.errors import InputError
from jgprior.inference import curvature
from jgprior.inference.energy import Energy
from jgprior.inference.geometry import MAX_DENSE
from jgprior.inference.map import MAP, Newton, suited
from jgprior.inference.method import Checked, strongly_typed
from jgprior.inference.posterior import Posterior
from jgprior.inference.prediction import model_average_loss
from jgprior.inference.quasi_newton import bfgs
from jgprior.inference.ridge_path import by_likelihood
from jgprior.models.references import PERTURBED, TAUGHT, origin
from jgprior.priors import Prior, Tilted
from jgprior.priors.tilted import has_kinks, is_proper
from jgprior.regularizers import JensenGap

_TOLERANCE = 1e-6
_NUM_DRAWS, _PROBES, _MAX_RESCALINGS = 256, 16, 20
_DEFAULT_STRENGTHS = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)


class CrossValidation(Checked):
    lams: Float[Array, "lams"]
    strengths: Float[Array, "strengths"]
    fold_losses: Float[Array, "lams strengths folds"]
    """The mean validation loss of each fold's model average; or of its mode, if there is one λ."""
    fold_sizes: Float[Array, "folds"]
    converged: Array
    """Per candidate: did every fold's fit converge?"""
    fits: Float[Array, "candidates folds+1 d"] | None = None
    """If kept: each candidate's flattened θ without each fold, and last with all rows."""
    posterior: Posterior | None = None
    """On all rows, at the chosen λ and strength."""

    @property
    def loss(self) -> Float[Array, "lams strengths"]:
        return self.fold_losses @ self.fold_sizes / self.fold_sizes.sum()

    @property
    def stderr(self) -> Float[Array, "lams strengths"]:
        """From the spread between folds. Folds share training rows, so it is a rough guide."""
        return self.fold_losses.std(-1, ddof=1) / len(self.fold_sizes) ** 0.5

    @property
    def best(self) -> tuple[Array, ...]:
        """λ = 1, if it is a candidate, stands unless another gains over two standard errors, paired by fold."""
        losses = jnp.where(jnp.isnan(self.loss), jnp.inf, self.loss)
        least = jnp.unravel_index(jnp.argmin(losses), losses.shape)
        at_one = jnp.where(self.lams[:, None] == 1, losses, jnp.inf)
        plain = jnp.unravel_index(jnp.argmin(at_one), losses.shape)
        error = jnp.std(self.fold_losses[plain] - self.fold_losses[least], ddof=1) / len(self.fold_sizes) ** 0.5
        stands = at_one.min() - losses.min() <= 2 * error
        return tuple(jnp.where(stands, *indices) for indices in zip(plain, least, strict=True))

    @property
    def lam(self) -> Scalar:
        return self.lams[self.best[0]]

    @property
    def strength(self) -> Scalar:
        return self.strengths[self.best[1]]

    def average(self, like: Theta, *, per_fold: bool = False) -> Thetas:
        """100 θ that repeat the candidates' fits in proportion to their likelihood on the validation rows.

        Averaging over them predicts better than the one best candidate, whose choice is noisy.
        """
        if self.fits is None:
            raise InputError("The fits were not kept. Pass keep_fits=True.")
        chosen = by_likelihood((self.fold_losses @ self.fold_sizes).ravel())
        if per_fold:
            return eqx.filter_vmap(lambda fits: unflatten_samples(fits, like), out_axes=parameter_axis)(
                self.fits[chosen, :-1]
            )
        return unflatten_samples(self.fits[chosen, -1], like)

    def failure(self) -> str | None:
        finite = jnp.isfinite(self.loss).any()
        return None if finite else "Every candidate's validation loss is NaN or infinite. Check the data and `init`."

    def problems(self) -> list[str]:
        if self.converged.all():
            return []
        chosen = "but not the chosen one" if self.converged[self.best] else "the chosen one among them"
        return [
            f"In cross-validation, the fits of {(~self.converged).sum()} of {self.converged.size} candidates did "
            f"not converge, {chosen}. Use a proper base, standardise the features, or use float64."
        ]


def assign_folds(key: Key, n: int, num_folds: int, groups: Any = None) -> Int[Array, "n"]:
    """A random fold for each row; the rows of one group stay together."""
    check_counts(2, num_folds=num_folds)
    if groups is not None and np.shape(groups) != (n,):
        raise InputError(f"`groups` needs one label for each of {n} rows, but has shape {np.shape(groups)}.")
    labels = np.arange(n) if groups is None else np.unique(np.asarray(groups), return_inverse=True)[1]
    count = int(labels.max()) + 1
    if count < num_folds:
        raise InputError(f"{num_folds} folds need as many {'rows' if groups is None else 'groups'}, not {count}.")
    return jax.random.permutation(key, count)[labels] % num_folds


def _inverse_hessian(energy: Energy, z: Vector) -> Any:
    """One fold's, which serves them all. None for a problem that needs L-BFGS and its checks."""
    if len(z) > curvature.MAX_FOR_NEWTON or has_kinks(energy.posterior.prior) or not is_proper(energy.posterior.prior):
        return None
    root = curvature.Spectrum.of(energy.exactly(curvature.quadratic_model, z)[2]).inverse_root()
    return root @ root.T


def _gaussian_draws(energy: Energy, mode: Vector) -> Float[Array, "draws d"]:
    """From Laplace's fit, rescaled until the energy rises as it should: at a kink the Hessian says too little."""
    key, f = jax.random.key(0), lambda z: energy(z)
    if len(mode) <= MAX_DENSE:
        root = curvature.Spectrum.of(curvature.quadratic_model(f, mode)[2]).inverse_root()
    else:
        root = jax.lax.rsqrt(jnp.abs(curvature.hessian_diagonal(f, mode, key)) + 1e-12)
    noise = jax.random.normal(key, (_NUM_DRAWS // 2, len(mode)), mode.dtype)
    noise = jnp.stack([noise, -noise], axis=1).reshape(_NUM_DRAWS, -1)
    offsets, wanted = Gaussian(mode, root).offset(noise), jnp.sum(noise[:_PROBES] ** 2) / (2 * _PROBES)

    def rescale(state: Any) -> Any:
        scale, _, count = state
        rise = jax.vmap(f)(mode + scale * offsets[:_PROBES]).mean() - f(mode)
        factor = jnp.clip(jnp.nan_to_num(jnp.sqrt(wanted / rise), nan=0), 0.1, 2)
        return scale * factor, jnp.abs(factor - 1) > 0.05, count + 1

    first = jnp.ones((), mode.dtype), jnp.asarray(True), 0
    return mode + jax.lax.while_loop(lambda state: state[1] & (state[2] < _MAX_RESCALINGS), rescale, first)[0] * offsets


class Search(eqx.Module):
    """Fits of `make_posterior(fold, lam, strength)`, which gives that fold's rows no weight, scored on those rows.

    One step fits every fold of one candidate, from the largest strength down.
    """

    make_posterior: Callable[[Any, Scalar, Scalar], Posterior]
    init: Theta
    folds: Int[Array, "n"]
    num_folds: int = eqx.field(static=True)
    lams: Float[Array, "lams"]
    strengths: Float[Array, "strengths"]
    method: Any
    keep_fits: bool = eqx.field(static=True, default=False)
    warm_start: bool | None = eqx.field(static=True, default=None)
    averages: bool = eqx.field(static=True, default=False)
    """Score each fit's model average. A mode hardly depends on λ, so it cannot choose that."""

    @property
    def total_steps(self) -> int:
        return len(self.lams) * len(self.strengths)

    @eqx.filter_jit
    def start(self) -> tuple[Any, Any]:
        starts = jnp.tile(flatten(self.init), (self.num_folds + self.keep_fits, 1))
        zeros = jnp.zeros((self.total_steps, len(starts)), jnp.result_type(float, starts))
        fits = jnp.tile(starts, (self.total_steps, 1, 1)) if self.keep_fits else None
        return strongly_typed((starts, (zeros, zeros > 0, fits)))

    @precise_jit
    def advance(self, state: Any, begin: Any, end: Any) -> Any:
        make_posterior, init, folds = self.make_posterior, self.init, self.folds
        example, unravel = make_posterior(0, self.lams[0], self.strengths[0]), ravel(init)[1]
        method = suited(dataclasses.replace(self.method, tolerance=_TOLERANCE), example, init)
        is_newton = isinstance(method, Newton)
        warm_start = is_newton or example.has_one_mode if self.warm_start is None else self.warm_start
        shares_hessian = warm_start and (is_newton or method.is_lbfgs)

        def score(fold: Any, start: Vector, candidate: Any, inverse: Any) -> tuple[Scalar, Array, Vector]:
            posterior = make_posterior(fold, *candidate)
            energy = method.energy(posterior, unravel(start))
            if inverse is None:
                fit = method.finish(energy, method.iterate(jax.random.key(0), energy))
                z, converged = flatten(fit.theta), fit.converged
            else:
                z, converged, _ = bfgs(
                    jax.value_and_grad(lambda z: energy(z)), start, inverse, method.max_steps, _TOLERANCE
                )
            losses = Rows(posterior.data).losses(posterior.loss_fn, unravel(z))
            return jnp.mean(losses, where=folds == fold), converged, z

        def average_loss(fold: Any, mode: Vector, candidate: Any) -> Scalar:
            posterior = make_posterior(fold, *candidate)
            thetas = unflatten_samples(_gaussian_draws(Energy(posterior, init), mode), init)
            return model_average_loss(posterior.loss_fn, thetas, posterior.data, weights=folds == fold)

        # Folds need about as many steps as each other, so they share a vmap. Candidates do not.
        def every_fold(step: Any, state: Any) -> Any:
            (starts, tables), index = state, self.total_steps - 1 - step
            candidate = self.lams[index // len(self.strengths)], self.strengths[index % len(self.strengths)]
            inverse = (
                _inverse_hessian(Energy(make_posterior(0, *candidate), init), starts[0]) if shares_hessian else None
            )
            losses, converged, fits = jax.vmap(score, (0, 0, None, None))(
                jnp.arange(len(starts)), starts, candidate, inverse
            )
            if self.averages:
                losses = jax.lax.map(
                    lambda each: average_loss(each[0], each[1], candidate), (jnp.arange(len(fits)), fits)
                )
            results = losses, converged, fits if self.keep_fits else None
            tables = jax.tree.map(lambda table, row: table.at[index].set(row.astype(table.dtype)), tables, results)
            return jnp.where(converged[:, None], fits, starts) if warm_start else starts, tables

        return jax.lax.fori_loop(begin, end, every_fold, state)

    @eqx.filter_jit
    def finish(self, state: Any) -> CrossValidation:
        (losses, converged, fits), shape = state[1], (len(self.lams), len(self.strengths), -1)
        sizes = jnp.bincount(self.folds, length=self.num_folds).astype(losses.dtype)
        losses, converged = losses[:, : self.num_folds].reshape(shape), converged.reshape(shape).all(-1)
        return CrossValidation(self.lams, self.strengths, losses, sizes, converged, fits)


@eqx.filter_jit
def score_candidates(
    make_posterior: Callable[[Any, Scalar, Scalar], Posterior],
    init: Theta,
    folds: Int[Array, "n"],
    num_folds: int,
    lams: Float[Array, "lams"],
    strengths: Float[Array, "strengths"],
    method: Any,
    keep_fits: bool = False,
    warm_start: bool | None = None,
) -> CrossValidation:
    """A whole `Search`, as one compiled program."""
    search = Search(
        make_posterior, init, folds, num_folds, lams, strengths, method, keep_fits, warm_start, len(lams) > 1
    )
    return search.finish(search.advance(search.start(), 0, search.total_steps))


def check_not_taught(reference: Any) -> None:
    if origin(reference) == TAUGHT:
        raise InputError(
            "The reference's teacher has seen the validation rows. Use one fitted to other rows, or a grid."
        )


def _reference_folds(data: Batch, reference: Batch, folds: Any) -> np.ndarray:
    """For each reference row, the fold of the data row that it copies, or −1."""
    check_not_taught(reference)
    if origin(reference) == PERTURBED:
        repeated = take_rows(tuple(data)[1:], np.arange(count_rows(reference)) % len(folds))
        if count_rows(reference) % len(folds) or not eqx.tree_equal(repeated, tuple(reference)[1:]):
            raise InputError("A perturbed reference must be made from `data` itself, so that its folds are known.")
        return np.resize(folds, count_rows(reference))
    copies = defaultdict(list)
    for row, fold in zip(row_bytes(data), np.asarray(folds), strict=True):
        copies[row].append(fold)
    return np.array([copies[row].pop(0) if copies.get(row) else -1 for row in row_bytes(reference)])


class _Candidates(eqx.Module):
    loss_fn: LossFn
    data: Batch
    reference: Batch
    folds: Any
    reference_folds: Any
    make_prior: Any

    def __call__(self, fold: Any, lam: Scalar, strength: Scalar) -> Posterior:
        training = self.folds != fold
        prior = self.make_prior(self.reference, self.reference_folds != fold, lam, strength * training.mean())
        return Posterior(self.loss_fn, prior, self.data, lam, weights=training)


def _jensen_gap_prior(
    loss_fn: LossFn, base: Prior, spare: Any, reference: Batch, weights: Any, lam: Any, strength: Any
) -> Prior:
    return Tilted(base, JensenGap(loss_fn, reference, lam, weights=weights), strength, spare=spare)


def cross_validate(
    key: Key,
    loss_fn: LossFn,
    prior: Prior | Callable[[Batch, Any, Scalar, Scalar], Prior],
    data: Batch,
    init: Theta,
    *,
    lams: Sequence[float] | ArrayLike = (1.0,),
    strengths: Sequence[float] | ArrayLike | None = None,
    reference: Batch | None = None,
    groups: Any = None,
    num_folds: int = defaults.NUM_FOLDS,
    spare: Iterable[str] = (),
    max_steps: int = MAP.max_steps,
    keep_fits: bool = False,
    warm_start: bool | None = None,
) -> CrossValidation:
    """Choose λ and the strength of a tilt by cross-validation.

    With several λ it scores the model average of a Gaussian about each mode, and keeps λ = 1 unless the data clearly
    prefer another. With one λ it scores the modes.

    The result has `.lam`, `.strength`, the table `.loss` with its `.stderr`, and the chosen `.posterior`.

    Args:
        prior: The base, to be tilted by the Jensen gap. For any other family, a function
            `(reference, weights, lam, strength) -> prior` that gives the reference's rows those weights.
        strengths: For all n rows; a fold uses its share. The default runs from 0.01·n to 30·n. Zero, which
            leaves the base alone, is always a candidate.
        reference: The default is `data`. Rows that copy a validation row are left out of that fold's.
        groups: One label per row. A group is never split between folds.
        keep_fits: Also fit every candidate to all rows, for `.average(init)`.
        warm_start: Start each fit from that of the next larger strength, and, for up to 256 parameters, from
            its Hessian. It is far faster on many rows, but if the posterior has several modes it may reach
            another one than a fit from `init` does. By default it is on for linear models with a smooth prior.
    """
    data = Rows.checked("data", loss_fn, data).batch
    n = count_rows(data)
    folds = assign_folds(key, n, num_folds, groups)
    strengths = n * np.array(_DEFAULT_STRENGTHS) if strengths is None else np.ravel(strengths)
    check_range("lams", np.asarray(lams))
    check_range("strengths", strengths)
    if isinstance(prior, Prior):
        prior = eqx.Partial(_jensen_gap_prior, loss_fn, prior, (spare,) if isinstance(spare, str) else tuple(spare))
    shared = folds if reference is None else _reference_folds(data, reference, folds)
    reference = data if reference is None else jax.tree.map(jnp.asarray, reference)
    candidates = _Candidates(loss_fn, data, reference, folds, jnp.asarray(shared), prior)
    grid = as_float(np.ravel(lams)), as_float(np.union1d([0.0], strengths))
    method = MAP(max_steps=max_steps)
    result = score_candidates(candidates, init, folds, num_folds, *grid, method, keep_fits, warm_start)
    posterior = Posterior(loss_fn, prior(reference, None, result.lam, result.strength), data, result.lam)
    return dataclasses.replace(result, posterior=posterior).reported()
