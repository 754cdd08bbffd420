"""Whether fitted sites measured their columns in the same units, judged by the ranges that their models hold.

Another unit multiplies a column's size and its width alike, whereas sites that really differ seldom do.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jgprior.data.encoding import Column
from jgprior.estimators.results.fitted import Fitted

_LARGE_FACTOR = 4
_SMALL_FACTOR = 1.4
"""Enough where the ranges do not meet in the middle, as for pounds and kilograms."""


def _odd_sites(columns: Sequence[Column], sizes: np.ndarray, *, may_stretch: bool) -> tuple[np.ndarray, int]:
    """The places of those that stand out, and of a typical one."""
    low, high = np.array([(column.low, column.high) for column in columns], float).T
    varies = np.flatnonzero(high > low)
    if len(varies) < 2:
        return varies[:0], 0
    low, high, sizes = low[varies], high[varies], sizes[varies]
    log_sizes, log_widths = np.log(np.maximum(-low, high)), np.log(high - low)
    typical = np.argsort(log_sizes)[len(varies) // 2]
    by_size, by_width = log_sizes - log_sizes[typical], log_widths - log_widths[typical]
    chance = 2 / np.sqrt(np.minimum(sizes, sizes[typical]))  # the range of few rows varies by itself
    log_factor = np.where(by_size * by_width > 0, np.minimum(np.abs(by_size), np.abs(by_width)), 0) - chance
    middles = (low + high) / 2
    is_apart = (np.abs(middles - middles[typical]) > np.minimum(high - low, (high - low)[typical]) / 2) & (
        np.abs(by_size - by_width) < np.log(2)
    )
    is_odd = log_factor > np.log(np.where(is_apart & (not may_stretch), _SMALL_FACTOR, _LARGE_FACTOR))
    return varies[is_odd], int(varies[typical])


def other_units(sites: Sequence[Fitted]) -> Iterator[str]:
    first, sizes = sites[0], np.array([site.about.rows or 1 for site in sites])
    compared = {f"column {name!r}": [site.encoding.by_name[name] for site in sites] for name in first.encoding.by_name}
    target = f"target {first.encoding.target.name!r}"
    if not (first.likelihood.has_classes or first.likelihood.is_discrete):
        compared[target] = [site.encoding.target for site in sites]
    for label, columns in compared.items():
        # A site's own effect on times is a factor, just as a unit is.
        odd, typical = _odd_sites(columns, sizes, may_stretch=label == target and first.likelihood.is_censored)
        if len(odd):
            spans = [f"{columns[i].low:.4g} to {columns[i].high:.4g} in model {i + 1}" for i in (*odd[:3], typical)]
            yield (
                f"The {label} runs from {', '.join(spans[:-1])}, but from {spans[-1]}. If its units differ, the prior "
                "is wrong: convert it, and fit those sites again."
            )
