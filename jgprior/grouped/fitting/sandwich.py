"""The uncertainty about a population's mean, widened where the first factor's groups vary more than it expects."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jgprior.grouped.fitting.components import components_of
from jgprior.grouped.fitting.hyperposterior import Hyperposterior
from jgprior.grouped.fitting.solution import Solution
from jgprior.inference.widening import widening
from jgprior.models.layout import coefficient_indices


def widened(solution: Solution, draws: Hyperposterior, terms: Float[Any, "terms coefficients"]) -> Hyperposterior:
    coordinates, information = solution.objective.coordinates, solution.information
    basis, root = coordinates.mean_basis, solution.curvature.dense[coordinates.slices.mean]
    (whole,) = components_of(solution, draws, is_whole=True)
    indices, inverse = coefficient_indices(coordinates.likelihood, len(whole.centre)).ravel(), np.linalg.pinv(basis)
    reported = inverse @ whole.covariance[np.ix_(indices, indices)] @ inverse.T
    scores = [(information.scores @ basis, np.ones(len(information.scores)))]
    hessian = basis.T @ information.about_mean @ basis
    added = widening(scores, root @ root.T, hessian, terms @ basis, are_rows=False, reported=reported)
    return draws._replace(added_root=added) if added.size else draws
