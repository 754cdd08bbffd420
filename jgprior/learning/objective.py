"""The objective from which a prior is learned, and the choice of each task's posterior in it."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from jgprior._core.checks import as_float, known_equal
from jgprior._core.precision import precisely
from jgprior._core.types import Key, Number, Scalar
from jgprior.errors import InputError
from jgprior.learning.heads import OfLastLayer, checked_layer
from jgprior.learning.inner import Conjugate, Inner, Laplace, Particles, Variational, free_energies
from jgprior.learning.setting import Setting, theta_like
from jgprior.learning.tasks import Tasks
from jgprior.models.base import trait
from jgprior.priors import LastLayer
from jgprior.priors.families import GaussianFamily

InnerName = Literal["auto", "conjugate", "laplace", "variational", "particles"]


def check_inner(name: InnerName, setting: Setting) -> None:
    if name not in get_args(InnerName):
        raise InputError(f"`inner` must be auto, conjugate, laplace, variational or particles, but got {name!r}.")
    if name != "auto" and isinstance(setting.family, LastLayer):
        raise InputError("LastLayer finds each task's posterior in its own way. Leave `inner` out.")
    if name == "conjugate" and not _is_conjugate(setting):
        raise InputError(
            "The conjugate form needs LinearGaussian with a noise_scale, a Gaussian family and tilt_weight=0."
        )


def _is_conjugate(setting: Setting) -> bool:
    is_gaussian = isinstance(setting.family, GaussianFamily)
    return trait(setting.model, "is_quadratic") and is_gaussian and setting.tilt_weight is None


def choose_inner(key: Key, name: InnerName, setting: Setting) -> Inner:
    if name in ("auto", "conjugate") and _is_conjugate(setting):
        return Conjugate()
    if name == "laplace":
        if not isinstance(setting.family, GaussianFamily):
            raise InputError("The Laplace inner step needs a Gaussian family. Use inner='variational'.")
        return Laplace.of(key, setting)
    return Particles() if name == "particles" else Variational()


@precisely
def prior_objective(
    key: Key,
    model: Any,
    family: Any,
    tasks: Tasks,
    lam: Number = 1.0,
    *,
    tilt_weight: Number = 0.0,
    reference: Any = None,
    inner: InnerName = "auto",
) -> Scalar:
    """The mean over tasks of −ln E_family exp(−λn·L̂ − w·n·J), differentiable in the family: for your own loop.

    It is exact where the model is conjugate, and otherwise an estimate from particles that errs upward. With
    `inner="laplace"` it is that of `fit_laplace`, or NaN if any task's fit fails. That fit starts at the family's
    mean, or at `model.init(key)` if the mean is near zero. A `LastLayer` of one output uses its own linear model.
    At w = 1 it is λn times the expectation bound; at w = 0, the negative log-marginal of empirical Bayes.
    """
    if inner == "variational":
        raise InputError("The variational inner step keeps a state for each task. Use learn_prior, or inner='laplace'.")
    tilt = None if known_equal(tilt_weight, 0) else tilt_weight
    setting = Setting(family, model, as_float(lam), tilt, reference, theta_like(family))
    check_inner(inner, setting)
    if isinstance(family, LastLayer):
        return _of_last_layer(key, setting, tasks)
    chosen = choose_inner(key, inner, setting)
    return free_energies(key, Particles() if isinstance(chosen, Variational) else chosen, setting, None, tasks).mean()


def _of_last_layer(key: Key, setting: Setting, tasks: Tasks) -> Scalar:
    if setting.family.mean.shape[1] > 1 or setting.reference is not None:
        raise InputError(
            "This objective takes a LastLayer of one output, and no reference. For classes, use learn_prior. If the "
            f"last layer is not {setting.family.layer.weight!r}, name it with LastLayer(init, head=...)."
        )
    is_last = checked_layer(setting.model, setting.family, jax.tree.map(lambda leaf: leaf[0], tasks.rows[0]))
    return free_energies(key, OfLastLayer(), setting, None, tasks).mean() * jnp.where(is_last, 1, jnp.nan)
