"""A table's coefficients, widened where its rows or groups vary more than the model expects."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.thetas import named_draws
from jgprior.inference.linear import row_gradients
from jgprior.inference.widening import Scores, widening
from jgprior.models.layout import layout_of
from jgprior.models.table import Table
from jgprior.priors.gaussians import Gaussians, lower_root

_ENTRIES_AT_ONCE = 2**19


def _row_scores(fitted: Fitted, rows: Table, theta: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    step, outputs = max(_ENTRIES_AT_ONCE // len(theta), 1), layout_of(fitted.likelihood).outputs
    for start in range(0, rows.num_rows, step):
        block = rows.take(slice(start, start + step))
        gradients = np.where(block.weights[:, None] > 0, row_gradients(fitted.likelihood, block, theta), 0)
        of_weights = (block.x[:, :, None] * gradients[:, None, :outputs]).reshape(block.num_rows, -1)
        yield slice(start, start + step), np.hstack([gradients, of_weights])


def _unit_scores(
    fitted: Fitted, rows: Table, theta: np.ndarray, lam: float, groups: np.ndarray | None
) -> Iterator[Scores]:
    if groups is None:
        yield from ((lam * scores, rows.weights[block]) for block, scores in _row_scores(fitted, rows, theta))
        return
    codes = pd.factorize(groups)[0]
    totals = np.zeros((codes.max() + 1, len(theta)))
    for block, scores in _row_scores(fitted, rows, theta):
        np.add.at(totals, codes[block], lam * rows.weights[block, None] * scores)
    yield totals, 1.0 * (np.bincount(codes, rows.weights) > 0)


def widened(fitted: Fitted, rows: Table, lam: float, groups: np.ndarray | None) -> tuple[Fitted, dict[str, float]]:
    """And the ratio of each widened term's sd to the model's own. `rows` are as the likelihood counts them."""
    if fitted.site is None or not (fitted.gaussians or fitted.has_draws):
        return fitted, {}
    own, terms = fitted.coefficients, fitted.terms
    root, centre = own.covariance_root, own.mean
    scores = _unit_scores(fitted, rows, centre, lam, groups)
    added = widening(
        scores, root @ root.T, lam * fitted.site.precision, terms.gradients(centre), are_rows=groups is None
    )
    if not added.size:
        return fitted, {}
    if not fitted.likelihood.is_ordered:  # the noise is no term
        added[layout_of(fitted.likelihood).dispersion_slice] = 0
    if fitted.gaussians is not None:
        columns = np.concatenate([own.roots, np.broadcast_to(added, (len(own.roots), *added.shape))], axis=-1)
        fitted = fitted.but(gaussians=Gaussians(own.log_weights, own.means, lower_root(columns), own.like))
    if fitted.has_draws:
        draws = fitted.over_theta.flat
        normals = fitted.generator(0).normal(size=(len(draws), added.shape[1]))
        fitted = fitted.but(thetas=named_draws(draws + (normals - normals.mean(0)) @ added.T, own.like))
    return fitted, terms.widened(own, fitted.coefficients)
