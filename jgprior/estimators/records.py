"""What is known about a fit and about a prior, beside their arrays. Files hold these as plain JSON."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from jgprior.certificates.units import MANY_REPEATS
from jgprior.grouped.fitting.convergence import Convergence

_MAX_LISTED = 20
PriorKind = Literal["default", "wide", "carried"]
Number = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
"""JSON has null in place of NaN."""


class Record(BaseModel):
    """A field that is None is left out of the JSON. Keys that have no field are written back as they came."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, warnings=False)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Certified(Record):
    """A certificate. Its figures are among the keys that have no field."""

    predictor: Literal["randomised", "plain"]
    kind: str
    statements: tuple[str, ...]
    units: Literal["rows", "groups"] = "rows"
    repeated_share: float = 0.0
    plain_bound: float | None = None

    def claims(self, *, is_randomised: bool) -> tuple[str, ...]:
        """The statement that covers predictions of this kind, if any does."""
        if is_randomised or self.predictor != "randomised":
            return self.statements[:1]
        if self.plain_bound is None or self.kind != "certificate":
            return ()
        has_caution = self.repeated_share >= MANY_REPEATS and self.units == "rows"
        return (self.statements[1 + has_caution],)


class CurveRecord(Record):
    """The fields of a `Curve`, but for its function."""

    names: tuple[str, ...]
    columns: tuple[tuple[str, int, int], ...]
    links: tuple[tuple[int, int], ...]
    centre: tuple[Number, ...]
    basis: tuple[Sequence[Number], ...]
    values: tuple[Number, ...]
    """At some made-up rows."""
    source: str | None = None
    """An import path, which is followed only with consent."""
    reads_history: bool | None = None
    clock: int | None = None


class Naming(Record):
    """What Python needs to take arrays, and to give labels back as they came."""

    input_names: tuple[str, ...] | None = None
    classes: Mapping[str, Any] | None = None
    """The label of each class, by its text."""

    def named_as(self, other: "Naming") -> Self:
        return self.but(input_names=other.input_names, classes=other.classes)


class About(Naming):
    """Of a fitted model."""

    rows: int | None = None
    weight: float | None = None
    prior: str | None = None
    method: str | None = None
    """These two are in words, for the report."""
    prior_kind: PriorKind | None = None
    """None if an estimator cannot be given the same prior again."""
    levels: tuple[str, ...] | None = None
    """The classes, if they were listed."""
    lam: float = 1.0
    tilt_weight: float = 0.0
    notes: tuple[str, ...] = ()
    """On how the table was read."""
    advice: tuple[str, ...] = ()
    private: tuple[str, ...] | None = None
    """The warnings and advice that quote the table's labels or cells."""
    input_variances: Mapping[str, Number] = {}
    """For each column, the variance that not knowing its value adds to a row's output."""
    floor: float | None = None
    """The least probability of any class, under a certificate of the log-loss."""
    certificate: Certified | None = None
    from_frame: bool = True
    noise_scale: float | None = None
    """Learned with the prior, for a user's own model."""
    curve: CurveRecord | None = None
    time: str | None = None
    origins: tuple[Number, ...] | None = None
    """Each group's first time, if the time counts from that."""
    widened: Mapping[str, float] | None = None
    """For the terms of which the model was too sure: their sds in the summary, over the model's own."""


class Drift(Record):
    """Sums over the groups of every update, of each one's mean scores and of their squares."""

    count: int
    sums: tuple[Number, ...]
    squares: tuple[Number, ...]


class Grouping(Record):
    """Of a model of all groups: what was asked for, and how it stands."""

    by: tuple[str, ...]
    prior: Literal["ml", "held"] | None = None
    keywords: Mapping[str, Any] = {}
    """The estimator's others, where the model itself does not show them."""
    blocks: tuple[int, ...] = ()
    """The effects of each factor, if there are several."""
    log_evidence: Number = 0.0
    drift: Drift | None = None
    checksums: tuple[str, ...] = ()
    """Of the tables that the command line has given it."""


class Marginals(Record):
    """Of some terms, in the columns' own units."""

    names: tuple[str, ...]
    centres: tuple[Number, ...]
    sds: tuple[Number, ...]
    quantiles: tuple[Sequence[Number], ...]
    """For each term, at the normal scores of `results.overview`."""


class Overview(Record):
    """Of the population that a prior was learned from."""

    effects: Marginals
    spreads: tuple[Marginals, ...]
    """For each factor, the sds of its varying terms."""
    correlations: tuple[Sequence[Number], ...] | None = None
    """Between the first factor's, unless they are very many."""
    groups: int | None = None


class Provenance(Naming):
    """Of a prior: how it was learned, and how it did on held-out groups. A file may lack any field."""

    description: str | None = None
    jgprior: str | None = None
    """The version."""
    likelihood: str | None = None
    method: Literal["descent", "integration"] | None = None
    convergence: Convergence | None = None
    log_evidence: float | None = None
    varying: tuple[str, ...] | None = None
    """The columns whose slopes differ between groups."""
    spread: float | None = None
    """The median sd of the intercept between groups."""
    overview: Overview | None = None
    widened: Mapping[str, float] | None = None
    """As in `About`, for the population's effects."""
    curve: CurveRecord | None = None
    time: str | None = None
    """The column along which each group has a Gaussian process."""
    worth: float | None = None
    information: tuple[Sequence[Number], ...] | None = None
    """One row's Fisher information about the coefficients, if they are few. The worth follows from it."""
    vague: float | None = None
    """The weight of its vague component, which is its last."""
    scores: Mapping[str, Number] | None = None
    held_out: Mapping[str, Any] | None = None
    """The metrics of the run that made it."""
    held_out_error: float | None = None
    notes: tuple[str, ...] | None = None
    data: tuple[str, ...] | None = None
    """The name of the table, if there was one."""
    model: Mapping[str, Any] | None = None
    noise_scale: float | None = None
    """These two are for a prior of any family, whose model may not be the estimators'."""

    @classmethod
    def of_source(cls, source: Mapping[str, Any]) -> Self:
        """`priors.save` takes any JSON, so there a key may mean something else. It is then not read."""
        try:
            return cls.model_validate(source)
        except ValidationError as error:
            if "jgprior" in source:
                raise
            foreign = {problem["loc"][0] for problem in error.errors()}
            return cls.model_validate({key: value for key, value in source.items() if key not in foreign})


def on_widened(ratios: Mapping[str, float] | None) -> list[str]:
    if not ratios:
        return []
    largest = sorted(ratios, key=ratios.__getitem__, reverse=True)
    listed = ", ".join(f"{name} by {ratios[name]:.2f}" for name in largest[:_MAX_LISTED])
    others = f", and {len(ratios) - _MAX_LISTED} more by less" if len(ratios) > _MAX_LISTED else ""
    return [f"The data vary more than the model expects, so some intervals are widened: {listed}{others}."]
