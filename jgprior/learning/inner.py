"""One task's free energy, min over q of λn·E_q L̂ + w·n·E_q J + KL(q‖base), and the posterior q that attains it."""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior import inference
from jgprior._core.derivatives import stop_gradient
from jgprior._core.trees import flatten, flatten_samples, ravel
from jgprior._core.types import Key, Scalar, Theta, Vector
from jgprior.inference.laplace import LaplaceFit
from jgprior.learning.linear_task import antithetic, fit_linear
from jgprior.learning.setting import Setting, given
from jgprior.learning.tasks import HeldOut, Tasks
from jgprior.models.base import trait
from jgprior.models.layers import Design
from jgprior.priors import Mixture, Normal
from jgprior.priors.families import GaussianFamily

Draws = Float[Array, "draws d"]

NUM_SCORING_DRAWS = 128
_MAX_FOR_FULL_RANK = 40


def average_loss(setting: Setting, draws: Draws, query: Tasks, log_weights: Vector | None = None) -> Scalar:
    """The model average's total loss on the query rows, from flattened draws of θ and any normalised weights."""
    log_ratios = jnp.zeros(len(draws), draws.dtype) if log_weights is None else log_weights + math.log(len(draws))

    def loss_fn(draw: tuple[Vector, Scalar], task: Tasks) -> Vector:
        flat, log_ratio = draw
        return jnp.where(jnp.isneginf(log_ratio), jnp.inf, setting.losses(flat, task) - log_ratio)

    mean = inference.model_average_loss(loss_fn, (draws, log_ratios), query, weights=query.mask)
    return jnp.where(query.mask.any(), mean * query.mask.sum(), 0)


class Inner(eqx.Module):
    """How a task's posterior is found. `local` is whatever is descended for it, beside the prior."""

    def local(self, key: Key, setting: Setting, num_tasks: int) -> Any:
        return None

    def tasks_a_step(self, tasks: Tasks) -> int:
        return len(tasks)

    def cut(self, key: Key, tasks: Tasks, n: int) -> HeldOut:
        return tasks.cut(key, n)

    @abc.abstractmethod
    def free_energy(self, key: Key, setting: Setting, local: Any, task: Tasks) -> Scalar: ...

    @abc.abstractmethod
    def query_loss(self, key: Key, setting: Setting, local: Any, support: Tasks, query: Tasks) -> Scalar:
        """In all, under the posterior from the support rows."""


def _whitened_energy(setting: Setting, noise: Vector, tasks: Tasks) -> Vector:
    return jax.vmap(lambda task: setting.energy(setting.family.colour(noise), task))(tasks)


class Laplace(Inner):
    """`inference.Laplace` over a Gaussian family's own noise, which stays well scaled as the family narrows."""

    init: Theta
    """For a model that is not linear. A network whose weights are all zero is a saddle, so it starts here instead."""

    @classmethod
    def of(cls, key: Key, setting: Setting) -> "Laplace":
        if trait(setting.model, "is_linear"):
            return cls(None)
        init, family = setting.init(key), stop_gradient(setting.family)
        if init is None:
            init = ravel(setting.like)[1](family.colour(0.1 * antithetic(key, 2, flatten(setting.like))[0]))
        return cls(init)

    def _start(self, family: GaussianFamily) -> Vector:
        loc = flatten(family.loc)
        if self.init is None:
            return jnp.zeros_like(loc)
        init = flatten(self.init)
        return jnp.where(jnp.linalg.norm(loc) < 0.1 * jnp.linalg.norm(init), family.whiten(init), 0)

    def _fit(self, key: Key, setting: Setting, task: Tasks) -> LaplaceFit:
        start = self._start(setting.family)
        as_one_row = jax.tree.map(lambda leaf: leaf[None], task)
        standard = Normal(jnp.zeros_like(start), 1.0)
        posterior = inference.Posterior(eqx.Partial(_whitened_energy, setting), standard, as_one_row)
        return inference.Laplace().fit(key, posterior, start)

    def free_energy(self, key: Key, setting: Setting, local: Any, task: Tasks) -> Scalar:
        fit = self._fit(key, setting, task)
        return jnp.where(fit.converged & fit.positive_definite, -fit.log_marginal, jnp.nan)

    def query_loss(self, key: Key, setting: Setting, local: Any, support: Tasks, query: Tasks) -> Scalar:
        gaussian = self._fit(key, setting, support).gaussian
        noise = gaussian.colour(antithetic(key, NUM_SCORING_DRAWS, gaussian.centre))
        return average_loss(setting, jax.vmap(setting.family.colour)(noise), query)


class Conjugate(Inner):
    """A linear-Gaussian model with a set noise scale and no tilt. It is exact."""

    def _fit(self, setting: Setting, task: Tasks) -> Any:
        (x, y), model = task.rows, getattr(setting.model, "__self__", setting.model)
        observed = lambda noise: model.observed(ravel(setting.like)[1](setting.family.colour(noise)), x)[1:]
        zeros = jnp.zeros_like(flatten(setting.like))
        offset, column = observed(zeros)
        design = Design(offset, jax.jacfwd(lambda noise: observed(noise)[0])(zeros), column * jnp.ones_like(offset))
        return fit_linear(model.likelihood, {}, design, y, setting.lam * task.mask)

    def free_energy(self, key: Key, setting: Setting, local: Any, task: Tasks) -> Scalar:
        return -self._fit(setting, task).log_marginal

    def query_loss(self, key: Key, setting: Setting, local: Any, support: Tasks, query: Tasks) -> Scalar:
        noise = self._fit(setting, support).draws(key, NUM_SCORING_DRAWS)
        return average_loss(setting, jax.vmap(setting.family.colour)(noise), query)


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
        noise = antithetic(key, count, local.mean)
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

    def query_loss(self, key: Key, setting: Setting, local: _Local, support: Tasks, query: Tasks) -> Scalar:
        points = self._points(key, local, NUM_SCORING_DRAWS)[0]
        is_whitened = isinstance(setting.family, GaussianFamily)
        return average_loss(setting, jax.vmap(setting.family.colour)(points) if is_whitened else points, query)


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

    def query_loss(self, key: Key, setting: Setting, local: Any, support: Tasks, query: Tasks) -> Scalar:
        draws, log_weights = self._weighted(key, setting, support, 4 * self.num_particles)
        return average_loss(setting, draws, query, jax.nn.log_softmax(log_weights))


def free_energies(key: Key, inner: Inner, setting: Setting, local: Any, tasks: Tasks) -> Vector:
    # Particles share one set of draws, which makes the cost of drawing independent of the number of tasks.
    keys = jax.random.split(key, len(tasks))
    keys, axis = (key, None) if isinstance(inner, Particles) else (keys, 0)
    return jax.vmap(lambda key, local, task: inner.free_energy(key, setting, local, task), (axis, 0, 0))(
        keys, local, tasks
    )


def held_out_loss(key: Key, inner: Inner, setting: Setting, local: Any, held_out: HeldOut) -> Scalar:
    """The mean over all the tasks' query rows."""
    totals = jax.lax.map(lambda task: inner.query_loss(key, setting, *task), (local, *held_out))
    return totals.sum() / held_out.query.mask.sum()
