"""Where an ensemble's members and a sampler's chains begin."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.checks import is_concrete
from jgprior._core.trees import flatten, flatten_samples, split_parameters
from jgprior._core.types import Key, Theta, Thetas, Vector
from jgprior.errors import InputError

_SIZE_OF_ZEROS = 0.1


class Given(eqx.Module):
    """Starts that were drawn beforehand, by code that cannot be traced."""

    thetas: Thetas


MakeInit = Callable[[Key], Theta] | Given | None


def perturbed(like: Theta, key: Key, share: float = 1.0) -> Vector:
    """Each array gets noise of `share` times its own root mean square."""
    size = lambda leaf: jnp.full_like(leaf, jnp.where(leaf.any(), share * jnp.sqrt(jnp.mean(leaf**2)), _SIZE_OF_ZEROS))
    sds = flatten(jax.tree.map(size, split_parameters(like)[0]))
    return flatten(like) + sds * jax.random.normal(key, sds.shape, sds.dtype)


@eqx.filter_jit
def _drawn(make_init: MakeInit, keys: Key, like: Theta) -> Float[Array, "count d"]:
    if isinstance(make_init, Given):
        return flatten_samples(make_init.thetas)
    if make_init is None:
        return jax.vmap(lambda key: perturbed(like, key))(keys)
    return jax.vmap(lambda key: flatten(make_init(key)))(keys)


def check_apart(positions: Float[np.ndarray, "count d"]) -> None:
    if len({position.tobytes() for position in positions}) < len(positions):
        raise InputError(
            "Two members or chains would start from identical parameters, since the function that draws them ignores "
            "its key. A wrapped network's `init` always does. Build the network from the key; or, to start from "
            "perturbations of its weights, leave out `make_init` (in a config, the model function's `key`)."
        )


def first_positions(make_init: MakeInit, keys: Key, like: Theta) -> Float[Array, "count d"]:
    """The flattened θ of one start for each key."""
    positions = _drawn(make_init, keys, like)
    if is_concrete(positions):
        check_apart(np.asarray(positions))
    return positions
