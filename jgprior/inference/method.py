"""The shape that all fitting methods share, so that any of them can be vmapped, paused and resumed."""

import abc
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp

from jgprior._core.checks import is_concrete
from jgprior._core.compiling import is_outermost
from jgprior._core.derivatives import forbidding_derivative
from jgprior._core.loops import BLOCK, Logs, counted_loop
from jgprior._core.sharding import shard
from jgprior._core.types import Key, Progress, Theta, Thetas
from jgprior.errors import FitError, FitWarning
from jgprior.inference.energy import Energy, Minibatch
from jgprior.inference.posterior import Posterior

_PROGRESS_UPDATES = 20


class Checked(eqx.Module):
    """A result that can say what is wrong with it."""

    def failure(self) -> str | None:
        """Why the result means nothing, if so."""
        return None

    def problems(self) -> list[str]:
        """Reasons to distrust the result, each with its remedy. Empty when all is well."""
        return []

    def reported(self) -> Any:
        """The result, after raising its failure or warning of its problems. Under jit, read its fields."""
        if is_concrete(self):
            failure = self.failure()
            if failure:
                raise FitError(failure)
            for problem in self.problems():
                warnings.warn(problem, FitWarning, stacklevel=4)
        return self


class Fit(Checked):
    @abc.abstractmethod
    def draws(self, key: Key, num_samples: int) -> Thetas:
        """θ to average predictions over: `num_samples` of them if they can be drawn at will, else all."""

    @abc.abstractmethod
    def summary(self) -> dict[str, Any]:
        """Diagnostics, as scalars by name."""


class Points(Fit):
    """Some θ, of which nothing is claimed."""

    thetas: Thetas

    def draws(self, key: Key, num_samples: int) -> Thetas:
        return self.thetas

    def summary(self) -> dict[str, Any]:
        return {}


class Method(eqx.Module):
    """A way to fit a posterior that can be vmapped, paused and resumed. Subclass it to add your own.

    `start` makes a state of arrays, `advance` takes steps, and `finish` reads off a `Fit`. Each gets the
    posterior as an energy: a function of the flattened θ, which `energy.theta(z)` turns back.
    """

    needs_proper_posterior: ClassVar[bool] = True
    has_uneven_steps: ClassVar[bool] = False
    """Then a CPU runs a sweep's trials on threads, where a vmap would wait for the longest at every step."""

    if TYPE_CHECKING:

        @property
        def batch_size(self) -> int | None:
            """None for a method that reads all rows at each step."""

    @property
    @abc.abstractmethod
    def total_steps(self) -> int: ...

    @abc.abstractmethod
    def start(self, key: Key, energy: Energy) -> Any: ...

    @abc.abstractmethod
    def advance(self, energy: Energy, state: Any, begin: Any, end: Any, block: Minibatch | None = None) -> Any:
        """The state after steps `begin` … `end` − 1. How the steps are grouped does not change it."""

    @abc.abstractmethod
    def finish(self, energy: Energy, state: Any) -> Any: ...

    def energy(self, posterior: Posterior, init: Theta) -> Energy:
        return Energy(posterior, init, self.batch_size)

    def suited_to(self, posterior: Posterior, init: Theta) -> "Method":
        """With whatever it must settle while the arrays are concrete."""
        return self

    def chains(self, state: Any) -> Any:
        """The parts of the state that have a leading axis of independent chains or members."""
        return ()

    def sharded(self, state: Any, devices: Sequence[Any] | None) -> Any:
        if devices is None or not jax.tree.leaves(self.chains(state)):
            return state
        return eqx.tree_at(self.chains, state, shard(self.chains(state), devices))

    def fit(
        self,
        key: Key,
        posterior: Posterior,
        init: Theta,
        progress: Progress | None = None,
        devices: Sequence[Any] | None = None,
    ) -> Any:
        """From start to finish. Call `.reported()` on the result to raise its failure and warn of its problems."""
        energy = self.energy(posterior, init)
        solve = lambda: self.finish(energy, self.iterate(key, energy, progress, devices))
        if is_outermost():
            return solve()
        if energy.is_stream:
            return forbidding_derivative(solve(), "A fit to a stream has no derivative. Load the rows into memory.")
        return self._differentiable(solve, Energy(posterior, init), key)

    def _differentiable(self, solve: Callable[[], Any], energy: Energy, key: Key) -> Any:
        """`solve()`, with its derivative in what `energy` holds. That energy reads all the rows."""
        return solve()

    def iterate(
        self, key: Key, energy: Energy, progress: Progress | None = None, devices: Sequence[Any] | None = None
    ) -> Any:
        """The last state."""
        total, state = self.total_steps, self.sharded(self.start(key, energy), devices)
        stride = BLOCK if energy.is_stream else total // _PROGRESS_UPDATES if progress else total
        stride = max(stride, 1)
        for begin, block in zip(range(0, total, stride), energy.blocks(stride), strict=False):
            end = min(begin + stride, total)
            state = self.advance(energy, state, jnp.asarray(begin), jnp.asarray(end), block)
            if progress:
                jax.block_until_ready(state)
                progress(end, total)
        return state


def take_steps(
    step: Callable[[Any, Any, Minibatch | None], Any],
    state: Any,
    begin: Any,
    end: Any,
    block: Minibatch | None,
    logs: Logs = None,
) -> Any:
    """A compiled loop of `step(index, state, streamed_rows)`."""
    with_rows = lambda index, state: step(index, state, jax.tree.map(lambda x: x[index - begin], block))
    return counted_loop(begin, end, with_rows, state, logs=logs)


def strongly_typed(tree: Any) -> Any:
    """Weak types would make the second call of a jitted step compile again."""
    return jax.tree.map(lambda x: x.astype(x.dtype) if getattr(x, "weak_type", False) else x, tree)
