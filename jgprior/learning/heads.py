"""A task under a `LastLayer`: its outputs are m(x) + φ(x)ᵀu with u ~ N(0, I), as under a table's flexible prior.

With one output, the prior descends the tasks' evidence. With several classes, u has a column for each, and Laplace's
evidence would need their whole Hessian. The prior then descends the loss of other rows at the mode, whose derivative
is implicit, and that mode is what predicts.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jgprior._core.batches import count_rows, take_rows
from jgprior._core.checks import is_concrete
from jgprior._core.types import Batch, Key, Scalar
from jgprior.errors import InputError
from jgprior.inference import MAP, Fit, Laplace
from jgprior.learning.inner import NUM_SCORING_DRAWS, Inner, average_loss
from jgprior.learning.linear_task import fit_linear
from jgprior.learning.setting import Setting
from jgprior.learning.tasks import HeldOut, Tasks
from jgprior.models.layers import CHECKED_ROWS, Design, candidate_layers, find_last, is_last
from jgprior.models.layout import Dispersion
from jgprior.models.likelihoods import Classes, Likelihood
from jgprior.models.likelihoods.base import is_count
from jgprior.priors import LastLayer, Normal

Effects = Float[Array, "effects ..."]

_ABSENT = -1e4
"""The logit of a class that a task lacks."""
_FIRST_NOISE = 0.3
"""As a share of the target's sd."""
_MODE_TOLERANCE = 1e-6
"""Nats. Below it, line searches in float32 are long and gain nothing."""
_QUERY_ROWS = 64
_HELD_OUT_CUTS = 32
_MODES_A_STEP = 4
_CELLS_A_STEP, _LEAST_ROWS_A_STEP, _MOST_ROWS_A_STEP = 2**16, 100, 320


class Head(eqx.Module):
    """The model of one task. Its θ is u, and it takes x as the network does, or as a `Design`."""

    network: Any
    family: LastLayer
    likelihood: Likelihood
    free_params: Dispersion
    """The likelihood's own parameters, which all tasks share."""
    classes: Bool[Array, "classes"] | None
    """Which of them this task has, if they are new in each."""

    @classmethod
    def of(cls, network: Any, family: LastLayer, classes: Any = None) -> "Head":
        num_outputs = family.mean.shape[1] if classes is None else len(classes)
        likelihood = network.likelihood
        if likelihood is None or classes is not None:
            likelihood = Classes(max(num_outputs, 2), log_odds=num_outputs == 1)
        dispersion = {name: family.body[name] for name in likelihood.parameters()}
        return cls(network, family, likelihood, dispersion, classes)

    @property
    def is_convex(self) -> bool:
        return self.likelihood.is_convex or self.likelihood.is_normal

    def init(self, key: Key | None = None) -> Effects:
        return jnp.zeros((len(self.family.mean), *self.likelihood.output_shape), self.family.mean.dtype)

    def setting(self, lam: Scalar, tilt_weight: Any) -> Setting:
        return Setting(Normal(self.init(), 1.0), self, lam, tilt_weight, None, self.init())

    def design(self, x: Any) -> Design:
        if isinstance(x, Design):
            return x
        family = self.family
        features, offset, column = family.layer.features(self.network, family.loc, jax.tree.map(jnp.asarray, x))
        if self.classes is not None:
            offset = jnp.tile(jnp.where(self.classes, 0, _ABSENT).astype(features.dtype), (len(features), 1))
        return Design(offset, features @ family.root, column.astype(features.dtype))

    def check_batch(self, batch: Batch) -> None:
        if not isinstance(batch, tuple | list) or len(batch) != 2 or np.shape(batch[1]) != (count_rows(batch),):
            raise InputError("A task under LastLayer is a batch (x, y), with one number in y for each row of x.")
        x, y = batch
        column = (x.column if isinstance(x, Design) else x[:, -1]) if self.likelihood.has_column else 1.0
        self.likelihood.check_labels(y, column)

    def as_rows(self, data: Batch) -> Batch:
        """With the body run once."""
        return self.design(data[0]), data[1]

    def loss(self, effects: Effects, batch: Batch) -> Float[Array, "n"]:
        offset, loadings, column = self.design(batch[0])
        return self.likelihood.checked_loss(self.free_params, offset + loadings @ effects, batch[1], column)

    def predict(self, effects: Effects, x: Any) -> Any:
        offset, loadings, column = self.design(x)
        return self.likelihood.distribution(self.free_params, offset + loadings @ effects, column)


def fit_head(key: Key, setting: Setting, task: Tasks) -> Fit:
    """For the `setting` of a `Head`, and rows that it has prepared."""
    head = setting.model
    if head.likelihood.output_shape:
        return MAP(tolerance=_MODE_TOLERANCE).fit(key, setting.posterior(task), head.init())
    if setting.tilt_weight is not None:
        return Laplace().fit(key, setting.posterior(task), head.init())
    design, y = task.rows
    return fit_linear(head.likelihood, head.free_params, design, y, setting.lam * task.mask)


def count_classes(labels: Any, mask: Any) -> np.ndarray:
    """Of each task: up to its highest label, and at least two."""
    labels = np.where(mask, np.asarray(labels, float), 0)
    if not is_count(labels).all():
        raise InputError(f"Labels must be whole numbers from 0, but one is {labels[~is_count(labels)][0]:g}.")
    return np.maximum(labels.max(-1) + 1, 2).astype(int)


def _cut_by_class(key: Key, task: Tasks, n: int) -> HeldOut:
    """The classes take turns to give n rows. The query has only the classes so shown, and those are numbered from 0."""
    (x, labels), size = task.rows, len(task.mask)
    row_key, class_key = jax.random.split(key)
    order = jnp.lexsort((jax.random.uniform(row_key, (size,)), labels, ~task.mask))
    is_real, positions = task.mask[order], jnp.arange(size)
    is_first = (positions == 0) | (labels[order] != jnp.roll(labels[order], 1))
    classes = jnp.cumsum(is_first) - 1
    ranks = positions - jax.lax.cummax(jnp.where(is_first, positions, 0))
    turns = jnp.argsort(jnp.where(is_real, ranks + jax.random.uniform(class_key, (size,))[classes], jnp.inf))
    order, classes, is_real = order[turns], classes[turns], is_real[turns]

    is_shown = positions < jnp.where(is_real.sum() > n, n, is_real.sum() // 2)
    is_present = jnp.zeros(size, bool).at[classes].max(is_shown)
    numbers = jnp.where(is_present[classes], jnp.cumsum(is_present)[classes] - 1, 0)
    is_scored = is_real & ~is_shown & is_present[classes]
    scored = jnp.argsort(~is_scored, stable=True)[: min(max(n, _QUERY_ROWS), max(size - n, size - size // 2))]
    take = lambda rows, mask: Tasks((take_rows(x, order[rows]), numbers[rows]), mask[rows])
    return HeldOut(take(positions[:n], is_shown), take(scored, is_scored))


class OfLastLayer(Inner):
    n: int = eqx.field(static=True, default=1)
    """With several classes, the rows that each step learns a task from."""
    num_classes: int | None = eqx.field(static=True, default=None)
    """The most that those rows can show, if the classes are new in each task."""
    has_classes: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(cls, family: LastLayer, tasks: Tasks, n: int) -> "OfLastLayer":
        if not family.is_exchangeable:
            return cls(n, None, family.mean.shape[1] > 1)
        labels = np.sort(np.where(tasks.mask, tasks.rows[1], np.inf), axis=1)
        most = 1 + np.sum((labels[:, 1:] > labels[:, :-1]) & np.isfinite(labels[:, 1:]), axis=1).max()
        if min(most, n) < 2:
            raise InputError("New classes need tasks with two or more of them, and an `n` of at least 2.")
        return cls(n, int(min(most, n)), True)

    def tasks_a_step(self, tasks: Tasks) -> int:
        cells = sum(leaf[0, 0].size for leaf in jax.tree.leaves(tasks.rows))
        rows = min(max(_CELLS_A_STEP // cells, _LEAST_ROWS_A_STEP), _MOST_ROWS_A_STEP)
        size = min(tasks.mask.shape[1], self.n + _QUERY_ROWS) if self.num_classes else tasks.mask.shape[1]
        return min(max(rows // size, 1), len(tasks), _MODES_A_STEP if self.has_classes else len(tasks))

    def cut(self, key: Key, tasks: Tasks, n: int) -> HeldOut:
        """A fixed number of cuts, however many the tasks."""
        return self.cut_once(key, take_rows(tasks, np.arange(_HELD_OUT_CUTS) % len(tasks)), n)

    @eqx.filter_jit
    def cut_once(self, key: Key, tasks: Tasks, n: int) -> HeldOut:
        if self.num_classes is None:
            return tasks.cut(key, n)
        return jax.vmap(lambda key, task: _cut_by_class(key, task, n))(jax.random.split(key, len(tasks)), tasks)

    def head(self, setting: Setting, support: Tasks) -> Head:
        if self.num_classes is None:
            return Head.of(setting.model, setting.family)
        classes = jnp.arange(self.num_classes) <= jnp.max(support.rows[1], where=support.mask, initial=1)
        return Head.of(setting.model, setting.family, classes)

    def _fit(self, key: Key, setting: Setting, task: Tasks) -> tuple[Setting, Any]:
        head = self.head(setting, task)
        own = head.setting(setting.lam, setting.tilt_weight)
        return own, fit_head(key, own, Tasks(head.as_rows(task.rows), task.mask))

    def free_energy(self, key: Key, setting: Setting, local: Any, task: Tasks) -> Scalar:
        if not self.has_classes:
            fit = self._fit(key, setting, task)[1]
            return jnp.where(fit.converged, -fit.log_marginal, jnp.nan)
        support, query = take_rows(self.cut_once(key, take_rows(task, None), self.n), 0)
        mean = self.query_loss(key, setting, None, support, query) / jnp.maximum(query.mask.sum(), 1)
        return setting.lam * task.mask.sum() * mean

    def query_loss(self, key: Key, setting: Setting, local: Any, support: Tasks, query: Tasks) -> Scalar:
        own, fit = self._fit(key, setting, support)
        draws = fit.draws(key, 2 * NUM_SCORING_DRAWS)
        return average_loss(own, draws.reshape(len(draws), -1), Tasks(own.model.as_rows(query.rows), query.mask))


def _check_network(model: Any) -> None:
    if not hasattr(model, "observed"):
        raise InputError("LastLayer needs the model itself: a built-in network, or one from jg.models.wrap.")


def checked_layer(model: Any, family: LastLayer, x: Any) -> Bool[Array, ""]:
    """Are the outputs linear in the family's layer? Where that is known to be false, it raises."""
    _check_network(model)
    is_linear = is_last(family.layer, model, family.body, x)
    if is_concrete(is_linear) and not is_linear:
        raise InputError(
            f"The outputs are not linear in {family.layer.weight!r}. Name the last layer, as LastLayer's `head`."
        )
    return is_linear


def prepared(model: Any, family: LastLayer, tasks: Any) -> LastLayer:
    """With the last layer found, and an unlearned family and its noise started on the scale of the target."""
    _check_network(model)
    if not isinstance(tasks, Tasks) or not isinstance(tasks.rows, tuple | list) or len(tasks.rows) != 2:
        raise InputError("LastLayer learns from related tasks of (x, y). Make them with jg.learning.Tasks.")
    rows, mask = tasks.pooled()
    real = np.flatnonzero(mask)
    x, y = take_rows(rows, real[np.linspace(0, len(real) - 1, min(len(real), CHECKED_ROWS)).astype(int)])
    likelihood, outputs, _ = eqx.filter_jit(model.observed)(family.body, x)
    layer = find_last([family.layer, *candidate_layers(family.body, family.head)], model, family.body, x)
    family = family if layer == family.layer else family.restarted(layer)
    if family.is_exchangeable:
        count_classes(tasks.rows[1], tasks.mask)
    else:
        Head.of(model, family).check_batch(take_rows(rows, real))
    is_unlearned = eqx.tree_equal(family, family.restarted(layer))
    if not (is_unlearned and likelihood.is_location):
        return family
    return _on_the_scale_of(family, np.asarray(outputs, float), np.asarray(y, float))


def _on_the_scale_of(family: LastLayer, outputs: np.ndarray, y: np.ndarray) -> LastLayer:
    """The given last layer is kept as far as it predicts y, which a pretrained one does."""
    sd = float(y.std()) or 1.0
    share = np.clip(np.cov(outputs, y)[0, 1] / (outputs.var(ddof=1) + 1e-30), 0, 1)
    coefficients = float(share) * family.layer.coefficients(family.body)
    if family.layer.bias is not None:
        coefficients = coefficients.at[-1].add(np.mean(y - share * outputs))
    body = family.layer.set(family.body, coefficients)
    if isinstance(body, dict) and "log_scale" in body:
        body = body | {"log_scale": jnp.full_like(body["log_scale"], np.log(_FIRST_NOISE * sd))}
    return eqx.tree_at(lambda each: each.body, family, body).restarted(family.layer, sd)
