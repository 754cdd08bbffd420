"""Notes that name an option to try: from the keywords, the look of the target, and held-out residuals."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.models.likelihoods import Likelihood

LEAST_ROWS = 30
NO_PRIOR = "there is no carried prior to add a vague component to"
_MAX_FOR_PAIRS = 12


def on_unused(has_no_effect: Mapping[str, Any], reason: str) -> list[str]:
    """A warning for the keywords that are marked."""
    names = [f"`{name}`" for name, is_marked in has_no_effect.items() if is_marked]
    if not names:
        return []
    verb, pronoun = ("has", "it") if len(names) == 1 else ("have", "them")
    return [f"{', '.join(names)} {verb} no effect, because {reason}. Leave {pronoun} out."]


def on_target(data: Dataset) -> Iterator[str]:
    """For a fit whose likelihood was not named."""
    name = data.target.name
    if data.target.dtype.kind != "f":
        levels = list(data.target.cat.categories)
        if len(levels) > 3 and all(level.isdigit() for level in levels):
            yield (
                f"The target {name!r} was read as {len(levels)} classes without an order. If it holds counts, try the "
                "likelihood poisson (--likelihood poisson); if ratings, ordinal."
            )
        return
    y = data.target.to_numpy()
    if len(y) and y.min() >= 0 and not (y % 1).any() and (y.min() <= 5 or y.mean() < 1.8 * y.std()):
        yield (
            f"The target {name!r} looks like counts, but was fitted as normal, which can predict below zero. Try the "
            "likelihood poisson or negative_binomial (--likelihood poisson), with any exposure (--exposure COL)."
        )
    elif len(y) >= LEAST_ROWS and y.min() > 0 and y.mean() < 1.8 * y.std():
        yield (
            f"The target {name!r} holds skewed amounts above zero, but was fitted as normal, which can predict below "
            "zero. Try the likelihood lognormal or gamma (--likelihood lognormal); a flexible prior learns a warp."
        )
    for flag in data.arrays if len(y) and y.min() > 0 else ():
        if (
            re.fullmatch(r"(?i)(.*[\s_.])?(event|status|cens\w*|died|dead|death)", flag)
            and data.features[flag].nunique() == 2
        ):
            yield (
                f"If {name!r} is a survival time and {flag!r} says whether it was censored, {flag!r} is no input. Try "
                f"the likelihood weibull (--likelihood weibull --event {flag})."
            )


def _without_line(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    values, x = values - values.mean(0), x - x.mean(0)
    return values - x * np.sum(values * x, 0) / np.maximum(np.sum(x**2, 0), 1e-12)


def curved_column(encoding: Encoding, x: np.ndarray, residuals: np.ndarray) -> str | None:
    """The column, or pair, that the residuals curve with, if that is both clear and large enough to matter."""
    spans = [(column, span.start) for column, span in encoding.spans() if column.scale and span.stop > span.start]
    numbers = [(column.name, index) for column, index in spans if column.levels is None]
    if len(x) < LEAST_ROWS or not numbers:
        return None
    z = np.clip(x[:, [index for _, index in numbers]], -3, 3)
    shapes = [_without_line(shape, z) for shape in (z * z, np.abs(z), z * z * z)]
    names = [repr(name) for name, _ in numbers] * len(shapes)
    if len(spans) <= _MAX_FOR_PAIRS:
        for (first, i), (second, j) in itertools.combinations(spans, 2):
            shapes.append(_without_line(_without_line(x[:, [i]] * x[:, [j]], x[:, [i]]), x[:, [j]]))
            names.append(f"{first.name!r} and {second.name!r} together")
    basis, centred = np.hstack(shapes), np.clip(residuals - residuals.mean(), *np.array([-4, 4]) * residuals.std())
    # The standard error allows each row its own variance.
    along, squares = (centred @ basis) ** 2, basis**2
    scores = along / (centred**2 @ squares + 1e-9)
    explained = along / (squares.sum(0) * (centred @ centred) + 1e-9)
    best = int(np.argmax(np.where(explained > 0.015, scores, 0)))
    return names[best] if explained[best] > 0.015 and scores[best] > 10 + 2 * np.log(len(names)) else None


def on_residuals(encoding: Encoding, likelihood: Likelihood, x: np.ndarray, residuals: np.ndarray) -> Iterator[str]:
    column = curved_column(encoding, x, residuals)
    if column:
        yield (
            f"Held-out residuals show a curve in {column}. Add a transformed column, such as a square or a logarithm; "
            "try model=mlp; or, with earlier groups, learn a prior with --flexible."
        )
    count, variance = len(residuals), np.mean(residuals**2)
    if count < LEAST_ROWS or not variance:
        return
    if (
        likelihood.is_normal
        and not likelihood.has_column
        and np.mean(residuals**4) / variance**2 > 4 + 4 * (24 / count) ** 0.5
    ):
        yield "Held-out residuals have heavy tails. Try the likelihood student_t (--likelihood student_t)."
    if likelihood.role == "exposure" and not likelihood.parameters() and variance > 1.3 + 4 * (2 / count) ** 0.5:
        yield (
            f"Held-out counts vary {variance:.1f} times as much as a Poisson's, so the intervals are too narrow. Try "
            "the likelihood negative_binomial (--likelihood negative_binomial)."
        )
