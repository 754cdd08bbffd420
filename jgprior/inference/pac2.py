"""The PAC² term, which rewards draws of θ for disagreeing on the training rows."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import equinox as eqx
import jax
from jaxtyping import Array, Float

from jgprior._core.batches import Rows
from jgprior._core.types import Scalar
from jgprior.errors import InputError
from jgprior.inference.energy import Energy
from jgprior.regularizers import diversity

Objective = Literal["bayes", "pac2", "pac2_tight"]
Points = Float[Array, "members z"]


def check_objective(objective: str, name: str, count: int) -> None:
    if objective not in get_args(Objective):
        raise InputError(f"`objective` must be bayes, pac2 or pac2_tight, but got {objective!r}.")
    if objective != "bayes" and count < 2:
        raise InputError(f"{objective} measures disagreement, so `{name}` must be at least 2.")


def reward(energy: Energy, objective: Objective, points: Points, rows: Rows) -> Scalar:
    """λ·Σ diversity over all the data, estimated from `rows`. It is subtracted from the points' mean energy."""
    posterior = energy.posterior
    losses = jax.vmap(lambda z: rows.losses(posterior.loss_fn, energy.theta(z)))(points)
    total = rows.total(diversity(losses, tight=objective == "pac2_tight")) * (posterior.rows.count / rows.count)
    return (posterior.lam * total / posterior.temperature).astype(points.dtype)


@eqx.filter_jit
def forces(energy: Energy, objective: Objective, points: Points, rows: Rows) -> Points:
    """What the reward takes off the gradient of each point's own energy."""
    return len(points) * jax.grad(lambda points: reward(energy, objective, points, rows))(points)


def over_all_rows(energy: Energy, estimate: Callable[[Rows], Any]) -> Any:
    """The exact value of what `estimate` estimates from some rows, in one pass over any stream."""
    data = energy.posterior.rows
    return sum(estimate(rows) * (rows.count / data.count) for rows in data.parts())


def exact_forces(energy: Energy, objective: Objective, points: Points) -> Any:
    return over_all_rows(energy, lambda rows: forces(energy, objective, points, rows))
