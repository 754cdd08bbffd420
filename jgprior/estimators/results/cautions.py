"""What a model has to say of new rows before it predicts them or takes them in."""

from typing import NamedTuple

import numpy as np

from jgprior.data import oddities
from jgprior.data.dataset import Dataset
from jgprior.errors import InputError
from jgprior.estimators.inputs.curves import check_history, check_known
from jgprior.estimators.results.fitted import Fitted

WITHOUT_WARP = "If such values can occur, learn with warp=False (learn.warp=false)."


class Cautions(NamedTuple):
    notes: list[str]
    """On missing and unseen values."""
    warnings: list[str]
    """On those that lie far out."""


def not_positive(data: Dataset) -> str:
    row = int(np.argmax(data.target <= 0))
    return (
        f"In {data.locate(row)}, {data.target.name!r} is {data.target.iloc[row]:g}, but the old groups had only "
        "amounts above 0, for which the warp was learned."
    )


def on_values(fitted: Fitted, data: Dataset) -> Cautions:
    if data.column is not None and not fitted.likelihood.is_censored:
        row = fitted.likelihood.first_invalid(np.zeros(len(data)), data.column.to_numpy(float))
        if row is not None:
            raise InputError(
                f"In {data.locate(row)}, the {data.role} {data.column.name!r} is {data.column.iloc[row]:g}. A "
                "prediction needs one that is above 0."
            )
    if fitted.curve is not None:
        check_known(data, fitted.encoding)
    notes = fitted.encoding.surprises(data.features)
    warnings = list(oddities.far_values(fitted.counted(data), fitted.encoding, is_flexible=fitted.is_flexible))
    if fitted.is_warped and data.target is not None and (data.target <= 0).any():
        line = f"{not_positive(data)} It counts as a very small amount, and predictions stay above 0. {WITHOUT_WARP}"
        (warnings if (data.target < 0).any() else notes).append(line)
    return Cautions(notes, warnings)


def cautions(fitted: Fitted, data: Dataset) -> Cautions:
    """For rows that are to be predicted."""
    notes, warnings = on_values(fitted, data)
    if fitted.curve is not None and fitted.curve.reads_history and fitted.groups is not None and len(data):
        asked = fitted.encoded(data)
        check_history(fitted.curve, fitted.groups.history.of_groups(np.unique(asked.groups)), asked, data.locate)
    return Cautions([*notes, *(note for factor in fitted.factors for note in factor.on_unseen(data.factors))], warnings)
