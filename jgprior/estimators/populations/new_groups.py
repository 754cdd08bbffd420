"""Test groups, each fitted to some of its rows as a user would, and scored on others."""

import dataclasses

import numpy as np
import pandas as pd

from jgprior._core.precision import in_float64
from jgprior.data.dataset import Dataset
from jgprior.estimators.fits.fitting import fit_table
from jgprior.estimators.fits.solvers import shared_scale_prior
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.spec import Spec
from jgprior.inference.updating import update

_MAX_SCORED_ROWS = 50


@in_float64()
def losses_of_new_groups(prior: CarriedPrior, old: Dataset, new: Dataset, spec: Spec) -> pd.DataFrame:
    """Each group's mean loss under the prior, under its linear submodel, and under no and complete pooling."""
    unfitted, losses = prior.template, []
    pooled = fit_table(dataclasses.replace(old, groups=None), spec.likelihood, levels=spec.levels).fitted
    linear = [submodel for submodel in prior.submodels if not submodel.has_network]
    groups = np.zeros(len(new)) if new.groups is None else new.groups
    for group in np.unique(groups):
        indices = np.flatnonzero(groups == group)
        if len(indices) <= spec.n:
            continue
        if prior.curve is not None and prior.curve.reads_history and new.lines is not None:
            indices = indices[np.argsort(new.lines[indices])]
        halves = indices[: spec.n], indices[spec.n :][:_MAX_SCORED_ROWS]
        seen, scored = (dataclasses.replace(new.take(half), groups=None) for half in halves)
        fits = {"test_loss": fit_table(seen, prior=prior).fitted}
        if 0 < len(linear) < len(prior.submodels):
            fits["test_linear_loss"] = fit_table(seen, prior=prior.with_submodels(linear)).fitted
        if prior.curve is None:  # these baselines are linear, which would flatter a curve
            rows = linear_rows(seen, unfitted.encoding)
            alone = update(unfitted.likelihood, shared_scale_prior(unfitted.likelihood, rows), rows).gaussians
            fits |= {"test_no_pooling_loss": unfitted.but(gaussians=alone), "test_complete_pooling_loss": pooled}
        losses.append({name: np.average(fit.losses(scored), weights=scored.weights) for name, fit in fits.items()})
    return pd.DataFrame(losses)
