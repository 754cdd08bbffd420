"""`learn_prior`. It only turns X and y into a table, and hands that to the code that the command uses."""

from typing import Any

from jgprior import _defaults
from jgprior.estimators.inputs.curves import CurveSpec
from jgprior.estimators.inputs.frames import announce, labelled, seed_of, training_data
from jgprior.estimators.populations.sites import learn_from_sites
from jgprior.estimators.populations.tables import learn_from_table
from jgprior.estimators.results.io import fitted_of
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.spec import Spec, network_of


def learn_prior(
    X: Any,
    y: Any = None,
    groups: Any = None,
    n: int = _defaults.Learn.task_rows,
    flexible: Any = False,
    random_state: int | None = 0,
    center_scale: float | None = None,
    spread_scale: float | None = None,
    *,
    likelihood: str = "auto",
    levels: Any = None,
    exposure: str | None = None,
    trials: str | None = None,
    event: str | None = None,
    stderr: str | None = None,
    sample_weight: Any = None,
    vague: float = 0.0,
    varying: Any = "auto",
    time: Any = None,
    time_origin: str = Spec.time_origin,
    warp: Any = Spec.warp,
    curve: Any = None,
    start: Any = None,
    covariates: Any = None,
    tilt_weight: float | str | None = None,
    num_steps: int | None = None,
    num_draws: int | None = None,
    progress: Any = None,
) -> CarriedPrior:
    """A prior for the next group, from earlier ones: a mixed model, with the uncertainty about its mean and spread.

    `.converged` says whether it arrived, and a `FitWarning` says why not. The likelihood, `levels` and the column
    keywords are those of the estimators; `"auto"` reads the target as `jgprior fit` does.

    Args:
        X: A frame or an array. Or, with no y, a list of fitted estimators or their paths: one for each site.
        groups: A label for each row, or the name of a column of X. Without it, rows with several trials or a
            standard error are one study each, as are up to 50 with an exposure. Any others are one pool.
        n: The rows that a new group is expected to have. Held-out groups are scored after as many.
        flexible: Learn a mean, features and noise with a small network too, if held-out groups favour that. Pass
            your own Equinox or Flax network, from one encoded row to hidden units, in place of True.
        center_scale, spread_scale: The hyperpriors μ ~ N(0, center_scale²) and τ ~ HalfNormal(spread_scale), on the
            link scale and per standard deviation of an input.
        vague: The weight of a wide component, which lets a fit leave a prior that its rows conflict with.
        varying: The columns whose slopes differ between groups, or [] for none. The intercept always does.
            `"auto"` is every column that varies within a group.
        time: The column of numbers, dates or durations along which a group's rows arrive. Each group then departs
            from the mean by a Gaussian process of its own. Held-out groups are also forecast from their first
            rows.
        time_origin: `"calendar"` takes the times as they are. `"first"` counts them from each group's first row.
        warp: Whether to learn a Box–Cox warp of a positive target, which keeps predictions above zero. With `"auto"`,
            held-out groups decide for a flexible prior, and a linear one has none.
        curve: A mean of your own in JAX, `curve(p, x)`, on the link scale. `p` maps the names in `start` to numbers,
            and `x` maps columns to one group's values, in their own units. `varying` then names parameters, and the
            others are shared.
        start: A first value for each of the curve's parameters.
        covariates: For some parameters, the columns that describe a group and move that parameter's mean.
        tilt_weight: Of the Jensen gap, which by default has none. With `"search"`, held-out groups choose among 0,
            0.3 and 1.
        num_steps: The most steps of the optimizer, and of a flexible prior's descent.
        num_draws: Of the groups' mean and spread. By default, the fewer the groups are, the more.
        progress: Called with the hundredths that are done, and 100.

    >>> import pandas as pd
    >>> studies = pd.DataFrame({"patients": [107, 44, 51, 39], "events": [23, 12, 19, 9]})
    >>> prior = learn_prior(studies[["patients"]], studies.events, trials="patients")
    >>> prior.converged, prior.method, prior.summary().index.tolist()
    (True, 'integration', ['intercept'])
    """
    spec = Spec(
        likelihood=likelihood,
        n=n,
        network=network_of(flexible),
        varying=varying,
        center_scale=center_scale,
        spread_scale=spread_scale,
        vague=vague,
        tilt_weight=tilt_weight,
        num_steps=num_steps,
        num_draws=num_draws,
        levels=tuple(labelled(levels)),
        seed=seed_of(random_state),
        curve=CurveSpec.of(curve, start, covariates),
        time=time,
        time_origin=time_origin,
        warp=warp,
    )
    roles = {"exposure": exposure, "trials": trials, "event": event, "stderr": stderr}
    if y is None and isinstance(X, list | tuple):
        others = {"groups": groups, "sample_weight": sample_weight, "progress": progress, "curve": curve}
        prior, warnings = learn_from_sites(list(map(fitted_of, X)), spec, roles | others)
        announce(warnings, [])
        return prior
    data, naming = training_data(X, y, likelihood, roles, groups=groups, weights=sample_weight, levels=levels)
    learned = learn_from_table(data, spec, progress=progress)
    announce(learned.warnings, [*learned.plan.data.notes, *learned.advice])
    return learned.prior.with_record(input_names=naming.input_names, classes=naming.classes)
