"""Informative, optimal and gradient-learned priors, and training for a certificate."""

from jgprior.learning.certification import certify
from jgprior.learning.conflict import check_conflict, with_vague_component
from jgprior.learning.descent import learn_prior
from jgprior.learning.informative import informative_prior, iterate_prior, optimal_prior
from jgprior.learning.objective import prior_objective
from jgprior.learning.tasks import Tasks

__all__ = [
    "Tasks",
    "certify",
    "check_conflict",
    "informative_prior",
    "iterate_prior",
    "learn_prior",
    "optimal_prior",
    "prior_objective",
    "with_vague_component",
]
