"""Predictions from a posterior over a model's θ: draws or modes, or for a linear model a mixture of Gaussians."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jgprior._core.compiling import quick_jit
from jgprior._core.trees import from_named
from jgprior.errors import InputError
from jgprior.inference.predictive import Atoms, Draws, Predictive
from jgprior.models.base import Conditional
from jgprior.models.layout import linear_like
from jgprior.models.table import Table
from jgprior.priors.gaussians import Gaussians

_ATOMS = 512
_LEAST_DRAWS = 20
Named = dict[str, np.ndarray]
"""Parameters by name, each with a leading axis of draws."""


@quick_jit
def _network_outputs(model: Conditional, thetas: Any, x: Any) -> Any:
    arrays, rest = eqx.partition(thetas, eqx.is_inexact_array)
    return jax.lax.map(lambda each: model.outputs(eqx.combine(each, rest), x), arrays, batch_size=16)


def flat_draws(named: Named) -> np.ndarray:
    return np.hstack([np.asarray(named[name], float).reshape(len(named[name]), -1) for name in sorted(named)])


def named_draws(flat: np.ndarray, like: dict[str, Any]) -> Named:
    names = sorted(like)
    blocks = np.split(flat, np.cumsum([np.size(like[name]) for name in names])[:-1], axis=1)
    return {name: block.reshape(len(flat), *np.shape(like[name])) for name, block in zip(names, blocks, strict=True)}


@dataclasses.dataclass(frozen=True, eq=False)
class ThetaPosterior:
    """Where there are `thetas`, predictions average over them and not over the Gaussians."""

    model: Any
    gaussians: Gaussians | None
    thetas: Named | None

    @property
    def is_linear(self) -> bool:
        return getattr(self.model, "is_linear", False)

    @functools.cached_property
    def like(self) -> Any:
        return self.model.init(jax.random.key(0))

    @functools.cached_property
    def flat(self) -> np.ndarray:
        """The `thetas` of a linear model."""
        thetas = self.thetas or {}
        bias = np.zeros((len(thetas["weight"]), *self.model.likelihood.output_shape))
        return flat_draws({"bias": bias, **thetas})

    @functools.cached_property
    def has_draws(self) -> bool:
        """Modes stand out by repeating each other."""
        return self.thetas is not None and len(np.unique(flat_draws(self.thetas)[:, -8:], axis=0)) > _LEAST_DRAWS

    @functools.cached_property
    def coefficients(self) -> Gaussians:
        """Modes have no covariance to report, so theirs is NaN."""
        if self.gaussians is not None:
            return self.gaussians
        flat, like = self.flat, linear_like(self.model.likelihood, self.model.num_features)
        root = (flat - flat.mean(0)).T / len(flat) ** 0.5 if self.has_draws else np.full((flat.shape[1], 1), np.nan)
        return Gaussians(np.zeros(1), flat.mean(0)[None], root[None], like)

    def atoms(self, count: int = _ATOMS, *, whole: bool = False) -> Atoms:
        likelihood = self.model.likelihood
        if self.thetas is not None:
            return Atoms.of_draws(likelihood, self.flat)
        return Atoms.of(
            likelihood, self.coefficients, count / 2 if likelihood.is_normal and not whole else count, whole=whole
        )

    @functools.cached_property
    def _atoms(self) -> Atoms:
        return self.atoms()

    def predictive(self, rows: Table, variance: Any = 0.0) -> Predictive:
        likelihood, named = self.model.likelihood, self.thetas or {}
        if self.is_linear:
            return self._atoms.predictive(likelihood, rows, variance)
        outputs = np.asarray(_network_outputs(self.model, from_named(named, self.like, 1), rows.x))
        dispersion = {name: named[name] for name in likelihood.parameters()}
        return Predictive.of(likelihood, np.zeros(len(outputs)), outputs, dispersion, rows.column)

    def chosen(self, draws: Draws) -> np.ndarray:
        """Indices of a sampler's draws, in random order. None repeats until all have been used."""
        if not self.has_draws:
            raise InputError(
                "This fit kept only modes, so it has no posterior to draw from. Fit it with the default method."
            )
        return np.resize(draws.rng.permutation(len(next(iter((self.thetas or {}).values())))), draws.size)

    def joint(self, rows: Table, draws: Draws) -> Predictive:
        """Each atom is one draw."""
        if not self.is_linear:
            return self.predictive(rows).of_atoms(self.chosen(draws))
        if self.has_draws or self.gaussians is None:
            thetas = self.flat[self.chosen(draws)]
        else:
            thetas = self.gaussians.draws(draws.size, draws.rng)
        return Atoms(np.zeros(draws.size), thetas, None).predictive(self.model.likelihood, rows)
