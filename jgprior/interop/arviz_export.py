"""Draws as ArviZ data, for `loo`, `compare` and its plots."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from numpyro.infer import MCMC

from jgprior._core.trees import named_parameters, split_parameters
from jgprior._core.types import Batch
from jgprior.errors import InputError
from jgprior.interop.numpyro_models import NumPyroModel, row_losses, trace_at


def to_arviz(samples: Any, model: Any = None, data: Batch | None = None) -> Any:
    """An `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x.

    The log-likelihood, named `y`, is that of each row alone: no λ, batch scaling or penalty is in it.
    `loo` reweights by it in full, which is leave-one-out only at λ = 1 and with a reference apart from the data.

    Args:
        samples: The result of `sample_nuts` or `sample_sgmcmc`, or a NumPyro `MCMC` that has run; or a fitted
            estimator, which needs no `model`.
        model: A `NumPyroModel`, whose sites are exported constrained; or a `Model`, or a `loss_fn`.
        data: The rows; a `NumPyroModel` has its own.
    """
    if hasattr(samples, "to_arviz"):
        return samples.to_arviz(*data or ())
    is_numpyro = isinstance(model, NumPyroModel)
    if (data is None or isinstance(samples, MCMC)) and not is_numpyro:
        raise InputError("Pass `data`; for NumPyro's MCMC, pass interop.NumPyroModel(model, data, static).")
    data, loss_fn = model.data if data is None else data, getattr(model, "loss", model)
    if isinstance(samples, MCMC):
        thetas = sites = samples.get_samples()
        diverging = samples.get_extra_fields(group_by_chain=True)["diverging"]
        loss_fn = lambda values, batch: row_losses(
            trace_at(model.model, {**model.static, **batch}, lambda site: values[site["name"]]), model.row_sites
        )
    else:
        thetas, diverging = samples.thetas, samples.diagnostics.diverging
        sites = model.constrain(thetas) if is_numpyro else named_parameters(thetas)
    parameters, rest = split_parameters(thetas)
    losses = jax.lax.map(lambda each: loss_fn(eqx.combine(each, rest), data), parameters, batch_size=64)
    by_chain = lambda array: np.asarray(array).reshape(*diverging.shape, *array.shape[1:])
    groups: Any = {
        "posterior": {name: by_chain(draws) for name, draws in sites.items()},
        "log_likelihood": {"y": by_chain(-losses)},
        "sample_stats": {"diverging": np.asarray(diverging)},
    }
    return from_groups(groups)


def from_groups(groups: Any) -> Any:
    try:
        import arviz
    except ImportError:
        raise InputError("to_arviz needs ArviZ. Run: pip install arviz") from None
    return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)
