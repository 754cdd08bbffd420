"""A table under `model="mlp"`: a small Bayesian network with nothing to tune.

Each array's scale is integrated out. That includes the weights by which the noise depends on the inputs, so the rows
decide how far it does.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jgprior import _defaults
from jgprior._core.resuming import resumable
from jgprior._core.trees import named_parameters
from jgprior._core.types import Key, Theta
from jgprior.errors import FitError
from jgprior.estimators.fits import defaults
from jgprior.estimators.fits.general import thinned
from jgprior.estimators.fits.progress import showing_progress
from jgprior.estimators.results.fitted import Fitted
from jgprior.inference import MAP, MCLMC, Ensemble, Method, Posterior
from jgprior.inference.laplace import LaplaceFit
from jgprior.inference.map import suited
from jgprior.models.table import Table
from jgprior.priors import LayerScales

_BATCH_SIZE = 256
_STEPS_A_ROW, _LEAST_STEPS, _MOST_STEPS = 0.2, 5000, 50_000
_MAX_SHORTFALL = 0.02
"""Nats a row."""


def _draw_init(model: Any, key: Key) -> Theta:
    return model.init(key)


def _default_method(num_rows: int) -> Method:
    if num_rows <= defaults.MAX_ROWS_FOR_MCLMC:
        return MCLMC()
    num_steps = int(np.clip(_STEPS_A_ROW * num_rows, _LEAST_STEPS, _MOST_STEPS))
    return Ensemble(MAP(max_steps=num_steps, batch_size=_BATCH_SIZE))


def _problems(fit: Any, rows: Table, is_default: bool) -> list[str]:
    """On many rows, modes that are a few nats short predict no worse."""
    members = getattr(fit, "members", None)
    is_near = is_default and members is not None and members.shortfall.max() < _MAX_SHORTFALL * rows.weights.sum()
    return [] if is_near else fit.problems()


def on_minibatches(num_rows: int, method: Any) -> list[str]:
    if method is not None or num_rows <= defaults.MAX_ROWS_FOR_MCLMC:
        return []
    return [
        f"Above {defaults.MAX_ROWS_FOR_MCLMC:,} rows, sampling is slow, so this is an ensemble of networks trained on "
        "minibatches. To sample anyway, set inference=mclmc (method=jg.inference.MCLMC())."
    ]


def fit_network(
    unfitted: Fitted, described: dict[str, Any], rows: Table, method: Any, lam: float, key: Key
) -> tuple[Fitted, str]:
    """And its method's name."""
    args = defaults.network_args(unfitted.likelihood, rows.num_rows, described["args"])
    unfitted, is_default = unfitted.but(described={**described, "args": args}), method is None
    model, (init_key, key, draw_key) = unfitted.model, jax.random.split(key, 3)
    x = np.column_stack([rows.x, rows.column]) if model.likelihood.has_column else rows.x
    method = _default_method(rows.num_rows) if is_default else method
    if getattr(method, "make_init", False) is None:
        method = dataclasses.replace(method, make_init=eqx.Partial(_draw_init, model))
    # Float32 takes half the time, and its rounding is far below a sampler's own error.
    with jax.enable_x64(False), showing_progress(type(method).__name__):
        init = model.init(init_key)
        posterior = Posterior(
            model.loss, LayerScales(init, rate=defaults.LAYER_RATE), (x, rows.y), lam, weights=rows.weights
        )
        method = suited(method, posterior, init)
        energy = method.energy(posterior, init)
        advance = lambda state, begin, end: method.advance(energy, state, begin, end)
        fit = method.finish(
            energy, resumable("network", (), lambda: method.start(key, energy), advance, method.total_steps)
        )
        failure = fit.failure()
        if failure:
            raise FitError(failure)
        thetas = thinned(fit.draws(draw_key, _defaults.NUM_AVERAGED), _defaults.NUM_AVERAGED)
    named, mode = jax.device_get(named_parameters(thetas)), None
    if not all(np.isfinite(array).all() for array in named.values()):
        raise FitError("The network's parameters reached NaN or infinity. Check the table for extreme values.")
    if isinstance(fit, LaplaceFit):
        mode = jax.device_get(named_parameters(fit.theta))
    warnings = tuple(_problems(fit, rows, is_default))
    return unfitted.but(thetas=named, mode=mode, warnings=warnings), type(method).__name__
