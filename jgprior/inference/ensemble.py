"""Ensembles: several modes, found from different starts in one vmap."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jgprior import _defaults as defaults
from jgprior._core.batches import take_rows
from jgprior._core.checks import check_counts
from jgprior._core.derivatives import frozen, without_derivative
from jgprior._core.trees import flatten, parameter_axis, split_parameters, unflatten_samples
from jgprior._core.types import Key, Progress, Theta, Thetas
from jgprior.inference import pac2
from jgprior.inference.energy import Energy, Minibatch
from jgprior.inference.map import MAP, MAPFit, run, with_mode_derivative
from jgprior.inference.method import Fit, Method, Points, take_steps
from jgprior.inference.posterior import Posterior
from jgprior.inference.starts import MakeInit, first_positions


class EnsembleFit(Fit):
    members: MAPFit
    """With a leading member axis."""

    @property
    def thetas(self) -> Thetas:
        return self.members.theta

    @property
    def converged(self) -> Array:
        return self.members.converged.all()

    def problems(self) -> list[str]:
        failed = jnp.flatnonzero(~self.members.converged)
        if not len(failed):
            return []
        first = jax.tree.map(lambda leaf: leaf[failed[0]], eqx.tree_at(lambda fit: fit.theta, self.members, None))
        return [f"In {len(failed)} of {len(self.members.converged)} members: {first.problems()[0]}"]

    def draws(self, key: Key, num_samples: int) -> Thetas:
        return self.thetas

    def summary(self) -> dict[str, Any]:
        return {"converged": self.converged}


class Ensemble(Method):
    """Several modes; see `fit_ensemble`."""

    member: MAP
    num_members: int = eqx.field(static=True, default=defaults.Ensemble.num_members)
    make_init: MakeInit = None
    objective: pac2.Objective = eqx.field(static=True, default="bayes")
    needs_proper_posterior: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_counts(num_members=self.num_members)
        pac2.check_objective(self.objective, "num_members", self.num_members)
        # The gradient of PAC² is not that of its value, which a line search would need.
        self.member = dataclasses.replace(self.member, line_search=self.objective == "bayes")

    @property
    def batch_size(self) -> int | None:
        return self.member.batch_size

    def chains(self, state: Any) -> Any:
        return tuple(jax.tree.leaves(state))

    @property
    def total_steps(self) -> int:
        return self.member.total_steps

    def start(self, key: Key, energy: Energy) -> Any:
        init_keys, keys = jax.vmap(jax.random.split, out_axes=1)(jax.random.split(key, self.num_members))
        one = lambda key, position: self.member.start_at(key, energy, energy.extend(energy.theta(position)))
        return jax.vmap(one)(keys, first_positions(self.make_init, init_keys, energy.like))

    @eqx.filter_jit
    def advance(self, energy: Energy, state: Any, begin: Any, end: Any, block: Minibatch | None = None) -> Any:
        if self.objective == "bayes":
            return jax.vmap(lambda state: self.member.advance(energy, state, begin, end, block))(state)

        def descend(index: Any, state: Any, streamed: Minibatch | None) -> Any:
            return self.step(energy, state, index, energy.draw(jax.random.fold_in(state.key[0], index), streamed))[0]

        return take_steps(descend, state, begin, end, block)

    def step(self, energy: Energy, state: Any, index: Any, minibatch: Minibatch | None) -> tuple[Any, Any]:
        """Of every member on the same rows; and their losses before it."""
        is_plain = self.objective == "bayes"
        forces = None if is_plain else pac2.forces(energy, self.objective, state.z, energy.data_of(minibatch))
        return jax.vmap(lambda each, force: self.member.step(energy.pushed(force), each, index, minibatch))(
            state, forces
        )

    def snapshot(self, energy: Energy, state: Any) -> Points:
        return Points(unflatten_samples(state.z[:, : energy.num_parameters], energy.like))

    def finish(self, energy: Energy, state: Any) -> EnsembleFit:
        forces = None if self.objective == "bayes" else pac2.exact_forces(energy, self.objective, state.z)
        arrays = lambda state, force: eqx.filter(self.member.finish(energy.pushed(force), state), eqx.is_array)
        if energy.is_stream:  # its convergence check loops on the host, which vmap cannot follow
            fits = [arrays(*take_rows((state, forces), index)) for index in range(self.num_members)]
            members = jax.tree.map(lambda *leaves: jnp.stack(leaves), *fits)
        else:
            members = jax.vmap(arrays)(state, forces)
        thetas = eqx.combine(eqx.filter(members.theta, eqx.is_inexact_array), split_parameters(energy.like)[1])
        return EnsembleFit(eqx.tree_at(lambda fit: fit.theta, members, thetas))

    def _differentiable(self, solve: Callable[[], Any], energy: Energy, key: Key) -> EnsembleFit:
        fit = frozen(solve)
        if self.objective != "bayes":
            message = f"fit_ensemble has no derivative under {self.objective}, since its members are not modes."
            return without_derivative(fit, message, energy, flatten(energy.like))
        axes = jax.tree.map(lambda _: 0, fit.members)
        axes = eqx.tree_at(lambda each: each.theta, axes, jax.tree.map(parameter_axis, fit.thetas))
        one = eqx.filter_vmap(lambda member: with_mode_derivative(member, energy), in_axes=(axes,), out_axes=axes)
        return EnsembleFit(one(fit.members))


def fit_ensemble(
    key: Key,
    posterior: Posterior,
    init: Theta,
    *,
    num_members: int = defaults.Ensemble.num_members,
    make_init: Callable[[Key], Theta] | None = None,
    objective: pac2.Objective = "bayes",
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = defaults.MAP.max_steps,
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: Progress | None = None,
) -> EnsembleFit:
    """`num_members` MAP fits from different starts, as `.thetas`. The other keywords are those of `fit_map`.

    Members differ only where the posterior has several modes, so their spread is not its covariance.

    Args:
        objective: `"pac2"` or `"pac2_tight"` trains the members together, with Adam by default, and
            subtracts their `diversity` from each row's loss.
        devices: Shard the members over these, such as `jax.devices()`.
        make_init: Draws a start from a key, as `model.init` does. By default each array of `init` gets
            noise of its own root mean square (0.1 if it is all zero). Identical starts are an error.
    """
    method = Ensemble(MAP(optimizer, max_steps, batch_size), num_members, make_init, objective)
    return run(method, key, posterior, init, progress, devices)
