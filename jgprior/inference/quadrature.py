"""Rules for the mean of a function under a standard normal: E f(z) ≈ Σₖ weightₖ·f(zₖ).

They check and correct Laplace's approximation. With the mode û and a root R of the inverse Hessian there,

    ∫ exp(−E(u)) du = Laplace's value × E exp(E(û) − E(û + Rz) + ‖z‖²/2).

In few dimensions a rule is a product of Gauss–Hermite rules. In more, it is importance sampling along the axes of
random frames, at radii that give ‖z‖², ‖z‖⁴ and ‖z‖⁶ their right means, so that it is exact for a Gaussian and has
no bias in the first correction to one. That is Monahan and Genz's spherical-radial form.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.models.likelihoods.base import special

_LEAST_PER_AXIS = 4
_MOST_PER_AXIS = 64


class Rule(NamedTuple):
    nodes: Float[Any, "nodes d"]
    log_weights: Float[Any, "nodes"]


def _product_rule(per_axis: int, size: int) -> Rule:
    nodes, weights = special().roots_hermitenorm(per_axis)
    indices = np.array(list(itertools.product(range(per_axis), repeat=size)))
    return Rule(nodes[indices], np.log(weights / weights.sum())[indices].sum(1))


def _spherical_rule(num_nodes: int, size: int) -> Rule:
    num_frames = max(num_nodes // (2 * size), 2)
    num_radii = min(num_frames, 3)
    half_squares, weights = special().roots_genlaguerre(num_radii, size / 2 - 1)
    shells = np.arange(num_frames) % num_radii
    frames = np.linalg.qr(np.random.default_rng(0).normal(size=(num_frames, size, size)))[0]
    nodes = np.concatenate([frames, -frames], axis=1) * np.sqrt(2 * half_squares)[shells, None, None]
    shares = (weights / weights.sum() / np.bincount(shells))[shells] / (2 * size)
    return Rule(nodes.reshape(-1, size), np.log(shares).repeat(2 * size))


@functools.lru_cache(maxsize=64)
def normal_rule(num_nodes: int, size: int) -> Rule:
    """In `size` dimensions, with at most `num_nodes` nodes, or 4·size if that is more. One node is Laplace's rule."""
    per_axis = min(int(num_nodes ** (1 / size) + 1e-9), _MOST_PER_AXIS)
    is_product = per_axis >= _LEAST_PER_AXIS or size == 1 or num_nodes == 1
    return _product_rule(per_axis, size) if is_product else _spherical_rule(num_nodes, size)
