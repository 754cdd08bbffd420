"""A NumPyro model as a loss and a prior."""

import collections
import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro import handlers
from numpyro.distributions import ExpandedDistribution, ImproperUniform, Independent, biject_to, constraints

from jgprior._core.batches import count_rows, take_rows, with_numbers_repeated
from jgprior._core.compiling import quick_jit
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior.errors import InputError

Arguments = Mapping[str, Any]
Trace = dict[str, dict[str, Any]]


def is_latent(site: Mapping[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_observed(site: Mapping[str, Any]) -> bool:
    return site["type"] == "sample" and site["is_observed"]


def _transform(site: Mapping[str, Any]) -> Any:
    return biject_to(site["kwargs"].get("constraint", constraints.real))


def with_params(model: Callable[..., Any], free: Mapping[str, Any]) -> Callable[..., Any]:
    """The model with its `param` sites set from unconstrained values."""
    value = lambda site: _transform(site)(free[site["name"]]) if site["type"] == "param" and free else None
    return handlers.substitute(model, substitute_fn=value)


def trace_at(model: Callable[..., Any], arguments: Arguments, value_of: Callable[[Any], Any]) -> Trace:
    """Run the model with each latent site set to `value_of(site)`, unseen by any outer handler."""
    fixed = handlers.substitute(
        handlers.seed(model, 0), substitute_fn=lambda site: value_of(site) if is_latent(site) else None
    )
    with handlers.block():
        return handlers.trace(fixed).get_trace(**arguments)


def _origin(site: Mapping[str, Any]) -> Any:
    """The unconstrained zero of a latent site."""
    if site["fn"].support.is_discrete:
        raise InputError(f"The site {site['name']!r} is discrete or has no data. Sum it out, or pass its observations.")
    return jnp.zeros(biject_to(site["fn"].support).inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"])))


def _at_origin(site: Mapping[str, Any]) -> Any:
    return biject_to(site["fn"].support)(_origin(site))


def _at_median(site: Mapping[str, Any]) -> Any:
    """Where NumPyro has no quantile function, the mean; and failing that, the unconstrained zero."""
    origin, inner = _at_origin(site), site["fn"]
    while isinstance(inner, ExpandedDistribution | Independent):
        inner = inner.base_dist
    for centre in (lambda: inner.icdf(0.5), lambda: inner.mean):
        with contextlib.suppress(NotImplementedError, ImportError, ValueError, TypeError):
            value = jnp.broadcast_to(centre(), origin.shape).astype(origin.dtype)
            return jnp.where(jnp.isfinite(value).all(), value, origin)
    return origin


def find_row_sites(model: Callable[..., Any], data: Arguments, static: Arguments) -> tuple[tuple[str, int], ...]:
    """The observed sites that grow with the rows, each with its row axis, found by adding a row."""
    latent: set[str] = set()

    def log_probs(rows: Arguments) -> dict[str, Any]:
        trace = trace_at(model, {**static, **rows}, _at_origin)
        latent.update(name for name, site in trace.items() if is_latent(site))
        for name, site in trace.items():
            if is_observed(site) and site["scale"] is not None:
                raise InputError(
                    f"The site {name!r} is scaled or subsampled. Remove that; use lam=, weights= or batch_size= "
                    "instead."
                )
        return {name: site["fn"].log_prob(site["value"]) for name, site in trace.items() if site["type"] == "sample"}

    given = jax.eval_shape(log_probs, data)
    try:
        more = jax.eval_shape(
            lambda rows: log_probs(take_rows(rows, np.zeros(count_rows(rows, "data") + 1, int))), data
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            "The model must take any number of rows: put every per-row argument in `data`, and size its plate "
            f"by one of them, as in len(y). With one more row it raised: {error}"
        ) from error
    grown = {
        name: [a != b for a, b in zip(s.shape, more[name].shape, strict=True)].index(True)
        for name, s in given.items()
        if s.shape != more[name].shape
    }
    per_row = sorted(grown.keys() & latent)
    if per_row:
        raise InputError(
            f"The site {per_row[0]!r} has a parameter for each row, so new rows have no loss. Integrate it out."
        )
    if not grown:
        raise InputError("No observed site has one entry per row. Pass the observations in `data`.")
    return tuple(grown.items())


def row_losses(trace: Trace, row_sites: tuple[tuple[str, int], ...]) -> Float[Array, "n"]:
    terms = (jnp.moveaxis(trace[name]["fn"].log_prob(trace[name]["value"]), axis, 0) for name, axis in row_sites)
    return -jnp.asarray(sum(term.reshape(len(term), -1).sum(1) for term in terms))


class NumPyroModel(eqx.Module):
    """A NumPyro model as `.loss` and `.prior`. θ maps each latent site to its *unconstrained* value.

    Args:
        data: The per-row arguments by name, observations included. Every batch is such a dict. A single number
            among them describes the whole task, as a subject's weight does, and the prior may depend on it.
        static: The other arguments, such as the number of groups.
    """

    model: Callable[..., Any] = eqx.field(static=True)
    data: dict[str, Any]
    static: dict[str, Any]
    row_sites: tuple[tuple[str, int], ...] = eqx.field(static=True)
    free_params: dict[str, Any]
    """The `numpyro.param` sites, unconstrained."""

    by_task: tuple[str, ...] = eqx.field(static=True)
    """The arguments that are one number for each task. Batches hold them once for each row."""

    def __init__(self, model: Callable[..., Any], data: Arguments, static: Arguments | None = None) -> None:
        self.by_task = tuple(
            name for name, value in data.items() if np.isscalar(value) or getattr(value, "ndim", 1) == 0
        )
        self.model, self.data, self.static = model, jax.tree.map(jnp.asarray, self.as_rows(data)), dict(static or {})
        self.row_sites = find_row_sites(self._program, self.data, self.static)

        def starts() -> dict[str, Any]:
            sites = trace_at(self._program, {**self.static, **self.data}, _at_origin).values()
            for site in sites:
                if site["type"] == "mutable" or (site["type"] == "param" and len(jax.tree.leaves(site["value"])) != 1):
                    raise InputError(
                        f"The site {site['name']!r} is not one array, as a network's is. Use jg.models.wrap."
                    )
            params = [site for site in sites if site["type"] == "param"]
            return {site["name"]: _transform(site).inv(jnp.asarray(site["value"], float)) for site in params}

        self.free_params = jax.jit(starts)()

    def as_rows(self, data: Arguments) -> dict[str, Any]:
        return with_numbers_repeated(dict(data))

    def _program(self, **arguments: Any) -> Any:
        first = lambda values: values[0] if np.ndim(values) else values
        return self.model(
            **{name: first(value) if name in self.by_task else value for name, value in arguments.items()}
        )

    @property
    def params(self) -> dict[str, Any]:
        """The `numpyro.param` sites, on the model's own scale."""
        return dict(_params(self))

    @property
    def params_in_likelihood(self) -> list[str]:
        theta = jax.tree.map(lambda leaf: leaf + 0.37, self.init())  # away from zero, where a product would hide one
        total = lambda free: eqx.tree_at(lambda each: each.free_params, self, free).loss(theta, self.data).sum()
        return [name for name, gradient in jax.grad(total)(self.free_params).items() if gradient.any()]

    def trace(self, theta: Theta, batch: Arguments) -> Trace:
        constrained = lambda site: biject_to(site["fn"].support)(theta[site["name"]])
        return trace_at(with_params(self._program, self.free_params), {**self.static, **batch}, constrained)

    def init(self, key: Key | None = None) -> Theta:
        """Each latent site at its prior's median, given the earlier ones at theirs."""
        return _medians(self)

    def completed(self, x: Arguments) -> dict[str, Any]:
        """With stand-ins for the arguments that it lacks."""
        x = self.as_rows(x)
        absent = {name: rows for name, rows in self.data.items() if name not in x}
        return {**take_rows(absent, jnp.zeros(count_rows(x, "x"), int)), **x}

    def loss(self, theta: Theta, batch: Arguments) -> Float[Array, "n"]:
        return row_losses(self.trace(theta, batch), self.row_sites)

    def predict(self, theta: Theta, x: Arguments) -> Any:
        """The distribution of the observed site. `x` holds the per-row arguments; the observations may be absent."""
        if len(self.row_sites) != 1 or not isinstance(x, Mapping):
            raise InputError("A NumPyro model predicts its one observed site, from a dict of per-row arguments.")
        name, whole = self.row_sites[0][0], self.completed(x)
        site = self.trace(theta, whole)[name]
        for absent in whole.keys() - x.keys():  # a stand-in may only be the observation itself
            if site["value"] is not whole[absent]:
                raise InputError(f"To predict, x needs the argument {absent!r}.")
        return site["fn"] if site["fn"].batch_shape else site["fn"].expand([count_rows(whole, "x")])

    def constrain(self, thetas: Thetas) -> dict[str, Any]:
        """Draws of every latent and deterministic site, on the model's own scale."""
        kept = lambda site: is_latent(site) or site["type"] == "deterministic"
        return jax.vmap(
            lambda theta: {name: s["value"] for name, s in self.trace(theta, self.data).items() if kept(s)}
        )(thetas)

    @property
    def prior(self) -> "SitePrior":
        """Everything but the per-row observations, with the Jacobians. It has `sample` if it is normalised."""

        def is_normalised(site: Any) -> bool:
            inner = site["fn"]
            while hasattr(inner, "base_dist"):
                inner = inner.base_dist
            return is_latent(site) and site["scale"] is None and not isinstance(inner, ImproperUniform)

        verdicts: list[bool] = []
        sites = lambda: _prior_sites(self, trace_at(self._program, {**self.static, **self.data}, _at_origin))
        jax.eval_shape(lambda: verdicts.extend(map(is_normalised, sites())))
        return SampledSitePrior(self) if all(verdicts) else SitePrior(self)


def _trace_at_medians(model: NumPyroModel) -> Trace:
    return trace_at(with_params(model._program, model.free_params), {**model.static, **model.data}, _at_median)


@quick_jit
def _medians(model: NumPyroModel) -> Theta:
    sites = _trace_at_medians(model).items()
    return {name: biject_to(site["fn"].support).inv(site["value"]) for name, site in sites if is_latent(site)}


@quick_jit
def _params(model: NumPyroModel) -> Any:
    sites = _trace_at_medians(model).items()
    return collections.OrderedDict((name, site["value"]) for name, site in sites if site["type"] == "param")


def _prior_sites(model: NumPyroModel, trace: Trace) -> list[Any]:
    return [site for name, site in trace.items() if site["type"] == "sample" and name not in dict(model.row_sites)]


class SitePrior(eqx.Module):
    model: NumPyroModel

    @property
    def params(self) -> dict[str, Any]:
        return self.model.params

    @property
    def is_trainable(self) -> "SitePrior":
        """The `param` sites, and not the data."""
        nothing = jax.tree.map(lambda _: False, self)
        return eqx.tree_at(lambda each: each.model.free_params, nothing, dict.fromkeys(self.model.free_params, True))

    def given(self, rows: Arguments) -> Self:
        """For the task of these rows, whose covariates it may read."""
        return eqx.tree_at(lambda each: each.model.data, self, self.model.as_rows(rows))

    def median(self) -> Theta:
        return self.model.init()

    def check_tasks(self, rows: Arguments) -> None:
        """`rows` has a leading axis of tasks. Tasks are padded and cut, which only a task's own covariates survive."""
        for name in (name for name, moves in jax.device_get(_moved_by_rows(self, rows)).items() if moves):
            raise InputError(
                f"The prior reads {name!r}, which varies within a task. A prior may depend only on what describes a "
                "whole task: pass that as a number, or as an argument that is the same in all of its rows."
            )

    def log_prob(self, theta: Theta) -> Scalar:
        total = jnp.asarray(0.0)
        for site in _prior_sites(self.model, self.model.trace(theta, self.model.data)):
            total += jnp.sum((1 if site["scale"] is None else site["scale"]) * site["fn"].log_prob(site["value"]))
            if is_latent(site):
                total += jnp.sum(biject_to(site["fn"].support).log_abs_det_jacobian(theta[site["name"]], site["value"]))
        return total


@quick_jit
def _moved_by_rows(prior: SitePrior, tasks: Arguments) -> dict[str, Any]:
    def of_task(rows: Arguments) -> dict[str, Any]:
        theta = jax.tree.map(lambda leaf: leaf + 0.37, prior.given(rows).median())
        repeated = lambda name: {
            **rows,
            name: jax.tree.map(lambda leaf: jnp.broadcast_to(leaf[-1], leaf.shape), rows[name]),
        }
        whole = prior.given(rows).log_prob(theta)
        return {name: jnp.abs(prior.given(repeated(name)).log_prob(theta) - whole) > 1e-4 for name in rows}

    return jax.tree.map(jnp.any, jax.vmap(of_task)(tasks))


class SampledSitePrior(SitePrior):
    def sample(self, key: Key, num_samples: int) -> Thetas:
        def one(key: Key) -> Theta:
            seeded = handlers.seed(with_params(self.model._program, self.model.free_params), key)
            with handlers.block():  # it may be called inside another model
                trace = handlers.trace(seeded).get_trace(**self.model.static, **self.model.data)
            return {
                name: biject_to(site["fn"].support).inv(site["value"])
                for name, site in trace.items()
                if is_latent(site)
            }

        return jax.vmap(one)(jax.random.split(key, num_samples))
