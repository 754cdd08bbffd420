"""What an expert would fit, to the old groups and the new groups' seen rows together.

`mgcv` is an additive model with a cubic spline for each numeric input, and for each group an intercept or, over time,
a curve. It needs `Rscript` with that package. `GPBoost GP` has a spline in time, a random intercept and slope, and a
Matérn-3/2 process within each group. Both also try the logarithm of a positive target. Each returns every new
group's mean loss.
"""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import gpboost
import numpy as np
import pandas as pd
from sklearn.preprocessing import SplineTransformer

from experiments.grouped.rivals import design, row_losses
from experiments.grouped.tables import Split

_MAX_KNOTS = 10


def _fitted_and_scored(split: Split) -> tuple[np.ndarray, np.ndarray]:
    seen, scored = map(np.concatenate, zip(*split.new, strict=True))
    return np.r_[split.old, seen], scored


def _by_group(split: Split, losses: np.ndarray) -> np.ndarray:
    ends = np.cumsum([len(scored) for _, scored in split.new])
    return np.array([part.mean() for part in np.split(losses, ends[:-1])])


def additive(split: Split) -> np.ndarray:
    fitted, scored = _fitted_and_scored(split)
    terms = [
        f"s({name}, bs='cr', k={min(_MAX_KNOTS, count)})"
        if values.dtype.kind == "f" and (count := values.iloc[fitted].nunique()) > 4
        else name
        for name, values in split.x.items()
    ]
    terms.append(f"s({split.time}, group, bs='fs', k=5)" if split.time else "s(group, bs='re')")
    table = split.x.assign(group=[f"g{code}" for code in split.groups], y=np.float64(split.y))
    table = pd.concat([table.iloc[fitted], table.iloc[scored].assign(y=np.nan)])
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder) / "table.csv", index=False)
        model = f"y ~ {' + '.join(terms)}", "binomial" if split.is_binary else "gaussian"
        command = "Rscript", str(Path(__file__).with_name("additive.R")), str(path), *model
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    mean, variance, noise = np.loadtxt(printed.splitlines()).T
    return _by_group(split, row_losses(split.y[scored], mean, variance, None if split.is_binary else noise[0]))


def process(split: Split) -> np.ndarray:
    (fitted, scored), time = _fitted_and_scored(split), split.x[[split.time]].to_numpy()
    time = (time - time[fitted].mean()) / time[fitted].std()
    spline = SplineTransformer(n_knots=6, knots="quantile", extrapolation="linear", include_bias=False)
    x = np.hstack(
        [design(split._replace(x=split.x.drop(columns=split.time))), spline.fit(time[fitted]).transform(time)]
    )
    y, groups = split.y / (unit := split.y[fitted].std()), split.groups
    model = gpboost.GPModel(
        group_data=groups[fitted],
        group_rand_coef_data=time[fitted],
        ind_effect_group_rand_coef=[1],
        gp_coords=time[fitted],
        cov_function="matern",
        cov_fct_shape=1.5,
        cluster_ids=groups[fitted],
        num_parallel_threads=1,
    ).fit(y=y[fitted], X=x[fitted])
    predicted = model.predict(
        X_pred=x[scored],
        group_data_pred=groups[scored],
        group_rand_coef_data_pred=time[scored],
        gp_coords_pred=time[scored],
        cluster_ids_pred=groups[scored],
        predict_var=True,
    )
    return _by_group(split, row_losses(y[scored], predicted["mu"], predicted["var"], 0.0) + np.log(unit))


def _of_logarithm(expert: Callable[[Split], np.ndarray]) -> Callable[[Split], np.ndarray]:
    def in_own_units(split: Split) -> np.ndarray:
        logs = np.log(split.y)
        return expert(split._replace(y=logs)) + _by_group(split, logs[_fitted_and_scored(split)[1]])

    return in_own_units


def experts_for(split: Split) -> dict[str, Callable[[Split], np.ndarray]]:
    plain = {"mgcv": additive} | ({"GPBoost GP": process} if split.time else {})
    is_positive = not split.is_binary and split.y.min() > 0
    return plain | {f"{name}, log": _of_logarithm(expert) for name, expert in plain.items() if is_positive}
