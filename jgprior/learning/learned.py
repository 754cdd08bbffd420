"""What `learn_prior` returns: a prior that reports on itself, saves, and fits a new task."""

import collections
import dataclasses
import os
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jgprior import _defaults, priors
from jgprior._core.batches import count_rows
from jgprior._core.checks import check_range, known_equal
from jgprior._core.trees import count_parameters, map_parameters, named_parameters, ravel
from jgprior._core.types import Batch, Key, Scalar, Thetas
from jgprior.errors import InputError
from jgprior.grouped.fitting.convergence import Convergence
from jgprior.inference import Posterior, predict
from jgprior.inference.method import Checked, Method
from jgprior.inference.nuts import NUTS
from jgprior.inference.prediction import Prediction
from jgprior.inference.tempering import even_draws
from jgprior.inference.vi import VI
from jgprior.learning.comparison import Comparison
from jgprior.learning.hyper import Hyper, Shared
from jgprior.learning.objective import Setting, given
from jgprior.models.base import noise_of
from jgprior.models.simulators import gap_under
from jgprior.priors import Prior, Tilted

_MAX_SAMPLED = 50
_NUM_DRAWS = 2000


def _table(values: dict[str, Any], draws: dict[str, Any] | None, mass: float) -> Any:
    """With a row for each entry of each named array."""
    import pandas as pd

    check_range("mass", mass, 0, 1, open_ends=True)
    subscript = lambda index: f"[{', '.join(map(str, index))}]" if index else ""
    names = [name + subscript(index) for name, value in values.items() for index in np.ndindex(np.shape(value))]
    mean = np.concatenate([np.ravel(value) for value in values.values()]).astype(float)
    flat = (
        np.nan * mean[None]
        if draws is None
        else np.hstack([np.reshape(draws[name], (len(draws[name]), -1)) for name in values])
    )
    lower, upper = np.quantile(flat, [(1 - mass) / 2, (1 + mass) / 2], axis=0)
    return pd.DataFrame({"mean": mean, "sd": flat.std(0), "lower": lower, "upper": upper}, pd.Index(names, name="term"))


def _readable(family: Any, model: Any, has_noise: bool) -> dict[str, Any]:
    """By name, and on the scale that the user wrote them in."""
    if hasattr(family, "params"):
        return family.params
    if hasattr(family, "colour"):
        sds = ravel(family.loc)[1](family.sds())
        named = {name or "theta": leaf for name, leaf in named_parameters(family.loc).items()}
        named |= {f"sd({name or 'theta'})": leaf for name, leaf in named_parameters(sds).items()}
    else:
        named = named_parameters(family)
    named |= model.params if hasattr(model, "free_params") else {}
    return named | ({"noise": model.likelihood.noise_scale} if has_noise else {})


class TaskFit(eqx.Module):
    """One new task under a learned prior."""

    model: Any
    thetas: Thetas
    fit: Any
    """The method's own result, with its diagnostics; None if there were no rows."""

    def predict(self, x: Any) -> Prediction:
        """The mean and sd of new rows, the learned noise included; or their classes' probabilities."""
        return predict(self.model, self.thetas, x)

    def losses(self, data: Batch) -> Float[Array, "n"]:
        """−ln of each row's predictive density."""
        each = eqx.filter_vmap(lambda theta: getattr(self.model, "loss", self.model)(theta, data))(self.thetas)
        return np.log(len(each)) - jax.nn.logsumexp(-each, axis=0)

    def summary(self, mass: float = _defaults.MASS) -> Any:
        """The task's own parameters by name, as a frame. A NumPyro model's are constrained."""
        draws = self.model.constrain(self.thetas) if hasattr(self.model, "constrain") else named_parameters(self.thetas)
        return _table({name: np.mean(values, axis=0) for name, values in draws.items()}, draws, mass)


class LearnedPrior(Checked):
    base: Any
    """The trained family."""
    tilt_weight: Scalar
    lam: Scalar
    model: Any
    """With its noise scale, if that was learned, or its `numpyro.param` sites."""
    reference: Any
    """The simulator or pool that J was taken under; None if each task uses its own rows."""
    objective: Float[Array, "weights rounds"]
    """The training objective per row and unit of λ, for each tilt weight tried; NaN after it stopped."""
    validation_loss: Float[Array, "weights rounds"]
    held_out: Comparison | None
    """On the held-out tasks. They also chose w and when to stop, so `learned` is a little optimistic."""
    convergence: Convergence | None = eqx.field(static=True, default=None)
    """After a descent, only its `converged` and `num_steps` are known."""
    log_evidence: float = eqx.field(static=True, default=np.nan)
    """Of all the tasks, with all constants if λ = 1 and w = 0. It is NaN after a descent."""
    has_learned_noise: bool = eqx.field(static=True, default=False)
    covariance_root: Float[Any, "parameters parameters"] | None = None
    """A root of the covariance of what was learned, from the curvature of the evidence."""

    @property
    def converged(self) -> bool | None:
        """None if its file does not say."""
        return None if self.convergence is None else self.convergence.converged

    @property
    def params(self) -> dict[str, Any]:
        """A NumPyro model's learned `param` sites, constrained: for `numpyro.handlers.substitute`."""
        return (self.base if hasattr(self.base, "params") else self.model).params

    def prior(self, data: Batch) -> Prior:
        """base·exp(−w·n·J) for a new task's data."""
        data = self._as_rows(data)
        if known_equal(self.tilt_weight, 0):
            return given(self.base, data)
        reference, loss_fn = data if self.reference is None else self.reference, getattr(self.model, "loss", self.model)
        return Tilted(
            given(self.base, data), gap_under(reference, loss_fn, self.lam), self.tilt_weight * count_rows(data)
        )

    def _as_rows(self, data: Batch) -> Batch:
        return self.model.as_rows(data) if hasattr(self.model, "as_rows") else data

    def posterior(self, data: Batch) -> Posterior:
        return Posterior(getattr(self.model, "loss", self.model), self.prior(data), self._as_rows(data), self.lam)

    def fit(self, data: Batch, *, key: Key | None = None, method: Method | None = None) -> TaskFit:
        """A new task, from its rows. The default method is NUTS for up to 50 parameters, and otherwise VI."""
        start_key, fit_key, draw_key = jax.random.split(jax.random.key(0) if key is None else key, 3)
        draws = given(self.base, self._as_rows(data)).sample(start_key, 64)
        init = map_parameters(lambda leaf: jnp.median(leaf, axis=0), draws)
        method = method or (NUTS(num_samples=500, num_chains=2) if count_parameters(init) <= _MAX_SAMPLED else VI())
        fit = method.fit(fit_key, self.posterior(data), init).reported()
        return TaskFit(self.model, fit.draws(draw_key, _defaults.NUM_AVERAGED), fit)

    def predict(self, x: Any, data: Batch | None = None, *, key: Key | None = None) -> Prediction:
        """For rows x of a new task: given its `data`, or from the prior alone. It includes the learned noise."""
        if data is not None:
            return self.fit(data, key=key).predict(x)
        base = given(self.base, self.model.completed(x)) if hasattr(self.model, "completed") else self.base
        return TaskFit(self.model, base.sample(jax.random.key(0) if key is None else key, _NUM_DRAWS), None).predict(x)

    def summary(self, mass: float = _defaults.MASS) -> Any:
        """What was learned, by name, as a frame: each estimate, its standard error and a central interval.

        A NumPyro model has its `param` sites. A Gaussian family has each parameter's mean over tasks, and its spread
        between them as `sd(name)`. After a descent there are no standard errors, and those columns are NaN.
        """
        setting = Setting(self.base, self.model, self.lam, None, None, None)
        hyper = Hyper.of(setting, learn_lam=False, learn_noise=self.has_learned_noise)
        flat, unravel = ravel_pytree(hyper)

        def readable(vector: Any) -> dict[str, Any]:
            at = unravel(vector).into(setting, None)
            return _readable(at.family, at.model, self.has_learned_noise)

        if self.covariance_root is None:
            return _table(readable(flat), None, mass)
        offsets = even_draws(_NUM_DRAWS, len(flat), np.random.default_rng(0)) @ np.asarray(self.covariance_root).T
        in_order = lambda vector: collections.OrderedDict(readable(vector))  # JAX would sort a plain dict
        named = jax.jit(jax.vmap(in_order))(flat + np.vstack([0 * offsets[0], offsets]).astype(flat.dtype))
        return _table(
            {name: values[0] for name, values in named.items()},
            {name: values[1:] for name, values in named.items()},
            mass,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a prior file, with λ, the tilt's weight and the learned noise. It holds no rows and no code."""
        shared = Shared.of(self.model, self.has_learned_noise)
        source = {
            "noise_scale": None if shared.log_noise is None else float(self.model.likelihood.noise_scale),
            "params": {name: np.asarray(value).tolist() for name, value in (shared.params or {}).items()},
            "convergence": self.convergence and dataclasses.asdict(self.convergence),
            "log_evidence": self.log_evidence if np.isfinite(self.log_evidence) else None,
            "doubt": None if self.covariance_root is None else np.asarray(self.covariance_root).tolist(),
        }
        priors.save(path, self.base, source=source, lam=float(self.lam), tilt_weight=float(self.tilt_weight))

    def failure(self) -> str | None:
        finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(eqx.filter(self.base, eqx.is_inexact_array)))
        if finite and np.isfinite(self.objective).any():
            return None
        return "Learning the prior met a NaN. Check the data and the labels, and lower learning_rate."

    def problems(self) -> list[str]:
        problems = []
        if self.convergence is not None and not self.convergence.converged:
            why = "its objective was still falling. Raise num_steps or learning_rate"
            failed = len(self.convergence.failed_groups)
            if failed:
                why = f"in {failed} task(s), the search for the task's own parameters failed. Look for wild values"
            elif np.isfinite(self.convergence.gradient):
                why = f"the optimum may be {self.convergence.gradient:.2g} standard errors away. Raise num_steps"
            problems.append(f"Learning the prior did not converge: {why}, or start the family nearer.")
        if self.convergence is not None:
            problems += dataclasses.replace(self.convergence, converged=True, failed_groups=()).problems()
        if self.held_out is not None and self.held_out.learned > self.held_out.no_pooling + 0.01:
            problems.append(
                f"On held-out tasks the learned prior (loss {self.held_out.learned:.3f}) does worse than no pooling "
                f"({self.held_out.no_pooling:.3f}). The tasks may be unrelated or too few, or num_steps too low."
            )
        return problems


def load(path: str | os.PathLike[str], model: Any, *, like: Any = None) -> LearnedPrior:
    """What a learned prior's `save` wrote, for the model that it was learned with. J is under a task's own rows.

    Args:
        like: An instance of the family, if that is your own; or a θ, if that holds a module.
    """
    header = priors.describe(path)
    source, is_custom = header["source"], header["base"]["kind"] == "custom"
    if header["encoding"] is not None:
        raise InputError(f"{path} was learned from a table's columns, not from arrays. Open it with estimators.load.")
    if like is None and is_custom:
        like = getattr(model, "prior", None)
    elif like is None and header["theta"] is None and hasattr(model, "init"):
        like = model.init(jax.random.key(0))
    base, noise = priors.load(path, like=like, base_only=True), source.get("noise_scale")
    params = {name: jnp.asarray(value) for name, value in source.get("params", {}).items()}
    has_noise = noise_of(model) is not None
    if (noise is not None and not has_noise) or params.keys() != getattr(model, "free_params", {}).keys():
        raise InputError(f"{path} was learned for a model with other shared parameters. Give the model that it was.")
    stored, empty = source.get("convergence"), jnp.zeros((0, 0))
    return LearnedPrior(
        base,
        jnp.asarray(header["tilt_weight"]),
        jnp.asarray(header["lam"]),
        Shared(None if noise is None else jnp.log(noise), params or None).into(model),
        None,
        empty,
        empty,
        None,
        stored and Convergence(**stored | {"failed_groups": tuple(stored["failed_groups"])}),
        np.nan if source.get("log_evidence") is None else source["log_evidence"],
        noise is not None,
        None if source.get("doubt") is None else np.array(source["doubt"]),
    )
