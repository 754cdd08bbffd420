"""Short NUTS runs on a network's weights."""

import warnings
from typing import Any

import equinox as eqx
import jax

import jgprior as jg


def zeros_like(theta: Any) -> Any:
    return jax.tree.map(lambda leaf: 0 * leaf if eqx.is_array(leaf) else leaf, theta)


def sample(key: Any, posterior: jg.Posterior, init: Any, quick: bool, depth: int) -> tuple[Any, dict[str, float]]:
    """Draws, and their diagnostics. Chains never mix over a network's symmetric modes, so R-hat is only recorded."""
    sizes = {"num_warmup": 30, "num_samples": 10} if quick else {"num_warmup": 100, "num_samples": 60}
    with warnings.catch_warnings(action="ignore", category=jg.FitWarning):
        samples = jg.sample_nuts(key, posterior, init, whiten=False, num_chains=2, max_tree_depth=depth, **sizes)
    found = samples.diagnostics
    return samples.thetas, {"r_hat": float(found.r_hat.max()), "divergences": int(found.divergences)}
