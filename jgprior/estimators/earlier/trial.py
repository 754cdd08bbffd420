"""A prior on trial: new groups are fitted to some of their rows, as a user would, and scored on others."""

import dataclasses

import numpy as np
import pandas as pd

from jgprior._core.precision import in_float64
from jgprior.data.dataset import Dataset
from jgprior.estimators.earlier.groups import Request
from jgprior.estimators.fits.fitting import fit_table
from jgprior.estimators.fits.solvers import shared_scale_prior
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.inference.updating import update

_MAX_SCORED_ROWS = 50


@in_float64()
def losses_of_new_groups(prior: CarriedPrior, old: Dataset, new: Dataset, request: Request) -> pd.DataFrame:
    """Each group's mean loss under the prior, under its linear part, under no pooling and under complete pooling."""
    blank, losses = prior.template, []
    pooled = fit_table(dataclasses.replace(old, groups=None), request.likelihood, levels=request.levels).fitted
    linear = [member for member in prior.members if member.warp is None]
    groups = np.zeros(len(new)) if new.groups is None else new.groups
    for group in np.unique(groups):
        if len(places := np.flatnonzero(groups == group)) > request.n:
            if prior.curve is not None and prior.curve.reads_history and new.lines is not None:
                places = places[np.argsort(new.lines[places])]
            parts = places[: request.n], places[request.n :][:_MAX_SCORED_ROWS]
            seen, scored = (dataclasses.replace(new.take(part), groups=None) for part in parts)
            fits = {"test_loss": fit_table(seen, prior=prior).fitted}
            if 0 < len(linear) < len(prior.members):
                fits["test_linear_loss"] = fit_table(seen, prior=prior.with_members(linear)).fitted
            if prior.curve is None:  # these baselines are linear, which would flatter a curve
                rows = linear_rows(seen, blank.encoding)
                alone = update(blank.likelihood, [shared_scale_prior(blank.likelihood, rows)], rows).members
                fits |= {"test_no_pooling_loss": blank.but(members=alone), "test_complete_pooling_loss": pooled}
            losses.append({name: np.average(fit.losses(scored), weights=scored.weights) for name, fit in fits.items()})
    return pd.DataFrame(losses)
