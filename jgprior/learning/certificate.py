"""A certified predictor, and what may be said about it."""

import math
from typing import Any

import equinox as eqx
from jaxtyping import Array

from jgprior._core.types import Key, Scalar, Thetas
from jgprior.bounds import holdout_bound, kl_inverse
from jgprior.bounds.kinds import MEANING, Kind
from jgprior.inference.method import Checked
from jgprior.priors import MultivariateNormal, Normal

_NAMES = {"error": "error rate", "log_loss": "bounded log-loss", "loss": "loss"}


def _up(value: Any) -> str:
    return f"{math.ceil(float(value) * 1e4) / 1e4:.4f}"


class Certificate(Checked):
    risk_bound: Scalar
    """With probability 1 − δ, the randomised predictor's true loss is at most this. A log-loss is in nats."""
    empirical_risk: Scalar
    """Its loss on the m certified rows; if found by draws, raised by their correction."""
    kl: Scalar
    posterior: Normal | MultivariateNormal
    """The randomised predictor: draw a fresh θ from it for each prediction."""
    prior: Normal | MultivariateNormal
    holdout_risk: Scalar
    """The loss of the prior's mean, which never saw them, on the same m rows."""
    majority_error: Scalar | None
    in_range: Array
    m: int = eqx.field(static=True)
    delta: float = eqx.field(static=True)
    choices: int = eqx.field(static=True)
    """The priors that were tried, all paid for."""
    kind: Kind = eqx.field(static=True)
    loss: str = eqx.field(static=True)
    unit: float = eqx.field(static=True)
    outside_prior: bool = eqx.field(static=True)

    def sample(self, key: Key, num_samples: int) -> Thetas:
        return self.posterior.sample(key, num_samples)

    @property
    def holdout_bound(self) -> float:
        """The baseline: a bound on the prior's mean alone, which learns nothing from the m rows."""
        if self.loss == "error":
            return holdout_bound(round(float(self.holdout_risk) * self.m), self.m, self.delta)
        return self.unit * float(
            kl_inverse(min(float(self.holdout_risk) / self.unit, 1.0), -math.log(self.delta) / self.m)
        )

    def failure(self) -> str | None:
        if not self.in_range:
            return "The loss was NaN or left [0, 1], so nothing can be certified. Check the data, and rescale the loss."
        return (
            "Training for the certificate met a NaN. Check the data, and lower learning_rate."
            if math.isnan(self.risk_bound)
            else None
        )

    def caveats(self) -> list[str]:
        """What it covers and assumes."""
        lines = [MEANING[self.kind]]
        if self.kind == "certificate":
            average = {
                "error": " Its majority vote errs at most twice as often.",
                "log_loss": " The model average does no worse, once every probability is mixed up to "
                f"at least {math.exp(-self.unit):.2g}.",
            }
            lines.append(
                "It covers the randomised predictor, which draws fresh parameters for each prediction."
                + average.get(self.loss, "")
            )
        if self.outside_prior:
            lines.append("It assumes that none of these rows were among those that the prior was learned from.")
        return lines

    def statements(self) -> list[str]:
        claim = f"with probability {1 - self.delta:.4g}, the true {_NAMES[self.loss]} is at most {_up(self.risk_bound)}"
        if self.kind != "certificate":
            claim = f"{_up(self.risk_bound)}, which is no bound"
        baselines = {"hold-out bound of the same split": self.holdout_bound}
        if self.majority_error is not None:
            baselines["majority-class error"] = float(self.majority_error)
        lines = [
            f"{self.kind.capitalize()}: {claim} ({self.empirical_risk:.4f} on the {self.m} certified rows; KL "
            f"{self.kl:.2f}).",
            "Beside it: " + "; ".join(f"the {name} is {_up(value)}" for name, value in baselines.items()) + ".",
        ]
        if unbeaten := [name for name, value in baselines.items() if self.risk_bound >= value]:
            lines.append(
                f"It beats neither the {' nor the '.join(unbeaten)}."
                if unbeaten[1:]
                else f"It does not beat the {unbeaten[0]}."
            )
        return lines + self.caveats()

    def __str__(self) -> str:
        return "\n".join(self.statements())
