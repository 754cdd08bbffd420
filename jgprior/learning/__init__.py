"""Informative, optimal and gradient-learned priors, and training for a certificate."""

from jgprior.learning.conflict import check_conflict, with_vague_component
from jgprior.learning.informative import informative_prior, iterate_prior, optimal_prior
from jgprior.learning.objective import prior_objective
from jgprior.learning.tasks import Tasks

__all__ = [
    "Tasks",
    "check_conflict",
    "informative_prior",
    "iterate_prior",
    "optimal_prior",
    "prior_objective",
    "with_vague_component",
]
