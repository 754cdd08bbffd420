"""What a bound may claim. The code decides this from how the bound was built; a caller can only lower it."""

from collections import Counter
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp

from jgprior._core.batches import Stream, row_bytes
from jgprior._core.checks import is_concrete
from jgprior._core.types import Batch, Scalar
from jgprior.inference.method import Checked
from jgprior.models.references import origin

Kind = Literal["certificate", "bound", "estimate", "objective"]

MEANING: dict[str, str] = {
    "certificate": "A certificate holds with the stated probability if the rows are independent draws from the "
    "distribution that future rows come from. It promises nothing about any other distribution, or about one row.",
    "bound": "A bound is a theorem about data from this simulator, up to the Monte Carlo error shown, provided that "
    "the prior and λ were fixed without the data or paid for. It promises nothing about real data.",
    "estimate": "An estimate is not a guarantee. It puts a sample or an annealing run in place of a true "
    "expectation, and these tend to err low.",
    "objective": "An objective promises nothing: its prior has seen the rows that it is evaluated on. It can be "
    "minimised, but must not be quoted as a bound.",
}


class Bound(Checked):
    """An upper bound in nats per row: the sum of its `terms`."""

    terms: dict[str, Scalar]
    stderr: Scalar
    """Monte Carlo error."""
    kind: Kind = eqx.field(static=True)
    delta: Any
    """The chance that it fails; None for a bound in expectation."""
    checks: tuple[Checked, ...]

    @property
    def value(self) -> Scalar:
        return jnp.asarray(sum(self.terms.values()))

    @property
    def meaning(self) -> str:
        return MEANING[self.kind]

    @property
    def reason(self) -> str | None:
        """Why the value is infinite, if it is."""
        return next((reason for check in self.checks if (reason := getattr(check, "reason", None))), None)

    def problems(self) -> list[str]:
        return [problem for check in self.checks for problem in check.problems()]


def positive(lam: Scalar) -> Scalar:
    """λ as a bound divides by it. A traced one cannot be refused, so it becomes NaN."""
    return jnp.where(lam > 0, lam, jnp.nan)


def reuses_rows(data: Batch, reference: Any) -> bool:
    """Is either batch contained in the other, or made from it? What cannot be checked counts as reuse."""
    if isinstance(reference, Stream) or origin(reference) or not is_concrete(data, reference):
        return True
    first, second = Counter(row_bytes(data)), Counter(row_bytes(reference))
    return first <= second or second <= first
