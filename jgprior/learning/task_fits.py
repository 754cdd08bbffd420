"""New tasks under a learned prior: one, or many in one vectorised call."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jgprior import _defaults
from jgprior._core.checks import check_range
from jgprior._core.precision import precise_jit
from jgprior._core.trees import map_parameters, named_parameters
from jgprior._core.types import Batch, Key, Theta, Thetas
from jgprior.errors import InputError
from jgprior.inference import Fit, predict
from jgprior.inference.method import Checked, Method
from jgprior.inference.prediction import Prediction
from jgprior.learning.heads import Head, fit_head
from jgprior.learning.setting import Setting, given
from jgprior.learning.tasks import Tasks


def summary_table(values: dict[str, Any], draws: dict[str, Any] | None, mass: float) -> Any:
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


@precise_jit
def _row_losses(model: Any, thetas: Thetas, data: Batch) -> Float[Array, "n"]:
    each = eqx.filter_vmap(lambda theta: getattr(model, "loss", model)(theta, data))(thetas)
    return np.log(len(each)) - jax.nn.logsumexp(-each, axis=0)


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
        if hasattr(self.model, "check_batch"):
            self.model.check_batch(data)
        return _row_losses(self.model, self.thetas, data)

    def summary(self, mass: float = _defaults.MASS) -> Any:
        """The task's own parameters by name, as a frame. A NumPyro model's are constrained."""
        draws = self.model.constrain(self.thetas) if hasattr(self.model, "constrain") else named_parameters(self.thetas)
        return summary_table({name: np.mean(values, axis=0) for name, values in draws.items()}, draws, mass)


def _with_classes(model: Any, classes: Any) -> Any:
    return model if classes is None else eqx.tree_at(lambda head: head.classes, model, classes)


@eqx.filter_jit
def _over_tasks(function: Any, model: Any, classes: Any, thetas: Thetas, rows: Any) -> Any:
    one = lambda classes, thetas, rows: function(_with_classes(model, classes), thetas, rows)
    return eqx.filter_vmap(one)(classes, thetas, rows)


class TaskFits(Checked):
    """Many new tasks. Every array has a leading axis of tasks, and `fits[i]` is one task's `TaskFit`."""

    model: Any
    thetas: Thetas
    fit: Any
    classes: Bool[Array, "tasks classes"] | None
    count: int = eqx.field(static=True)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> TaskFit:
        classes, thetas, fit = _take((self.classes, self.thetas, self.fit), range(self.count)[index])
        return TaskFit(_with_classes(self.model, classes), thetas, fit)

    def _check(self, rows: Any) -> Any:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(rows)]
        if any(len(shape) < 2 or shape[0] != self.count for shape in shapes):
            raise InputError(f"The rows need the leading axes ({self.count} tasks, rows), but have shapes {shapes}.")
        return jax.tree.map(jnp.asarray, rows)

    def predict(self, x: Any) -> Prediction:
        """For x with the leading axes (tasks, rows)."""
        return _over_tasks(predict, self.model, self.classes, self.thetas, self._check(x))

    def losses(self, tasks: Tasks) -> Float[Array, "tasks rows"]:
        """−ln of each row's predictive density. Padding is NaN."""
        losses = _over_tasks(_row_losses, self.model, self.classes, self.thetas, self._check(tasks.rows))
        return jnp.where(tasks.mask, losses, jnp.nan)

    def problems(self) -> list[str]:
        suspects = np.flatnonzero(~np.asarray(getattr(self.fit, "converged", np.zeros(self.count, bool))))
        fit = jax.device_get(self.fit)
        reasons = {index: _reasons(_take(fit, index)) for index in suspects}
        failed = [index for index, each in reasons.items() if each]
        if not failed:
            return []
        return [f"In {len(failed)} of {self.count} tasks, such as number {failed[0]}: {reasons[failed[0]][0]}"]


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index] if eqx.is_array(leaf) else leaf, tree)


def _reasons(fit: Fit) -> list[str]:
    failure = fit.failure()
    return [failure] if failure else fit.problems()


def start_of(key: Key, family: Any, rows: Batch) -> Theta:
    return map_parameters(lambda leaf: jnp.median(leaf, axis=0), given(family, rows).sample(key, 64))


@precise_jit
def fit_task(key: Key, setting: Setting, task: Tasks, method: Method | None) -> tuple[Thetas, Fit]:
    """Only a `Head` needs no `method`."""
    start_key, fit_key, draw_key = jax.random.split(key, 3)
    if isinstance(setting.model, Head):
        task = Tasks(setting.model.as_rows(task.rows), task.mask)
    if method is None:
        fit = fit_head(fit_key, setting, task)
    else:
        fit = method.fit(fit_key, setting.posterior(task), start_of(start_key, setting.family, task.rows))
    return fit.draws(draw_key, _defaults.NUM_AVERAGED), fit


@eqx.filter_jit
def fit_tasks(key: Key, setting: Setting, tasks: Tasks, method: Method | None, classes: Any) -> TaskFits:
    def one(key: Key, task: Tasks, classes: Any) -> tuple[Thetas, Fit]:
        own = eqx.tree_at(lambda each: each.model, setting, _with_classes(setting.model, classes))
        return fit_task(key, own, task, method)

    thetas, fit = eqx.filter_vmap(one)(jax.random.split(key, len(tasks)), tasks, classes)
    return TaskFits(setting.model, thetas, fit, classes, len(tasks))
