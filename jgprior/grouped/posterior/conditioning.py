"""From populations and rows to the posterior of each group: one group or many, of one factor or several."""

from collections.abc import Sequence

import numpy as np

from jgprior.errors import FitError
from jgprior.grouped.posterior.history import History
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.posterior.linked import LinkedGroups
from jgprior.inference.updating import NOT_FINITE
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.populations import Submodel

GroupPosterior = IndependentGroups | LinkedGroups


def condition(
    likelihood: Likelihood,
    submodels: Sequence[Submodel],
    rows: Table,
    *,
    are_training_rows: bool = False,
    blocks: Sequence[int] = (),
    lam: float = 1.0,
    tilt: float = 0.0,
    check: bool = True,
) -> GroupPosterior:
    """The groups' codes must count from 0.

    Args:
        are_training_rows: The populations were learned from these very rows. Otherwise they are a fixed prior.
        blocks: With several factors, the effects of a group of each.
        lam, tilt: The power of each group's likelihood, and the w of a tilt exp(−w·n·J) under its rows.
        check: Sample any group for which a Gaussian will not do.
    """
    if blocks:
        (submodel,) = submodels
        return LinkedGroups(likelihood, (submodel,), History.of(rows), tuple(blocks))
    if are_training_rows:
        return IndependentGroups(likelihood, tuple(submodels), History.of(rows))
    return IndependentGroups(likelihood, tuple(submodels), History.empty(rows.x.shape[1]), lam, tilt).updated(
        rows, check=check
    )


def problems(posterior: GroupPosterior) -> list[str]:
    """Of the groups' own fits."""
    sampled = posterior.sampled.values() if isinstance(posterior, IndependentGroups) else ()
    if not np.isfinite(posterior.log_evidence) and not sampled:
        raise FitError(NOT_FINITE)
    lines = list(dict.fromkeys(problem for group in sampled for problem in group.problems))
    if posterior.num_failed:
        lines.append(
            f"In {posterior.num_failed:,} group(s), the search for the group's own coefficients did not converge. Look "
            "for wild values, and check the likelihood."
        )
    if posterior.num_rough:
        lines.append(
            f"In {posterior.num_rough:,} group(s), the posterior is far from a Gaussian, so their predictions are "
            "rough. Fit those under `prior=prior_`, which samples it."
        )
    return lines
