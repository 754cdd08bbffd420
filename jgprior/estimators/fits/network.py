"""A table under `model="mlp"`: a small Bayesian network with nothing to tune.

Each array's scale is integrated out. A normal regression's noise depends on the inputs in half of the chains, and has
one level in the others. The rows then weigh the halves.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jgprior import _defaults
from jgprior._core.checks import as_float
from jgprior._core.resuming import resumable
from jgprior._core.trees import named_parameters
from jgprior._core.types import Key, Theta, Thetas
from jgprior.errors import FitError
from jgprior.estimators.fits import defaults, noise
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
_PRECISE = 1.0
"""The log density of a row whose noise is 9% of the target's sd. On such rows a chain is slow to find detail, so
N(0, 1) weights and a longer descent predict better. On noisier rows they overfit."""
_LONGER_DESCENT = 5
_FIRM_SHAPE = 1e4
"""With a rate as large, `LayerScales` is N(0, 1), and needs no program of its own."""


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


def _fit(method: Method, posterior: Posterior, init: Theta, key: Key, starter: Method | None = None) -> Any:
    energy = method.energy(posterior, init)
    start = lambda: (starter or method).start(key, energy)
    advance = lambda state, begin, end: method.advance(energy, state, begin, end)
    fit = method.finish(energy, resumable("network", (), start, advance, method.total_steps))
    failure = fit.failure()
    if failure:
        raise FitError(failure)
    return fit


class _Half(NamedTuple):
    thetas: Thetas
    left_out: np.ndarray
    problems: list[str]


def _with_both_noises(
    method: MCLMC, model: Any, posterior: Posterior, init: Theta, key: Key
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The draws by name, and the problems of the half with more weight."""
    method, rows = dataclasses.replace(method, num_chains=method.num_chains // 2), posterior.rows

    def half(varies: int, prior: Any, starter: MCLMC) -> _Half:
        loss = noise.SwitchedLoss(model, as_float(varies))
        switched = Posterior(loss, prior, rows.batch, posterior.lam, weights=rows.weights)
        fit = _fit(method, switched, init, jax.random.fold_in(key, varies), starter)
        left_out = noise.left_out_densities(loss, fit.thetas, rows.batch, method.num_chains)
        return _Half(loss.switched(jax.device_get(fit.thetas)), left_out, fit.problems())

    varying, weights = half(1, posterior.prior, method), np.asarray(rows.weights)
    if np.average(varying.left_out, weights=weights) > _PRECISE:
        longer = dataclasses.replace(method, descent_steps=_LONGER_DESCENT * method.descent_steps)
        level = half(0, LayerScales(init, rate=_FIRM_SHAPE, shape=_FIRM_SHAPE), longer)
    else:
        level = half(0, posterior.prior, method)
    share = noise.share_of_one_level(level.left_out, varying.left_out, weights)
    total = min(method.num_chains * method.num_samples / max(share, 1 - share), _defaults.NUM_AVERAGED)
    first = named_parameters(thinned(level.thetas, math.ceil(total * share)))
    second = named_parameters(thinned(varying.thetas, math.floor(total * (1 - share))))
    joined = {name: np.concatenate([first[name], second[name]]) for name in first}
    return joined, (level if share > 0.5 else varying).problems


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
    is_noise_open = model.has_varying_noise and "varying_noise" not in described["args"]
    # Float32 takes half the time, and its rounding is far below a sampler's own error.
    with jax.enable_x64(False), showing_progress(type(method).__name__):
        init, mode = model.init(init_key), None
        prior = LayerScales(init, rate=defaults.LAYER_RATE)
        posterior = Posterior(model.loss, prior, (x, rows.y), lam, weights=rows.weights)
        method = suited(method, posterior, init)
        if is_noise_open and isinstance(method, MCLMC) and method.num_chains % 2 == 0:
            named, problems = _with_both_noises(method, model, posterior, init, key)
        else:
            fit = _fit(method, posterior, init, key)
            thetas = thinned(fit.draws(draw_key, _defaults.NUM_AVERAGED), _defaults.NUM_AVERAGED)
            named, problems = jax.device_get(named_parameters(thetas)), _problems(fit, rows, is_default)
            mode = jax.device_get(named_parameters(fit.theta)) if isinstance(fit, LaplaceFit) else None
    if not all(np.isfinite(array).all() for array in named.values()):
        raise FitError("The network's parameters reached NaN or infinity. Check the table for extreme values.")
    return unfitted.but(thetas=named, mode=mode, warnings=tuple(problems)), type(method).__name__
