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
from jgprior.inference import predictive
from jgprior.inference.linear import LinearRows, count_own
from jgprior.inference.predictive import Draws
from jgprior.priors.features import NUM_FEATURES

MAX_NUMBERS = 10**8
_NUMBERS_AT_ONCE = 2**24


def _check_size(count: int, what: str) -> None:
    if count > MAX_NUMBERS:
        raise InputError(f"That is {count:,} numbers, and the limit is {MAX_NUMBERS:,}. Ask for fewer {what}.")


def coefficients(fitted: Fitted, num: int, random_state: Any) -> pd.DataFrame:
    check_counts(num=num)
    posterior, rng = fitted.coefficients(), fitted.generator(random_state)
    _check_size(num * posterior.means.shape[1], "draws")
    if fitted.members:
        return fitted.terms.values(posterior.draws(num, rng))
    return fitted.terms.values(fitted.flat_thetas[fitted.own_draws(Draws(num, rng))])


def _doubts(fitted: Fitted, data: Dataset, rows: LinearRows, codes: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """What no parameter stands for, as sds and a number for the rows that share each draw of it."""
    # The curve beyond the old rows is the population's, so every group shares a draw of it.
    beyond = ((variances, np.zeros(len(data))) for variances in fitted.doubt_beyond(rows.x, codes).T)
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
    """As [rows, draws]. Classes are their places; without noise they are probabilities, as [rows, classes, draws]."""
    check_counts(n_samples=count)
    if not len(data):
        raise InputError("There are no rows to draw for.")
    encoding, data, num_outputs = fitted.encoding, fitted.counted(data), count_own(fitted.likelihood)[0]
    _check_size(len(data) * count * len(encoding.classes or [None]), "rows or draws")
    rows = LinearRows.of(encoding.inputs(data.features), np.zeros(len(data)), encoding.extras(data))
    codes, rng, blocks, num_undefined = fitted.codes(data), fitted.generator(random_state), [], 0
    doubts, width = _doubts(fitted, data, rows, codes), (1 + encoding.num_features + NUM_FEATURES) * num_outputs
    step = max(_NUMBERS_AT_ONCE // (len(data) * width + fitted.draw_size), 1)
    for start in range(0, count, step):
        draws = Draws(min(step, count - start), rng)
        atoms = fitted.joint(rows, codes, draws)
        for sds, owners in doubts:
            normals = rng.standard_normal((draws.size, owners.max() + 1, num_outputs))
            atoms = atoms.moved(sds[:, None] * normals[:, owners])
        is_undefined = (atoms.log_weights == -np.inf) | ~np.isfinite(
            atoms.outputs.reshape(draws.size, len(data), -1)
        ).all(-1)
        num_undefined += is_undefined.sum()
        blocks.append(_targets(fitted, atoms._replace(outputs=np.nan_to_num(atoms.outputs)), draws, noise))
        if blocks[-1].dtype.kind == "f":
            blocks[-1][is_undefined] = np.nan
    problem = f"The model is undefined at {num_undefined:,} of these rows' draws, which are NaN or an arbitrary class."
    announce([f"{problem} Keep the rows where the curve has a value."] * bool(num_undefined), [])
    return np.moveaxis(np.concatenate(blocks), 0, -1)
