"""Terms that the rows cannot estimate: those that others determine, and levels whose outcome never varies."""

from collections.abc import Iterator

import numpy as np

from jgprior.data.dataset import Dataset
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.terms import contrasts_of
from jgprior.grouped.model.basis import independent_columns
from jgprior.models.table import Table

_MAX_NAMED = 5
_MAX_TERMS = 1000
_ROWS_AT_ONCE = 2**14
_FIRST_ROWS = 4
"""For each term. If that many show no dependence, the others cannot."""
_NEGLIGIBLE = 1e-4
"""Of a standardised coefficient."""


def _listed(items: list[str]) -> str:
    rest = [f"and {len(items) - _MAX_NAMED} more"] if len(items) > _MAX_NAMED else []
    return "; ".join([*items[:_MAX_NAMED], *rest])


def _dependencies(x: np.ndarray, to_terms: np.ndarray) -> dict[int, np.ndarray]:
    """For each term that those before it determine, those terms."""
    mean, gram = x.mean(0, dtype=float), np.zeros((to_terms.shape[1],) * 2)
    for start in range(0, len(x), _ROWS_AT_ONCE):
        design = (x[start : start + _ROWS_AT_ONCE] - mean) @ to_terms
        gram += design.T @ design
    sds = np.sqrt(np.diag(gram))
    sds = np.where(sds > 1e-9 * sds.max(), sds, np.inf)
    correlation = gram / np.outer(sds, sds)
    kept = independent_columns(correlation)
    others = np.setdiff1d(np.arange(len(gram)), kept)
    slopes = np.linalg.solve(correlation[np.ix_(kept, kept)], correlation[np.ix_(kept, others)])
    return {int(term): kept[np.abs(row) > _NEGLIGIBLE] for term, row in zip(others, slopes.T, strict=True)}


def _aliases(unfitted: Fitted, rows: Table) -> list[str]:
    names, contrasts = contrasts_of(unfitted.encoding)
    if not 1 < len(names) < min(len(rows.x), _MAX_TERMS):  # with no more rows than terms, all are
        return []
    to_terms = np.linalg.pinv(contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True))
    some = rows.x[:: len(rows.x) // (_FIRST_ROWS * len(names)) + 1]
    dependencies = _dependencies(some, to_terms) and _dependencies(rows.x, to_terms)
    described = []
    for term, others in dependencies.items():
        if len(others):
            relation = "a copy" if len(others) == 1 else "a weighted sum"
            listed = ", ".join(repr(names[other]) for other in others[:_MAX_NAMED])
            described.append(f"{names[term]!r} is {relation} of {listed}{', …' if len(others) > _MAX_NAMED else ''}")
    return described


def _extremes(unfitted: Fitted, rows: Table) -> dict[str, np.ndarray]:
    """The rows whose outcome would be likeliest at an infinite output, for each way to be so."""
    likelihood, classes = unfitted.likelihood, unfitted.encoding.classes or ()
    if len(classes) == 2 or likelihood.is_ordered:
        return {f"only the class {classes[index]!r}": rows.y == index for index in (0, len(classes) - 1)}
    if classes:
        return {f"none of the class {name!r}": rows.y != index for index, name in enumerate(classes)}
    if likelihood.is_censored:
        return {"no event": rows.column == 0}
    only_events = {"only events": rows.y == rows.column} if likelihood.role == "trials" else {}
    return {"only zeros": rows.y == 0} | only_events


def _levels(unfitted: Fitted, data: Dataset) -> Iterator[tuple[list[str], np.ndarray]]:
    """For each column of categories or of two numbers: the names of its levels, and each row's, or −1."""
    for name, column in unfitted.encoding.by_name.items():
        values = data.arrays[name]
        if column.levels is not None:
            yield [f"{name}[{level}]" for level in column.levels], column.codes(values)
        elif column.scale and not ((values > column.low) & (values < column.high)).any():
            ends = [f"{name} = {column.shown(end)}" for end in column.range]
            yield ends, np.where(np.isnan(values), -1, values == column.high)


def _separated(unfitted: Fitted, data: Dataset, rows: Table) -> list[str]:
    if not unfitted.likelihood.levels_off:
        return []
    extremes = {words: is_extreme for words, is_extreme in _extremes(unfitted, rows).items() if not is_extreme.all()}
    described = []
    for names, codes in _levels(unfitted, data):
        sizes = np.bincount(codes + 1, minlength=len(names) + 1)[1:]
        for words, is_extreme in extremes.items():
            counts = np.bincount(codes + 1, is_extreme, len(names) + 1)[1:]
            indices = np.flatnonzero((counts == sizes) & (sizes > 0))
            described += [f"{names[index]!r} has {words} in its {sizes[index]:,} row(s)" for index in indices]
    return described


def on_aliases(unfitted: Fitted, rows: Table) -> list[str]:
    aliases = _aliases(unfitted, rows)
    if not aliases:
        return []
    return [
        f"Some terms have no estimate of their own, because {_listed(aliases)}. Only their combined effect is known, "
        "and its split between them is arbitrary. Predictions hold. Drop one of the columns."
    ]


def on_separation(unfitted: Fitted, data: Dataset, rows: Table) -> list[str]:
    separated = _separated(unfitted, data, rows)
    if not separated:
        return []
    return [
        f"Some levels have no finite estimate: {_listed(separated)}. The rows only bound such a coefficient, so its "
        "size comes from the prior, or from where the search stopped. Merge the level with another, or read only the "
        "bound."
    ]
