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
from jgprior._core.batches import Rows, count_rows, take_rows
from jgprior._core.checks import check_counts, is_concrete, known_equal
from jgprior._core.trees import count_parameters, named_parameters, ravel
from jgprior._core.types import Batch, Key, Scalar
from jgprior.errors import InputError
from jgprior.grouped.fitting.convergence import Convergence
from jgprior.inference import Posterior
from jgprior.inference.method import Checked, Method
from jgprior.inference.nuts import NUTS
from jgprior.inference.prediction import Prediction
from jgprior.inference.tempering import even_draws
from jgprior.inference.vi import VI
from jgprior.learning.comparison import Comparison
from jgprior.learning.heads import Head, count_classes
from jgprior.learning.hyper import Hyper, Shared
from jgprior.learning.setting import Setting, given, theta_like
from jgprior.learning.task_fits import TaskFit, fit_task, fit_tasks, start_of, summary_table
from jgprior.learning.tasks import Tasks
from jgprior.models.base import noise_of
from jgprior.models.simulators import gap_under
from jgprior.priors import LastLayer, Prior, Tilted

_MAX_SAMPLED = 50
_NUM_DRAWS = 2000


def _readable(family: Any, model: Any, has_noise: bool) -> dict[str, Any]:
    """By name, and on the scale that the user wrote them in."""
    if hasattr(family, "params"):
        return family.params
    if isinstance(family, LastLayer):
        own = Head.of(model, family)
        named = {"last layer": family.centre.squeeze(), "sd(last layer)": jnp.linalg.norm(family.root, axis=1)}
        named |= own.likelihood.readable(own.free_params)
    elif hasattr(family, "colour"):
        sds = ravel(family.loc)[1](family.sds())
        named = {name or "theta": leaf for name, leaf in named_parameters(family.loc).items()}
        named |= {f"sd({name or 'theta'})": leaf for name, leaf in named_parameters(sds).items()}
    else:
        named = named_parameters(family)
    named |= model.params if hasattr(model, "free_params") else {}
    return named | ({"noise": model.likelihood.noise_scale} if has_noise else {})


def _as_rows(model: Any, data: Batch) -> Batch:
    return model.as_rows(data) if hasattr(model, "as_rows") else data


def _padded(data: Batch) -> Tasks:
    """To a power of two, so that few shapes are compiled."""
    count = count_rows(data, "data")
    indices = np.arange(max(8, 1 << (count - 1).bit_length()))
    data = jax.device_get(data) if is_concrete(data) else data
    return Tasks(take_rows(data, np.minimum(indices, count - 1)), indices < count)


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

    def _setting(self, classes: Any = None) -> Setting:
        tilt_weight = None if known_equal(self.tilt_weight, 0) else self.tilt_weight
        if isinstance(self.base, LastLayer):
            return Head.of(self.model, self.base, classes).setting(self.lam, tilt_weight)
        return Setting(self.base, self.model, self.lam, tilt_weight, self.reference, None)

    def _classes(self, rows: Batch, mask: Any = True, num_classes: int | None = None) -> Any:
        """Which classes each task has, if they are new in each."""
        if not (isinstance(self.base, LastLayer) and self.base.is_exchangeable):
            if num_classes is not None:
                raise InputError("`num_classes` is for a LastLayer whose classes are new in each task. Leave it out.")
            return None
        if num_classes is None:
            counts = count_classes(rows[1], mask)
        else:
            check_counts(2, num_classes=num_classes)
            counts = np.full(np.shape(rows[1])[:-1], num_classes)
        return jnp.asarray(np.arange(counts.max()) < counts[..., None])

    def prior(self, data: Batch) -> Prior:
        """base·exp(−w·n·J) for a new task's data."""
        return self.posterior(data).prior

    def posterior(self, data: Batch) -> Posterior:
        """Under a `LastLayer` its θ is the layer's standard noise, whose zero is `.prior.loc`."""
        setting = self._setting(self._classes(data))
        rows = _as_rows(setting.model, data)
        prior = given(setting.family, rows)
        if setting.tilt_weight is not None:
            gap = gap_under(rows if self.reference is None else self.reference, setting.loss_fn, self.lam)
            prior = Tilted(prior, gap, self.tilt_weight * count_rows(rows))
        return Posterior(setting.loss_fn, prior, rows, self.lam)

    def fit(
        self, data: Any, *, key: Key | None = None, method: Method | None = None, num_classes: int | None = None
    ) -> Any:
        """A new task, from its rows; or many `Tasks` in one vectorised call.

        Args:
            method: The default is NUTS for up to 50 parameters, and otherwise VI. A `LastLayer` has its own.
            num_classes: Of new classes. The default is the highest label, plus one.
        """
        key = jax.random.key(0) if key is None else key
        rows, mask = (data.rows, data.mask) if isinstance(data, Tasks) else (data, True)
        classes = self._classes(rows, mask, num_classes)
        setting = self._setting(None if classes is None else classes.reshape(-1, classes.shape[-1])[0])
        is_head = isinstance(setting.model, Head)
        if method is None and not is_head:
            is_small = count_parameters(theta_like(self.base)) <= _MAX_SAMPLED
            method = NUTS(num_samples=500, num_chains=2) if is_small else VI()
        if isinstance(data, Tasks):
            Rows.checked("data", setting.loss_fn, data.pooled()[0])
            return fit_tasks(key, setting, data, method, classes).reported()
        if is_head:
            setting.model.check_batch(data)
            thetas, fit = fit_task(key, setting, _padded(data), method)
            return TaskFit(setting.model, thetas, fit.reported())
        assert method is not None
        start_key, fit_key, draw_key = jax.random.split(key, 3)
        init = start_of(start_key, self.base, _as_rows(self.model, data))
        fit = method.fit(fit_key, self.posterior(data), init).reported()
        return TaskFit(self.model, fit.draws(draw_key, _defaults.NUM_AVERAGED), fit)

    def predict(self, x: Any, data: Batch | None = None, *, key: Key | None = None) -> Prediction:
        """For rows x of a new task: given its `data`, or from the prior alone. It includes the learned noise."""
        if data is not None:
            return self.fit(data, key=key).predict(x)
        setting = self._setting()
        base = given(self.base, self.model.completed(x)) if hasattr(self.model, "completed") else setting.family
        thetas = base.sample(jax.random.key(0) if key is None else key, _NUM_DRAWS)
        return TaskFit(setting.model, thetas, None).predict(x)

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
            return summary_table(readable(flat), None, mass)
        offsets = even_draws(_NUM_DRAWS, len(flat), np.random.default_rng(0)) @ np.asarray(self.covariance_root).T
        in_order = lambda vector: collections.OrderedDict(readable(vector))  # JAX would sort a plain dict
        named = jax.jit(jax.vmap(in_order))(flat + np.vstack([0 * offsets[0], offsets]).astype(flat.dtype))
        return summary_table(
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
        return "Learning the prior met a NaN. Check the data and the labels, lower learning_rate, or change `inner`."

    def problems(self) -> list[str]:
        problems = []
        if self.convergence is not None and not self.convergence.converged:
            why = "its objective was still falling. Raise num_steps or learning_rate"
            failed = len(self.convergence.failed_groups)
            if np.isinf(self.objective).any():
                why = "some tasks' fits kept failing, so it could not step. Check the rows, try another `inner`"
            elif failed:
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
