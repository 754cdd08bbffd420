"""The overfitting term R = ln E_prior exp(n·J)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from jgprior._core.checks import check_range, is_concrete
from jgprior._core.compiling import is_outermost
from jgprior._core.derivatives import frozen, shown_as
from jgprior._core.precision import precise_jit, precisely
from jgprior._core.trees import as_pytree, flatten_samples, ravel, take_sample
from jgprior._core.types import Key, Number, Penalty, Scalar, Theta, Vector
from jgprior.errors import InputError
from jgprior.inference.annealing import Annealing, AnnealingRun, anneal, check_annealable, population_scale
from jgprior.inference.marginal import DEFAULT_EFFORT, divide, log_normaliser, log_tilt, scaled
from jgprior.inference.method import Checked
from jgprior.priors import Discrete, Prior, Tilted
from jgprior.priors.tilted import untilted

_RADII = (5.0, 15.0, 50.0, 300.0, 1e4, 1e7)
_NUM_DIRECTIONS = 16
_MARGIN = 1e-3


class OverfittingTerm(Checked):
    value: Scalar
    stderr: Scalar
    tail_ratio: Scalar
    """The fastest growth of n·J far from the prior's centre, over the prior's decay there. From 1, R is infinite."""
    runs: tuple[AnnealingRun, ...]
    exact: bool = eqx.field(static=True)
    """Enumerated. An annealed R tends to err low."""

    @property
    def reason(self) -> str | None:
        """Why the value is infinite, if it is."""
        if self.tail_ratio >= 1 - _MARGIN:
            return (
                f"R diverges: far out along some direction, n·J grows {self.tail_ratio:.3g} times as fast as the "
                "prior's log density falls. Narrow the prior, lower λ, or use the Jensen-gap prior."
            )
        return "R could not be estimated, because annealing did not finish." if jnp.isposinf(self.value) else None

    def problems(self) -> list[str]:
        return [] if self.tail_ratio >= 1 - _MARGIN else [problem for run in self.runs for problem in run.problems()]


def is_same(first: Any, second: Any) -> bool:
    """Compared on the host, so that it can be decided under jit too."""
    flattened: Any = map(jax.tree.flatten, (first, second))
    (leaves, structure), (others, other_structure) = flattened
    is_equal = lambda leaf, other: leaf is other or (is_concrete(leaf, other) and np.array_equal(leaf, other))
    return bool(structure == other_structure) and all(map(is_equal, leaves, others))


def _log_factor(prior: Prior, gap: Penalty, n: Scalar, theta: Theta) -> Scalar:
    return scaled(n, gap(theta)) + log_tilt(prior, theta)


@precise_jit
def _tail_ratio(key: Key, base: Any, log_factor: Penalty) -> Scalar:
    """Annealing cannot see an infinite tail, so search for one: climb the ratio on two far spheres."""
    draw_key, direction_key = jax.random.split(key)
    thetas = base.sample(draw_key, 512)
    unravel, draws = ravel(take_sample(thetas, 0))[1], flatten_samples(thetas)
    centre, scale = jnp.median(draws, axis=0), population_scale(draws)

    def ratio(direction: Vector, radius: Any) -> Scalar:
        step = radius * direction / jnp.linalg.norm(direction)
        theta = unravel(centre + (scale @ step if scale.ndim == 2 else scale * step))
        return log_factor(theta) / jnp.maximum(base.log_prob(unravel(centre)) - base.log_prob(theta), 1)

    def climb(direction: Vector, radius: Scalar) -> Vector:
        optimizer = optax.adam(optax.cosine_decay_schedule(0.3, 150), eps=1e-20)

        def step(_: Any, state: Any) -> Any:
            gradient = jax.grad(lambda u: -jnp.arcsinh(ratio(u, radius)))(state[0])
            update, following = optimizer.update(jnp.where(jnp.isfinite(gradient).all(), gradient, 0), state[1])
            return state[0] + update, following

        return jax.lax.fori_loop(0, 150, step, (direction, optimizer.init(direction)))[0]

    def farthest(direction: Vector) -> Array:
        """At the largest radius that does not overflow to NaN."""
        ratios = jax.lax.map(lambda radius: ratio(direction, radius), radii)
        return jnp.nan_to_num(ratios[jnp.where(jnp.isnan(ratios), 0, radii).argmax()], posinf=jnp.inf)

    radii = jnp.array(_RADII, draws.dtype)
    starts = jax.random.normal(direction_key, (2 * _NUM_DIRECTIONS, len(centre)), draws.dtype)
    return jax.vmap(farthest)(jax.vmap(climb)(starts, jnp.repeat(radii[jnp.array([0, -1])], _NUM_DIRECTIONS))).max()


@precisely
def estimate_overfitting(key: Key, prior: Prior, gap: Penalty, n: Number, effort: Annealing) -> OverfittingTerm:
    check_range("n", n)
    check_range("lam", getattr(gap, "lam", 0.0))
    if getattr(gap, "is_across_groups", False):
        raise InputError("R is for the gap of independent rows. Leave out `groups`.")
    base, gap, remaining, rest = untilted(prior), as_pytree(gap), jnp.asarray(n, float), prior
    check_annealable(base, "R")
    if isinstance(prior, Tilted) and not prior.spare and is_same(prior.regularizer, gap):
        remaining, rest = remaining - prior.strength, prior.base  # cancel exactly, not in floating point
    log_factor, exact = eqx.Partial(_log_factor, rest, gap, remaining), isinstance(base, Discrete)
    tail_key, run_key, normaliser_key = jax.random.split(key, 3)
    ratio = jnp.zeros(()) if exact else frozen(lambda: _tail_ratio(tail_key, base, log_factor))
    if is_outermost() and ratio >= 1 - _MARGIN:
        return OverfittingTerm(jnp.asarray(jnp.inf), jnp.zeros(()), ratio, (), exact)
    run, normaliser = anneal(run_key, base, log_factor, effort), log_normaliser(normaliser_key, prior, effort)
    value, stderr = divide(run, normaliser)
    value = shown_as(value, jnp.where((ratio >= 1 - _MARGIN) | ~run.finished, jnp.inf, jnp.maximum(value, 0)))
    return OverfittingTerm(value, stderr, ratio, (run, normaliser) if normaliser else (run,), exact)


@precisely
def overfitting_term(
    key: Key, prior: Prior, gap: Penalty, n: Number, *, effort: Annealing = DEFAULT_EFFORT
) -> OverfittingTerm:
    """R = ln E_prior exp(n·gap(θ)) by annealing, with `.stderr`; or `inf`, with a `.reason`.

    R is ruled by the prior's far tail, and is often infinite. Both the search for such a tail and the
    annealing can miss a narrow region, so a finite value is an estimate unless the prior is `Discrete`.
    A tilted prior is normalised by one more run; an improper one is refused.
    """
    return estimate_overfitting(key, prior, gap, n, effort).reported()
