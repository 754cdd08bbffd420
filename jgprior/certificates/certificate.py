"""A PAC-Bayes certificate, and what may be said about it."""

import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp

from jgprior._core.trees import map_parameters
from jgprior._core.types import Key, Scalar, Thetas
from jgprior.certificates.statements import Statement, up
from jgprior.priors import MultivariateNormal, Normal


class Certificate(Statement):
    kl: Scalar
    posterior: Normal | MultivariateNormal
    """The randomised predictor: draw a fresh θ from it for each prediction."""
    prior: Normal | MultivariateNormal
    holdout_risk: Scalar
    """The loss of the prior's mean on the same m units."""
    plain_bound: Scalar | None
    """With probability 1 − δ, a bound on the same loss of the average over `draws`. None for your own loss."""
    num_averaged: int = eqx.field(static=True)
    is_symmetric: bool = eqx.field(static=True)
    """The average picks the class that the posterior's mean does."""
    outside_prior: bool = eqx.field(static=True)
    own_start: bool = eqx.field(static=True)
    """The prior was trained from weights that the model supplied, which may have a past."""
    inequality: str = eqx.field(static=True)

    method: ClassVar[str] = "pac_bayes"
    predictor: ClassVar[str] = "randomised"

    def sample(self, key: Key, num_samples: int) -> Thetas:
        return self.posterior.sample(key, num_samples)

    def draws(self, key: Key) -> Thetas:
        """The θ whose averaged probabilities `plain_bound` covers."""
        if not self.is_symmetric:
            return self.sample(key, self.num_averaged)
        half = self.sample(key, -(-self.num_averaged // 2))
        return map_parameters(lambda each, loc: jnp.concatenate([each, 2 * loc - each]), half, self.posterior.loc)

    @property
    def holdout_bound(self) -> float | None:
        """The baseline: a bound on the prior's mean alone. None if that mean has seen the certified rows."""
        return self.test_bound(self.holdout_risk) if self.kind == "certificate" else None

    def caveats(self) -> list[str]:
        lines = super().caveats()
        if self.kind == "certificate":
            floor = f" Every probability is first mixed up to at least {math.exp(-self.unit):.2g}."
            lines.append(
                "It covers the randomised predictor, which draws fresh parameters for each prediction "
                "(`predict --randomised`)." + floor * (self.loss == "log_loss")
            )
        if self.outside_prior:
            lines.append("It assumes that none of these rows were among those that the prior was learned from.")
        if self.own_start:
            lines.append("It assumes that the model's starting weights, from `init`, were not trained on these rows.")
        return lines

    def statements(self) -> list[str]:
        lines = [
            f"{self.kind.capitalize()}: {self.claim('the randomised predictor', self.risk_bound)} "
            f"({self.empirical_risk:.4f} on the {self.m} certified {self.units}; KL {self.kl:.2f}; {self.inequality}).",
            *self.repeats(),
        ]
        if self.kind == "certificate" and self.plain_bound is not None:
            lines.append(f"For plain `predict`: {self.claim('the averaged predictor', self.plain_bound)}.")
        given = {"hold-out bound of the prior's mean": self.holdout_bound, "majority-class error": self.majority_error}
        baselines = {name: float(value) for name, value in given.items() if value is not None}
        if baselines:
            lines.append("Beside it: " + "; ".join(f"the {name} is {up(v)}" for name, v in baselines.items()) + ".")
        unbeaten = [name for name, value in baselines.items() if self.risk_bound >= value]
        if unbeaten:
            lines.append(
                f"It beats neither the {' nor the '.join(unbeaten)}."
                if unbeaten[1:]
                else f"It does not beat the {unbeaten[0]}."
            )
        return lines + self.caveats()
