"""What `learn_prior` trains: a family's parameters, λ, and the parameters that every task's likelihood shares."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp

from jgprior._core.types import Scalar
from jgprior.learning.setting import Setting
from jgprior.models.base import with_noise


def trainable(family: Any) -> Any:
    """Its floating-point arrays, or those that it marks with `is_trainable`."""
    return eqx.filter(family, getattr(family, "is_trainable", eqx.is_inexact_array))


class Shared(NamedTuple):
    """Of a model. None where it has none, or they are not learned."""

    log_noise: Scalar | None = None
    params: dict[str, Any] | None = None
    """A NumPyro model's `param` sites, unconstrained."""

    @classmethod
    def of(cls, model: Any, learn_noise: bool) -> "Shared":
        return cls(
            jnp.log(model.likelihood.noise_scale) if learn_noise else None, getattr(model, "free_params", None) or None
        )

    def into(self, model: Any) -> Any:
        if self.log_noise is not None:
            model = with_noise(model, jnp.exp(self.log_noise))
        return model if self.params is None else eqx.tree_at(lambda each: each.free_params, model, self.params)


def _is_its_own_prior(setting: Setting) -> bool:
    """A NumPyro model and its prior are one program, so they have one set of `param` sites."""
    inner_model = getattr(getattr(setting.family, "model", None), "model", None)
    return hasattr(setting.model, "free_params") and inner_model is setting.model.model


class Hyper(NamedTuple):
    """Checkpoints store its arrays in this order."""

    family: Any
    log_lam: Scalar | None
    shared: Shared

    @classmethod
    def of(cls, setting: Setting, *, learn_lam: bool, learn_noise: bool) -> "Hyper":
        shared = Shared() if _is_its_own_prior(setting) else Shared.of(setting.model, learn_noise)
        return cls(trainable(setting.family), jnp.log(setting.lam) if learn_lam else None, shared)

    def into(self, old: Setting, tilt_weight: Any) -> Setting:
        family = eqx.combine(self.family, old.family)
        shared = Shared(None, family.model.free_params) if _is_its_own_prior(old) else self.shared
        lam = old.lam if self.log_lam is None else jnp.exp(self.log_lam)
        tilt = None if old.tilt_weight is None else tilt_weight
        return Setting(family, shared.into(old.model), lam, tilt, old.reference, old.like)
