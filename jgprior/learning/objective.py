"""One task's free energy, min over q of λn·E_q L̂ + w·n·E_q J + KL(q‖base), three ways."""

import abc
import math
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.batches import Rows
from jgprior._core.checks import as_float, known_equal
from jgprior._core.precision import precisely
from jgprior._core.trees import flatten_samples, ravel, take_sample
from jgprior._core.types import Key, LossFn, Number, Scalar, Theta, Vector
from jgprior.errors import InputError
from jgprior.inference.curvature import quadratic_model
from jgprior.inference.elimination import Elimination
from jgprior.inference.newton import NewtonState, Step, newton
from jgprior.learning.tasks import Tasks
from jgprior.models.base import trait
from jgprior.models.simulators import gap_under
from jgprior.priors import Mixture
from jgprior.priors.families import GaussianFamily
from jgprior.regularizers import jensen_gap

InnerName = Literal["auto", "conjugate", "laplace", "variational", "particles"]
_MAX_FOR_FULL_RANK = 40
_MAX_NEWTON_STEPS = 100
_LEAST_PIVOT = 0.05


def given(family: Any, rows: Any) -> Any:
    """The prior for the task of these rows. A family may read a task's covariates."""
    return family.given(rows) if hasattr(family, "given") else family


class Setting(eqx.Module):
    """All that a task's posterior depends on, other than its rows."""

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

    def losses(self, flat: Vector, task: Tasks) -> Any:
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


class Inner(eqx.Module):
    """How a task's posterior is found. `local` is whatever it has to optimise."""

    def local(self, key: Key, setting: Setting, num_tasks: int) -> Any:
        return None

    @abc.abstractmethod
    def free_energy(self, key: Key, setting: Setting, local: Any, task: Tasks) -> Scalar: ...

    @abc.abstractmethod
    def draws(self, key: Key, setting: Setting, local: Any, task: Tasks) -> tuple[Any, Vector]:
        """Flattened θ from the task's posterior, and their log weights."""


def _equal_weights(draws: Any) -> tuple[Any, Vector]:
    return draws, jnp.full(len(draws), -math.log(len(draws)), draws.dtype)


def _antithetic(key: Key, count: int, like: Vector) -> Any:
    noise = jax.random.normal(key, (count // 2, len(like)), like.dtype)
    return jnp.vstack([noise, -noise])


class Laplace(Inner):
    """A Gaussian at each task's mode, for a Gaussian family and a smooth loss. Gradients follow the mode implicitly."""

    def _energy(self, setting: Setting, task: Tasks) -> Any:
        return lambda noise: setting.energy(setting.family.colour(noise), task) + noise @ noise / 2

    def _mode(self, energy: Any, start: Vector) -> Vector:
        def model(noise: Vector) -> Step:
            value, gradient, hessian = quadratic_model(energy, noise)
            return Step.of(noise, value, gradient, Elimination.of(hessian, _LEAST_PIVOT))

        unset = Elimination(jnp.outer(start, start), start[0], start[0])
        return newton(energy, NewtonState.at(start, unset), _MAX_NEWTON_STEPS, model).z

    def _solve(self, setting: Setting, task: Tasks) -> tuple[Any, Vector, Elimination]:
        """The energy; and its mode and the Hessian's factor there, which have no gradients."""
        fixed = jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf, setting)
        mode = self._mode(self._energy(fixed, task), jnp.zeros_like(ravel(setting.like)[0]))
        return self._energy(setting, task), mode, Elimination.of(jax.hessian(self._energy(fixed, task))(mode))

    def free_energy(self, key: Key, setting: Setting, local: Any, task: Tasks) -> Scalar:
        energy, mode, factor = self._solve(setting, task)
        value, gradient = jax.value_and_grad(energy)(mode)
        # A Newton step of length zero carries the mode's derivative, −H⁻¹·d∇energy.
        hessian = jax.hessian(energy)(mode - factor.solve(gradient - jax.lax.stop_gradient(gradient)))
        change = factor.tangent(hessian - jax.lax.stop_gradient(hessian)).log_determinant
        return value + (factor.log_determinant + change) / 2

    def draws(self, key: Key, setting: Setting, local: Any, task: Tasks) -> tuple[Any, Vector]:
        _, mode, factor = self._solve(setting, task)
        return _equal_weights(jax.vmap(setting.family.colour)(mode + _antithetic(key, 128, mode) @ factor.root.T))


class Conjugate(Laplace):
    """A linear-Gaussian model with a set noise scale and no tilt. One Newton step finds the mode, and is exact."""

    def _mode(self, energy: Any, start: Vector) -> Vector:
        return start - Elimination.of(jax.hessian(energy)(start)).solve(jax.grad(energy)(start))


class _Local(NamedTuple):
    mean: Any
    log_scale: Any
    mixing: Any


class Variational(Inner):
    """A Gaussian q for each task, descended together with the prior. Any inexact q only raises the objective.

    Under a Gaussian family q is over the family's own noise, so it follows the prior as that moves and shrinks.
    """

    def local(self, key: Key, setting: Setting, num_tasks: int) -> _Local:
        flat = ravel(setting.like)[0]
        mean = jnp.zeros((num_tasks, len(flat)), flat.dtype)
        if not isinstance(setting.family, GaussianFamily):
            mean += flatten_samples(setting.family.sample(key, 64)).mean(0)
        mixing = jnp.zeros((*mean.shape, len(flat)), flat.dtype) if len(flat) <= _MAX_FOR_FULL_RANK else None
        return _Local(mean, jnp.full_like(mean, -0.7), mixing)

    def _points(self, key: Key, local: _Local, count: int) -> tuple[Any, Any]:
        noise = _antithetic(key, count, local.mean)
        mixing = 0 if local.mixing is None else jnp.tril(local.mixing, -1) / len(local.mean) ** 0.5
        mixed = noise if local.mixing is None else noise + noise @ jnp.transpose(mixing)
        variances = jnp.exp(2 * local.log_scale) * (1 + (0 if local.mixing is None else jnp.sum(mixing**2, axis=1)))
        return local.mean + jnp.exp(local.log_scale) * mixed, variances

    def free_energy(self, key: Key, setting: Setting, local: _Local, task: Tasks) -> Scalar:
        (points, variances), family = self._points(key, local, 4), given(setting.family, task.rows)
        entropy = jnp.sum(local.log_scale + 0.5)
        if isinstance(family, GaussianFamily):
            energies = jax.vmap(lambda noise: setting.energy(family.colour(noise), task))(points)
            return energies.mean() + jnp.sum(local.mean**2 + variances) / 2 - entropy
        energies = jax.vmap(lambda flat: setting.energy(flat, task) - family.log_prob(ravel(setting.like)[1](flat)))(
            points
        )
        return energies.mean() - entropy - len(local.mean) * math.log(2 * math.pi) / 2

    def draws(self, key: Key, setting: Setting, local: _Local, task: Tasks) -> tuple[Any, Vector]:
        points = self._points(key, local, 128)[0]
        return _equal_weights(
            jax.vmap(setting.family.colour)(points) if isinstance(setting.family, GaussianFamily) else points
        )


class Particles(Inner):
    """q is a reweighting of draws from the prior. It suits networks with few rows per task.

    The estimate errs upward on average. The family's `sample` must be differentiable in its parameters.
    """

    num_particles: int = eqx.field(static=True, default=128)

    def _weighted(self, key: Key, setting: Setting, task: Tasks, count: int) -> tuple[Any, Vector]:
        family = given(setting.family, task.rows)
        if isinstance(family, Mixture):  # every component gets draws, so that the weights have gradients
            draws = family.over_components(lambda component: flatten_samples(component.sample(key, count)))
            draws, log_shares = draws.reshape(-1, draws.shape[-1]), jnp.repeat(jax.nn.log_softmax(family.logits), count)
        else:
            draws, log_shares = flatten_samples(family.sample(key, count)), jnp.asarray(0.0)
        return draws, log_shares - math.log(count) - jax.vmap(lambda flat: setting.energy(flat, task))(draws)

    def free_energy(self, key: Key, setting: Setting, local: Any, task: Tasks) -> Scalar:
        return -jax.nn.logsumexp(self._weighted(key, setting, task, self.num_particles)[1])

    def draws(self, key: Key, setting: Setting, local: Any, task: Tasks) -> tuple[Any, Vector]:
        draws, log_weights = self._weighted(key, setting, task, 4 * self.num_particles)
        return draws, jax.nn.log_softmax(log_weights)


def choose_inner(name: InnerName, model: Any, family: Any, tilted: bool) -> Inner:
    conjugate = trait(model, "is_quadratic") and isinstance(family, GaussianFamily) and not tilted
    if name == "conjugate" and not conjugate:
        raise InputError(
            "The conjugate form needs LinearGaussian with a noise_scale, a Gaussian family and tilt_weight=0."
        )
    if name == "conjugate" or (name == "auto" and conjugate):
        return Conjugate()
    if name == "laplace":
        if not isinstance(family, GaussianFamily):
            raise InputError("The Laplace inner step needs a Gaussian family. Use inner='variational'.")
        return Laplace()
    if name not in ("auto", "variational", "particles"):
        raise InputError(f"`inner` must be auto, conjugate, laplace, variational or particles, but got {name!r}.")
    return Particles() if name == "particles" else Variational()


def free_energies(key: Key, inner: Inner, setting: Setting, local: Any, tasks: Tasks) -> Vector:
    # Particles share one set of draws, which makes the cost of drawing independent of the number of tasks.
    keys = jax.random.split(key, len(tasks))
    keys, axis = (key, None) if isinstance(inner, Particles) else (keys, 0)
    return jax.vmap(lambda key, local, task: inner.free_energy(key, setting, local, task), (axis, 0, 0))(
        keys, local, tasks
    )


def theta_like(family: Any) -> Theta:
    """Zeros."""
    if not (hasattr(family, "log_prob") and hasattr(family, "sample")):
        raise InputError("A family is an Equinox module with log_prob and sample, such as priors.FullGaussian(theta).")
    shapes = eqx.filter_eval_shape(lambda: take_sample(family.sample(jax.random.key(0), 1), 0))
    zeros = lambda leaf: (
        jax.device_put(np.zeros(leaf.shape, leaf.dtype)) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
    )
    return jax.tree.map(zeros, shapes)


@precisely
def prior_objective(
    key: Key,
    model: Any,
    family: Any,
    tasks: Tasks,
    lam: Number = 1.0,
    *,
    tilt_weight: Number = 0.0,
    reference: Any = None,
    inner: InnerName = "auto",
) -> Scalar:
    """The mean over tasks of −ln E_family exp(−λn·L̂ − w·n·J), differentiable in the family: for your own loop.

    It is exact where the model is conjugate, and otherwise an estimate from particles that errs upward,
    or Laplace's with `inner="laplace"`.
    At w = 1 it is λn times the expectation bound; at w = 0, the negative log-marginal of empirical Bayes.
    """
    tilted = not known_equal(tilt_weight, 0)
    if inner == "variational":
        raise InputError("The variational inner step keeps a state for each task. Use learn_prior, or inner='laplace'.")
    chosen = choose_inner(inner, model, family, tilted)
    setting = Setting(family, model, as_float(lam), tilt_weight if tilted else None, reference, theta_like(family))
    return free_energies(key, Particles() if isinstance(chosen, Variational) else chosen, setting, None, tasks).mean()
