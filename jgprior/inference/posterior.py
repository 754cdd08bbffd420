"""The generalized posterior."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jgprior import priors
from jgprior._core.batches import Rows
from jgprior._core.checks import checked_scalar
from jgprior._core.precision import precise_jit, precisely
from jgprior._core.trees import as_pytree
from jgprior._core.types import Batch, LossFn, Number, Scalar, Theta
from jgprior.errors import InputError
from jgprior.models.base import trait
from jgprior.models.simulators import Simulator, gap_under
from jgprior.priors import Prior, Tilted


class Posterior(eqx.Module):
    """ρ(θ) ∝ [prior(θ)·exp(−λ·Σᵢ ℓ(θ, zᵢ))]^(1/T). Ordinary Bayes has λ = T = 1.

    Args:
        loss_fn: `(theta, batch) -> losses[n]`, deterministic and row by row.
        data: A batch, or a `Stream` of them for the minibatch methods.
        lam: λ ≥ 0, the power of the likelihood alone.
        temperature: T > 0. A cold posterior (T < 1) sharpens prior and likelihood together.
        weights: How many times each loss counts. They are not normalised.
        where: Which losses count. Rows that are masked out may hold NaN.

    >>> from jgprior.priors import Flat
    >>> posterior = Posterior(lambda theta, x: (theta - x) ** 2, Flat(), jnp.array([1.0, 3.0]), lam=0.5)
    >>> float(posterior.log_density(jnp.array(2.0)))
    -1.0
    """

    loss_fn: LossFn
    prior: Prior
    rows: Rows
    lam: Scalar
    temperature: Scalar

    def __init__(
        self,
        loss_fn: LossFn,
        prior: Prior,
        data: Batch,
        lam: Number = 1.0,
        *,
        temperature: Number = 1.0,
        weights: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        if not isinstance(prior, Prior):
            raise InputError(f"`prior` must have a log_prob method, but got {type(prior).__name__}. See jg.priors.")
        self.loss_fn = as_pytree(loss_fn)
        self.prior = prior
        self.rows = Rows.checked("data", loss_fn, data, weights, where)
        self.lam = checked_scalar("lam", lam)
        self.temperature = checked_scalar("temperature", temperature, positive=True)

    # By identity, so that `jax.jit(posterior.log_density)` works: arrays have no hash.
    __hash__ = object.__hash__

    @classmethod
    def with_jensen_gap(
        cls,
        loss_fn: LossFn,
        base: Prior,
        data: Batch,
        reference: Batch | Simulator,
        lam: Number = 1.0,
        *,
        strength: Number | None = None,
        spare: Iterable[str] = (),
    ) -> "Posterior":
        """The posterior under π_J ∝ base·exp(−strength·J(θ, λ)), from one λ. The strength defaults to n.

        At strength n the fit is biased however large n is; see `priors.Tilted`.
        """
        gap = gap_under(reference, loss_fn, lam)
        n = Rows(data).count
        return cls(loss_fn, Tilted(base, gap, n if strength is None else strength, spare=spare), data, lam)

    @classmethod
    def from_prior_file(
        cls, loss_fn: LossFn, path: Any, data: Batch, lam: Number | None = None, *, like: Any = None
    ) -> "Posterior":
        """The posterior that a prior file stands for, with its own tilt weight, and its own λ unless one is given."""
        header, prior = priors.describe(path), priors.load(path, like=like, base_only=True)
        if header["tilts"]:
            raise InputError(f"{path} has a tilt under a reference of its own. Use priors.load with that reference.")
        lam, strength = header["lam"] if lam is None else lam, header["tilt_weight"] * Rows(data).count
        return (
            cls.with_jensen_gap(loss_fn, prior, data, data, lam, strength=strength)
            if strength
            else cls(loss_fn, prior, data, lam)
        )

    @property
    def data(self) -> Batch:
        return self.rows.batch

    @property
    def has_one_mode(self) -> bool:
        """Do the model and the prior both declare it?"""
        return trait(self.loss_fn, "is_convex") and getattr(self.prior, "is_log_concave", False)

    def total_loss(self, theta: Theta) -> Scalar:
        """Σᵢ ℓ(θ, zᵢ)."""
        return jnp.asarray(sum(_total_loss(self.loss_fn, theta, rows) for rows in self.rows.parts()))

    @precisely
    def log_density(self, theta: Theta) -> Scalar:
        """ln ρ(θ), up to its normaliser."""
        return (self.prior.log_prob(theta) - self.lam * self.total_loss(theta)) / self.temperature


@precise_jit
def _total_loss(loss_fn: LossFn, theta: Theta, rows: Rows) -> Scalar:
    return rows.total(rows.losses(loss_fn, theta))
