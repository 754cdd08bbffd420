"""What every certificate says in the same words."""

import abc
import math
from decimal import Decimal
from typing import Any

import equinox as eqx

from jgprior.bounds import holdout_bound, kl_inverse
from jgprior.bounds.kinds import MEANING, Kind
from jgprior.certificates.units import MANY_REPEATS
from jgprior.inference.method import Checked

LOSS_NAMES = {
    "error": "error rate",
    "token_error": "share of wrong tokens in a sequence",
    "log_loss": "bounded log-loss",
    "loss": "loss",
}


def up(value: Any) -> str:
    return f"{math.ceil(float(value) * 1e4) / 1e4:.4f}"


class Statement(Checked):
    """The parts that the PAC-Bayes and the hold-out certificate share."""

    risk_bound: Any
    """With probability 1 − δ, the true loss of the `predictor` is at most this. A log-loss is in nats."""
    empirical_risk: Any
    """Its loss on the m certified units; if found by draws, raised by their correction."""
    majority_error: Any
    in_range: Any
    m: int = eqx.field(static=True)
    """The independent units: rows, or groups."""
    delta: float = eqx.field(static=True)
    choices: int = eqx.field(static=True)
    """The priors or settings that were tried, all paid for."""
    kind: Kind = eqx.field(static=True)
    loss: str = eqx.field(static=True)
    unit: float = eqx.field(static=True)
    grouped: bool = eqx.field(static=True)
    repeated_share: float = eqx.field(static=True, default=0.0, kw_only=True)
    """Of the certified rows, those that equal a row which the prior or the model saw, or else each other."""

    @property
    def units(self) -> str:
        return "groups" if self.grouped else "rows"

    def test_bound(self, risk: Any, choices: int = 1) -> float:
        """For a fixed predictor with this loss on the m units: binomial where that is exact, else Chernoff's."""
        if self.loss == "error" and not self.grouped:
            return holdout_bound(round(float(risk) * self.m), self.m, self.delta / choices)
        budget = math.log(choices / self.delta) / self.m
        return self.unit * float(kl_inverse(min(float(risk) / self.unit * (1 + 1e-6), 1.0), budget))

    def failure(self) -> str | None:
        if not self.in_range:
            return "The loss was NaN or left [0, 1], so nothing can be certified. Check the data, and rescale the loss."
        if math.isnan(self.risk_bound):
            return "Training for the certificate met a NaN. Check the data, and lower learning_rate."
        return None

    def claim(self, predictor: str, bound: Any) -> str:
        if self.kind != "certificate":
            return f"{up(bound)}, which is no bound"
        where = ", on average over new groups," * self.grouped
        chance = f"{1 - Decimal(str(self.delta)):f}"
        what = f"the true {LOSS_NAMES[self.loss]}{where}"
        return f"with probability {chance}, {what} is at most {up(bound)} for {predictor}"

    def repeats(self) -> list[str]:
        return (
            [
                f"Caution: {self.repeated_share:.0%} of the certified rows equal other rows. If they are copies, or "
                "the same subjects again, this figure says nothing about new subjects: name the group column. In a "
                "table of a few categories, such repeats are innocent."
            ]
            if self.repeated_share >= MANY_REPEATS and not self.grouped
            else []
        )

    def caveats(self) -> list[str]:
        """What it covers and assumes."""
        if self.grouped and self.kind == "certificate":
            return [
                "A certificate holds with the stated probability if the groups are independent draws from the "
                "distribution that future groups come from. Each group counts equally, whatever its size. It promises "
                "nothing about any other distribution, or about one group."
            ]
        return [MEANING[self.kind]]

    @abc.abstractmethod
    def statements(self) -> list[str]: ...

    def __str__(self) -> str:
        return "\n".join(self.statements())
