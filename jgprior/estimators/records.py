"""What is known about a fit and about a prior, beside their arrays. Files hold these as plain JSON."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from jgprior.certificates.units import MANY_REPEATS
from jgprior.grouped.convergence import Convergence

PriorKind = Literal["default", "wide", "carried"]
PRIOR_WORDS: Mapping[PriorKind, str] = {
    "default": "the default prior, which shrinks the coefficients as far as the rows suggest",
    "wide": "a wide normal prior",
}
"""Part of the stored format: in a model without `prior_kind`, they are all that names its prior."""


def _plain(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """A field that is None is left out of the JSON."""

    others: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The keys that have no field, such as a user's own. They are written back as they came."""
    nested: ClassVar[Mapping[str, Any]] = {}
    """How to read the fields that are records themselves."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        names = {field.name for field in dataclasses.fields(cls)} - {"others"}
        known = {name: value for name, value in stored.items() if name in names and value is not None}
        known = {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}
        known |= {name: read(known[name]) for name, read in cls.nested.items() if name in known}
        return cls(**known, others={name: value for name, value in stored.items() if name not in names})

    def to_json(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "others" and value is not None}
        return _plain({**self.others, **own})

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Certified(Record):
    """A certificate. Its figures are among the `others`."""

    predictor: Literal["randomised", "fixed"]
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurveRecord(Record):
    """The fields of a `Curve`, but for its function."""

    names: tuple[str, ...]
    columns: tuple[Any, ...]
    links: tuple[Any, ...]
    centre: tuple[float, ...]
    basis: tuple[Sequence[float], ...]
    values: tuple[float, ...]
    """At some made-up rows."""
    source: str | None = None
    """An import path, which is followed only with consent."""
    reads_history: bool | None = None
    clock: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Naming(Record):
    """What Python needs to take arrays, and to give labels back as they came."""

    input_names: tuple[str, ...] | None = None
    classes: Mapping[str, Any] | None = None
    """The label of each class, by its text."""

    def named_as(self, other: "Naming") -> Self:
        return self.but(input_names=other.input_names, classes=other.classes)


@dataclasses.dataclass(frozen=True, kw_only=True)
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
    doubts: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """For each column, the variance that not knowing its value adds to a row's output."""
    floor: float | None = None
    """The least probability of any class, under a certificate of the log-loss."""
    certificate: Certified | None = None
    from_frame: bool = True
    noise_scale: float | None = None
    """Learned with the prior, for a user's own model."""
    curve: CurveRecord | None = None
    time: str | None = None
    origins: tuple[float, ...] | None = None
    """Each group's first time, if the time counts from that."""

    nested: ClassVar[Mapping[str, Any]] = {"certificate": Certified.from_json, "curve": CurveRecord.from_json}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        kinds = {words: kind for kind, words in PRIOR_WORDS.items()}
        return super().from_json({"prior_kind": kinds.get(stored.get("prior", "")), **stored})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Drift(Record):
    """Sums over the groups of every update, of each one's mean scores and of their squares."""

    count: int
    sums: tuple[float, ...]
    squares: tuple[float, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grouping(Record):
    """Of a model of all groups: what was asked for, and how it stands."""

    by: tuple[str, ...]
    prior: Literal["ml", "held"] | None = None
    varying: Any = "auto"
    flexible: bool = False
    start: Mapping[str, float] | None = None
    covariates: Mapping[str, Sequence[str]] | None = None
    center_scale: float | None = None
    spread_scale: float | None = None
    warp: bool | None = None
    blocks: tuple[int, ...] = ()
    """The effects of each factor, if there are several."""
    log_evidence: float = 0.0
    drift: Drift | None = None
    checksums: tuple[str, ...] = ()
    """Of the tables that the command line has given it."""

    nested: ClassVar[Mapping[str, Any]] = {"drift": Drift.from_json}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Marginals(Record):
    """Of some terms, in the columns' own units."""

    names: tuple[str, ...]
    centres: tuple[float, ...]
    sds: tuple[float, ...]
    quantiles: tuple[Sequence[float], ...]
    """For each term, at the normal scores of `results.overview`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Overview(Record):
    """Of the population that a prior was learned from."""

    effects: Marginals
    spreads: tuple[Marginals, ...]
    """For each factor, the sds of its varying terms."""
    correlations: tuple[Sequence[float], ...] | None = None
    """Between the first factor's, unless they are very many."""
    groups: int | None = None

    nested: ClassVar[Mapping[str, Any]] = {
        "effects": Marginals.from_json,
        "spreads": lambda stored: tuple(map(Marginals.from_json, stored)),
    }


def _convergence(stored: Mapping[str, Any]) -> Convergence:
    return Convergence(**{**stored, "failed_groups": tuple(stored["failed_groups"])})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance(Naming):
    """Of a prior: how it was learned, and how it did on held-out groups. Older files lack many fields."""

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
    curve: CurveRecord | None = None
    time: str | None = None
    """The column along which each group wanders."""
    worth: float | None = None
    information: tuple[Sequence[float], ...] | None = None
    """One row's Fisher information about the coefficients, if they are few. The worth follows from it."""
    vague: float | None = None
    """The weight of its vague component, which is its last."""
    scores: Mapping[str, float] | None = None
    held_out: Mapping[str, float] | None = None
    """The metrics of the run that made it."""
    held_out_error: float | None = None
    notes: tuple[str, ...] | None = None
    data: tuple[str, ...] | None = None
    """The name of the table, if there was one."""
    model: Mapping[str, Any] | None = None
    noise_scale: float | None = None
    """These two are for a prior of any family, whose model may not be the estimators'."""
    checksums: tuple[str, ...] | None = None
    """Where a file of version 1 kept them."""

    nested: ClassVar[Mapping[str, Any]] = {
        "convergence": _convergence,
        "overview": Overview.from_json,
        "curve": CurveRecord.from_json,
    }
