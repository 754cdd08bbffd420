"""The posterior as a function of one flat vector, whole or from minibatches."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jgprior._core.batches import Rows, count_rows, join_rows, take_rows
from jgprior._core.precision import precise_jit
from jgprior._core.trees import count_parameters, flatten, ravel
from jgprior._core.types import Key, Scalar, Theta, Vector
from jgprior.errors import InputError
from jgprior.inference.posterior import Posterior
from jgprior.priors.tilted import tilts, untilted
from jgprior.regularizers import Regularizer

Minibatch = tuple[Rows | None, ...]
"""Rows of the data, then rows of each subsampled reference. None leaves that term out."""


class Energy(eqx.Module):
    """−ln ρ(z). z is θ flattened, then one auxiliary scalar for each reference that is read in minibatches.

    With those scalars the energy is a plain sum over rows, so a minibatch estimates it without bias, and
    integrating them out leaves the exact posterior of θ.
    """

    posterior: Posterior
    like: Theta
    batch_size: int | None = eqx.field(static=True, default=None)
    force: Vector | None = None
    """An outside push: it is subtracted from the gradient, and leaves the value alone."""
    batch_tilt: Any = None
    """A tilt beside the posterior's prior, which is taken on the losses of each minibatch of the data."""

    def __check_init__(self) -> None:
        if self.batch_size is None and self.is_stream:
            raise InputError(
                "This method needs every row in memory, but was given a stream. Use a minibatch method "
                "(fit_map, fit_vi or fit_ensemble with batch_size=, or sample_sgmcmc), or load the rows."
            )

    def _is_subsampled(self, regularizer: Any) -> bool:
        if not isinstance(regularizer, Regularizer) or regularizer.is_across_groups:
            return False
        return regularizer.rows.is_stream or regularizer.rows.count > (self.batch_size or float("inf"))

    @property
    def _subsampled(self) -> tuple[Any, ...]:
        return tuple(tilt for tilt in tilts(self.posterior.prior) if self._is_subsampled(tilt.regularizer))

    @property
    def sources(self) -> tuple[Rows, ...]:
        return (self.posterior.rows, *(tilt.regularizer.rows for tilt in self._subsampled))

    @property
    def is_stream(self) -> bool:
        return any(rows.is_stream for rows in self.sources)

    @property
    def num_parameters(self) -> int:
        return count_parameters(self.like)

    def theta(self, z: Vector) -> Theta:
        return ravel(self.like)[1](z[: self.num_parameters])

    def extend(self, theta: Theta) -> Vector:
        """z for this θ, with each auxiliary scalar at its best value."""
        flat = flatten(theta)
        scalars = [tilt.regularizer.auxiliary(tilt.without_spared(theta)) for tilt in self._subsampled]
        return jnp.concatenate([flat, jnp.asarray(scalars, flat.dtype)]) if scalars else flat

    def auxiliary_curvature(self) -> Vector:
        """Roughly the second derivative of the energy per row in each auxiliary scalar."""
        strengths = jnp.stack([tilt.strength for tilt in self._subsampled])
        return jnp.where(strengths > 0, strengths, 1) / (self.posterior.temperature * self.posterior.rows.count)

    def __call__(self, z: Vector, minibatch: Minibatch | None = None) -> Scalar:
        return self.value_and_losses(z, minibatch)[0]

    def value_and_losses(self, z: Vector, minibatch: Minibatch | None = None) -> tuple[Scalar, Any]:
        """And the losses of the data's rows."""
        prior_part = self._prior_part(z)
        row_part, losses = self._row_part_and_losses(z, self.sources if minibatch is None else minibatch)
        return prior_part + row_part, losses

    def pushed(self, force: Vector | None) -> "Energy":
        return Energy(self.posterior, self.like, self.batch_size, force, self.batch_tilt)

    def _prior_part(self, z: Vector) -> Scalar:
        theta, prior = self.theta(z), self.posterior.prior
        exact = sum(tilt.penalty(theta) for tilt in tilts(prior) if not self._is_subsampled(tilt.regularizer))
        energy = exact - untilted(prior).log_prob(theta)
        for index, tilt in enumerate(self._subsampled):
            # A scalar that the energy ignores would drift; pin it. It stays independent of θ.
            ignored = (tilt.strength == 0) | (not tilt.regularizer.needs_auxiliary)
            energy += jnp.where(ignored, z[self.num_parameters + index] ** 2 / 2, 0)
        work = 0 if self.force is None else self.force @ (z - jax.lax.stop_gradient(z))
        return (energy / self.posterior.temperature - work).astype(z.dtype)

    def _row_part(self, z: Vector, minibatch: Minibatch) -> Scalar:
        return self._row_part_and_losses(z, minibatch)[0]

    def _row_part_and_losses(self, z: Vector, minibatch: Minibatch) -> tuple[Scalar, Any]:
        theta, posterior, energy = self.theta(z), self.posterior, jnp.zeros((), z.dtype)
        rows, losses = minibatch[0], None
        if rows is not None:
            losses, tilt = rows.losses(posterior.loss_fn, theta), self.batch_tilt
            energy += posterior.lam * rows.total(losses) * (posterior.rows.count / rows.count)
            if tilt is not None and not tilt.regularizer.is_across_groups:
                energy += tilt.strength * tilt.regularizer.form.value(losses, rows.weights)
        for index, (tilt, rows) in enumerate(zip(self._subsampled, minibatch[1:], strict=True)):
            if rows is not None:
                scalar = z[self.num_parameters + index]
                energy += tilt.strength * tilt.regularizer.estimate(tilt.without_spared(theta), scalar, rows)
        return (energy / posterior.temperature).astype(z.dtype), losses

    def exactly(self, operator: Callable[..., Any], *arguments: Any) -> Any:
        """`operator(energy, *arguments)` for an operator linear in the energy: one pass over any stream."""
        if not self.is_stream:
            return _apply(operator, self, arguments)
        total = _apply(operator, self._prior_part, arguments)
        for index, source in enumerate(self.sources):
            for rows in source.parts():
                minibatch = tuple(rows if other == index else None for other in range(len(self.sources)))
                part = _apply(operator, eqx.Partial(self._row_part, minibatch=minibatch), arguments)
                total = _add_scaled(total, part, rows.count / source.count)
        return total

    def draw(self, key: Key, streamed: Minibatch | None = None) -> Minibatch | None:
        """The rows of one step: those given from streams, and a random choice of those in memory."""
        if self.batch_size is None:
            return None
        return tuple(
            streamed[index]
            if streamed and rows.is_stream
            else rows.draw(jax.random.fold_in(key, index), self.batch_size)
            for index, rows in enumerate(self.sources)
        )

    def data_of(self, minibatch: Minibatch | None) -> Any:
        return (minibatch or self.sources)[0]

    def blocks(self, num_steps: int) -> Iterator[Minibatch | None]:
        """Endlessly, the streamed rows of `num_steps` steps, stacked so that a compiled loop can index them."""
        size = self.batch_size or 0
        feeds = [_cycle(rows, num_steps, size) if rows.is_stream else None for rows in self.sources]
        while True:
            yield tuple(None if feed is None else next(feed) for feed in feeds) if self.is_stream else None


@precise_jit
def _apply(operator: Callable[..., Any], energy: Any, arguments: Any) -> Any:
    return operator(lambda z: energy(z), *arguments)


@jax.jit
def _add_scaled(total: Any, part: Any, share: Any) -> Any:
    return jax.tree.map(lambda a, b: a + share * b, total, part)


def _cycle(source: Rows, num_steps: int, size: int) -> Iterator[Rows]:
    wanted, held, count = num_steps * size, [], 0
    while True:
        for batch in source.batch:
            held.append(batch)
            count += count_rows(batch)
            while count >= wanted:
                joined = join_rows(*held)
                yield Rows(jax.tree.map(lambda leaf: leaf[:wanted].reshape(num_steps, size, *leaf.shape[1:]), joined))
                held, count = [take_rows(joined, slice(wanted, None))], count - wanted
