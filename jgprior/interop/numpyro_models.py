"""A NumPyro model as a loss and a prior."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from numpyro import handlers
from numpyro.distributions import ImproperUniform, biject_to, constraints

from jgprior._core.batches import count_rows, take_rows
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
        more = jax.eval_shape(log_probs, take_rows(data, jnp.zeros(count_rows(data, "data") + 1, int)))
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
    if per_row := sorted(grown.keys() & latent):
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
        data: The per-row arguments by name, observations included. Every batch is such a dict.
        static: The other arguments, such as the number of groups.
    """

    model: Callable[..., Any] = eqx.field(static=True)
    data: dict[str, Any]
    static: dict[str, Any]
    row_sites: tuple[tuple[str, int], ...] = eqx.field(static=True)
    free_params: dict[str, Any]
    """The `numpyro.param` sites, unconstrained."""

    def __init__(self, model: Callable[..., Any], data: Arguments, static: Arguments | None = None) -> None:
        self.model, self.data, self.static = model, jax.tree.map(jnp.asarray, dict(data)), dict(static or {})
        self.row_sites = find_row_sites(model, self.data, self.static)
        sites = trace_at(model, {**self.static, **self.data}, _at_origin).values()
        self.free_params = {
            site["name"]: _transform(site).inv(jnp.asarray(site["value"], float))
            for site in sites
            if site["type"] == "param"
        }

    @property
    def params(self) -> dict[str, Any]:
        """The `numpyro.param` sites, on the model's own scale."""
        trace = self.trace(self.init(), self.data)
        return {name: trace[name]["value"] for name in self.free_params}

    @property
    def params_in_likelihood(self) -> list[str]:
        theta = jax.tree.map(lambda leaf: leaf + 0.37, self.init())  # away from zero, where a product would hide one
        total = lambda free: eqx.tree_at(lambda each: each.free_params, self, free).loss(theta, self.data).sum()
        return [name for name, slope in jax.grad(total)(self.free_params).items() if slope.any()]

    def trace(self, theta: Theta, batch: Arguments) -> Trace:
        constrained = lambda site: biject_to(site["fn"].support)(theta[site["name"]])
        return trace_at(with_params(self.model, self.free_params), {**self.static, **batch}, constrained)

    def init(self, key: Key | None = None) -> Theta:
        trace = trace_at(self.model, {**self.static, **self.data}, _at_origin)
        return {name: _origin(site) for name, site in trace.items() if is_latent(site)}

    def loss(self, theta: Theta, batch: Arguments) -> Float[Array, "n"]:
        return row_losses(self.trace(theta, batch), self.row_sites)

    def predict(self, theta: Theta, x: Arguments) -> Any:
        """The distribution of the observed site. `x` holds the per-row arguments; the observations may be absent."""
        if len(self.row_sites) != 1 or not isinstance(x, Mapping):
            raise InputError("A NumPyro model predicts its one observed site, from a dict of per-row arguments.")
        count = count_rows(x, "x")
        stand_ins = take_rows({name: rows for name, rows in self.data.items() if name not in x}, jnp.zeros(count, int))
        name, observed = self.row_sites[0][0], self.trace(theta, {**stand_ins, **x})
        for absent in stand_ins:  # a stand-in may only be the observation itself
            if observed[name]["value"] is not stand_ins[absent]:
                raise InputError(f"To predict, x needs the argument {absent!r}.")
        found = observed[name]["fn"]
        return found if found.batch_shape else found.expand([count])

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

        sites = _prior_sites(self, self.trace(self.init(), self.data))
        return SampledSitePrior(self) if all(map(is_normalised, sites)) else SitePrior(self)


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

    def log_prob(self, theta: Theta) -> Scalar:
        total = jnp.asarray(0.0)
        for site in _prior_sites(self.model, self.model.trace(theta, self.model.data)):
            total += jnp.sum((1 if site["scale"] is None else site["scale"]) * site["fn"].log_prob(site["value"]))
            if is_latent(site):
                total += jnp.sum(biject_to(site["fn"].support).log_abs_det_jacobian(theta[site["name"]], site["value"]))
        return total


class SampledSitePrior(SitePrior):
    def sample(self, key: Key, num_samples: int) -> Thetas:
        def one(key: Key) -> Theta:
            seeded = handlers.seed(with_params(self.model.model, self.model.free_params), key)
            with handlers.block():  # it may be called inside another model
                trace = handlers.trace(seeded).get_trace(**self.model.static, **self.model.data)
            return {
                name: biject_to(site["fn"].support).inv(site["value"])
                for name, site in trace.items()
                if is_latent(site)
            }

        return jax.vmap(one)(jax.random.split(key, num_samples))
