"""Joint draws of a fitted model's coefficients and targets."""

from typing import Any

import numpy as np
import pandas as pd

from jgprior._core.checks import check_counts
from jgprior._core.precision import in_float64
from jgprior.data.dataset import Dataset
from jgprior.errors import InputError
from jgprior.estimators.inputs.frames import announce
from jgprior.estimators.results.fitted import Fitted
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.predict import curves
from jgprior.inference import predictive
from jgprior.inference.predictive import Draws
from jgprior.models.features import NUM_FEATURES
from jgprior.models.layout import layout_of
from jgprior.models.table import Table
from jgprior.priors.population_gaussians import point_masses

MAX_NUMBERS = 10**8
_NUMBERS_AT_ONCE = 2**24


def _check_size(count: int, what: str) -> None:
    if count > MAX_NUMBERS:
        raise InputError(f"That is {count:,} numbers, and the limit is {MAX_NUMBERS:,}. Ask for fewer {what}.")


def coefficients(fitted: Fitted, num: int, random_state: Any) -> pd.DataFrame:
    check_counts(num=num)
    posterior, rng = fitted.coefficients, fitted.generator(random_state)
    _check_size(num * posterior.means.shape[1], "draws")
    if fitted.has_only_thetas:
        return fitted.terms.values(fitted.over_theta.flat[fitted.over_theta.chosen(Draws(num, rng))])
    return fitted.terms.values(posterior.draws(num, rng))


def _unmodelled(fitted: Fitted, data: Dataset, rows: Table) -> list[tuple[np.ndarray, np.ndarray]]:
    """What no parameter stands for, as sds and a number for the rows that share each draw of it."""
    # The curve beyond the old rows is the population's, so every group shares a draw of it.
    beyond = ((variances, np.zeros(len(data))) for variances in fitted.extrapolation_variances(rows).T)
    return [
        (np.sqrt(variances), np.arange(len(data)) if labels is None else pd.factorize(labels)[0])
        for variances, labels in (*fitted.unknowns(data), *beyond)
        if variances.any()
    ]


def _targets(fitted: Fitted, atoms: predictive.Predictive, draws: Draws, noise: bool) -> np.ndarray:
    """As [draws, rows], with an axis of classes for their probabilities."""
    if not fitted.likelihood.has_classes:
        values, target = (
            atoms.by_atom(predictive.outcomes if noise else predictive.expected, draws.rng),
            fitted.encoding.target,
        )
        return values * target.scale + target.mean
    chances = atoms.by_atom(predictive.expected, draws.rng)
    chances = fitted.floored(chances.reshape(-1, chances.shape[-1])).reshape(chances.shape)
    levels = draws.rng.random((*chances.shape[:2], 1))
    return np.sum(np.cumsum(chances, axis=-1)[..., :-1] < levels, axis=-1) if noise else chances


@in_float64()
def targets(fitted: Fitted, data: Dataset, count: int, random_state: Any, *, noise: bool) -> np.ndarray:
    """As [rows, draws]. Classes are their indices; without noise they are probabilities, as [rows, classes, draws]."""
    check_counts(n_samples=count)
    if not len(data):
        raise InputError("There are no rows to draw for.")
    encoding, data, num_outputs = fitted.encoding, fitted.counted(data), layout_of(fitted.likelihood).outputs
    _check_size(len(data) * count * len(encoding.classes or [None]), "rows or draws")
    rows, rng, blocks, num_undefined = fitted.encoded(data), fitted.generator(random_state), [], 0
    unmodelled = _unmodelled(fitted, data, rows)
    numbers_a_draw = len(data) * (1 + encoding.num_features + NUM_FEATURES) * num_outputs
    if fitted.groups is not None and (fitted.groups.has_process or len(fitted.factors) > 1):
        numbers_a_draw += fitted.groups.history.num_rows
    step = max(_NUMBERS_AT_ONCE // numbers_a_draw, 1)
    for start in range(0, count, step):
        draws = Draws(min(step, count - start), rng)
        atoms = fitted.joint(rows, draws)
        for sds, labels in unmodelled:
            normals = rng.standard_normal((draws.size, labels.max() + 1, num_outputs))
            atoms = atoms.moved(sds[:, None] * normals[:, labels])
        is_finite = np.isfinite(atoms.outputs.reshape(draws.size, len(data), -1)).all(-1)
        is_undefined = (atoms.log_weights == -np.inf) | ~is_finite
        num_undefined += is_undefined.sum()
        blocks.append(_targets(fitted, atoms._replace(outputs=np.nan_to_num(atoms.outputs)), draws, noise))
        if blocks[-1].dtype.kind == "f":
            blocks[-1][is_undefined] = np.nan
    if num_undefined:
        problem = (
            f"The model is undefined at {num_undefined:,} of these rows' draws, which are NaN or an arbitrary class."
        )
        announce([f"{problem} Keep the rows where the curve has a value."], [])
    return np.moveaxis(np.concatenate(blocks), 0, -1)


@in_float64()
def losses_at(fitted: Fitted, thetas: np.ndarray, rows: Table, y: np.ndarray) -> np.ndarray:
    """Each row's loss under each flat θ, as [rows, draws]."""
    likelihood = fitted.likelihood
    if fitted.curve is None or fitted.groups is None:
        mixture = predictive.Atoms(np.zeros(len(thetas)), thetas, None).predictive(likelihood, rows)
    else:
        at_draws = point_masses(likelihood, thetas)._replace(predictor=fitted.curve)
        ((_, mixture),) = curves.blocks(
            IndependentGroups.of_states(likelihood, [at_draws], fitted.groups.history), rows
        )
    return mixture.ask(predictive.atom_losses, y)[:, : len(thetas)]
