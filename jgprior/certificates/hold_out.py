"""The hold-out certificate of a fixed predictor."""

import dataclasses
import math
from typing import Any, ClassVar, Literal

import numpy as np

from jgprior import _defaults as defaults
from jgprior._core.batches import Rows
from jgprior._core.checks import check_counts, check_range
from jgprior._core.precision import precisely
from jgprior._core.types import Batch, LossFn, Theta
from jgprior.certificates.risks import Risk, majority_error
from jgprior.certificates.statements import Statement, up
from jgprior.certificates.units import check_not_trained_on, real_rows, repeated_share, shares_of
from jgprior.models import Model
from jgprior.models.base import check_model


class HoldOutCertificate(Statement):
    method: ClassVar[str] = "hold_out"
    predictor: ClassVar[str] = "plain"

    @classmethod
    def of(
        cls, risks: Any, risk: Risk, labels: Any, groups: Any, *, delta: float, choices: int, saw_data: bool = False
    ) -> "HoldOutCertificate":
        """From each held-out row's loss, scaled to [0, 1]."""
        check_range("delta", delta, 0, 1, open_ends=True)
        check_counts(choices=choices)
        risks = np.asarray(risks, float)
        shares, m = (None, len(risks)) if groups is None else shares_of(groups)
        in_range, mean = ((risks >= 0) & (risks <= 1)).all(), risk.unit * np.average(risks, weights=shares)
        majority = float(majority_error(labels, shares)) if risk.name == "error" else None
        kind: Any = "objective" if saw_data else "certificate"
        certificate = cls(
            math.nan, mean, majority, in_range, m, delta, choices, kind, risk.name, risk.unit, groups is not None
        )
        return (
            dataclasses.replace(certificate, risk_bound=certificate.test_bound(mean, choices))
            if in_range
            else certificate
        )

    def caveats(self) -> list[str]:
        floor = f" Every probability is first mixed up to at least {math.exp(-self.unit):.2g}."
        covers = (
            "It covers the fixed predictor, as plain `predict` gives it, and assumes that these rows had no part in "
            "training or choosing it." + floor * (self.loss == "log_loss")
        )
        return super().caveats() + ([covers] if self.kind == "certificate" else [])

    def statements(self) -> list[str]:
        first = (
            f"{self.kind.capitalize()}: {self.claim('the fixed predictor', self.risk_bound)} "
            f"({self.empirical_risk:.4f} on the {self.m} certified {self.units})."
        )
        beside = (
            []
            if self.majority_error is None
            else [f"Beside it: the majority-class error is {up(self.majority_error)}."]
        )
        return [first, *self.repeats(), *beside, *self.caveats()]


@precisely
def certify_hold_out(
    model: Model,
    theta: Theta,
    rows: Batch,
    delta: float = defaults.DELTA,
    *,
    loss: Literal["error", "log_loss"] | LossFn = "error",
    groups: Any = None,
    floor: float = defaults.Certify.floor,
    choices: int = 1,
    saw_data: bool = False,
) -> HoldOutCertificate:
    """A bound on the true loss of one trained θ, from rows that had no part in training or choosing it.

    For the error rate of independent rows it is the exact binomial bound; otherwise Chernoff's, in kl form.
    The keywords are those of `certify`. If you test k networks on these rows and keep the best, pass `choices=k`.

    >>> from jgprior.models import Logistic
    >>> theta, rows = {"weight": np.ones(1), "bias": np.zeros(())}, (np.ones((100, 1)), np.ones(100, int))
    >>> round(certify_hold_out(Logistic(1), theta, rows).risk_bound, 4)  # 1 − δ^(1/100)
    0.0295
    """
    check_model(model, "loss", "predict")
    rows, groups = real_rows(model, rows, groups)
    rows = Rows.checked("rows", model.loss, rows).batch
    if not saw_data:
        check_not_trained_on(model, rows)
    risk = Risk.of(model, loss, floor, theta, rows)
    labels = rows[1] if risk.name == "error" else None
    certificate = HoldOutCertificate.of(
        risk(theta, rows), risk, labels, groups, delta=delta, choices=choices, saw_data=saw_data
    )
    return dataclasses.replace(certificate, repeated_share=repeated_share(rows)).reported()
