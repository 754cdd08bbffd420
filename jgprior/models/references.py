"""References made without extra labels."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jgprior._core.batches import count_rows, take_rows
from jgprior._core.checks import check_counts, check_range
from jgprior._core.trees import count_samples, take_sample
from jgprior._core.types import Batch, Key, Thetas
from jgprior.errors import InputError
from jgprior.models.base import Model, predicted
from jgprior.models.simulators import Draw

PERTURBED = "perturbed training rows"
TAUGHT = "a teacher that saw the training rows"


def origin(reference: Any) -> str | None:
    """`PERTURBED` or `TAUGHT` for a reference that depends on the training rows without copying them."""
    return reference.source if isinstance(reference, Draw) and reference.source in (PERTURBED, TAUGHT) else None


def perturbed_reference(key: Key, data: Batch, scale: ArrayLike, *, copies: int = 4) -> Batch:
    """`copies` of the training rows `(x, ...)`, one after another, with N(0, scale²) added to x.

    `scale` is a number or one per feature. A bound built on this is only an `objective`, and `cross_validate`
    leaves out the copies of validation rows. Compare it with plain training on the same noisy rows.

    >>> x, y = perturbed_reference(jax.random.key(0), (jnp.zeros((3, 2)), jnp.arange(3)), 0.1, copies=2)
    >>> y.tolist()
    [0, 1, 2, 0, 1, 2]
    """
    check_counts(copies=copies)
    check_range("scale", scale)
    if not isinstance(data, tuple | list) or not eqx.is_inexact_array(data[0]):
        raise InputError("perturbed_reference takes a tuple (x, ...) in which x is a floating-point array.")
    n = count_rows(data, "data")
    x, *others = take_rows(jax.tree.map(jnp.asarray, tuple(data)), jnp.tile(jnp.arange(n), copies))
    if jnp.shape(scale) not in ((), x.shape[1:]):
        raise InputError(f"`scale` must be one number or have shape {x.shape[1:]}, but has {jnp.shape(scale)}.")
    noise = jnp.asarray(scale, x.dtype) * jax.random.normal(key, x.shape, x.dtype)
    return Draw.tree_unflatten(PERTURBED, (x + noise, *others))


@eqx.filter_jit
def teacher_reference(
    key: Key, model: Model, thetas: Thetas, x: Any, *, saw_data: bool = True, mask: Any = None
) -> Batch:
    """Unlabelled inputs `x`, each with a label drawn from the model average of the teacher `thetas`.

    Labels are drawn, not the most likely ones, because J measures how the loss varies with the label too.

    Args:
        saw_data: Was the teacher fitted to the training rows? If so, a bound built on this is only an
            `objective` and cross-validation is refused. Otherwise the bound is an `estimate`.
        mask: For sequences, the real tokens. Each one's label is drawn given x as it stands, from one θ a sequence.
    """
    n, (choice_key, label_key) = count_rows(x, "x"), jax.random.split(key)
    count = count_samples(thetas)
    chosen = jax.random.randint(choice_key, (n,), 0, count)
    label = lambda index: predicted(model, take_sample(thetas, index), x).sample(label_key)
    y = label(0)
    if jnp.shape(y)[:1] != (n,):
        raise InputError("A teacher must predict one label for each row of x, which a density model does not.")
    keep = lambda index, y: jnp.where((chosen == index).reshape(-1, *[1] * (y.ndim - 1)), label(index), y)
    y = jax.lax.fori_loop(1, count, keep, y)
    if mask is not None and (y.ndim != 2 or jnp.shape(mask) != y.shape):
        raise InputError(
            f"`mask` is for sequences, and must have their labels' shape {y.shape}, not {jnp.shape(mask)}."
        )
    batch = (x, y) if mask is None else (x, y, mask)
    return Draw.tree_unflatten(TAUGHT, batch) if saw_data else batch
