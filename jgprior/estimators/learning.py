"""Learning a prior from earlier tables: by descent from many groups, or by integration from few."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import jgprior
from jgprior import _defaults
from jgprior._core.batches import checksum
from jgprior._core.checks import check_counts
from jgprior.data import oddities
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.estimators import advice, integration
from jgprior.estimators.carried import CarriedPrior
from jgprior.estimators.fitted import Fitted
from jgprior.estimators.fitting import centred_prior, prepared
from jgprior.estimators.frames import announce, seed_of, training_data
from jgprior.estimators.members import update, with_projection
from jgprior.estimators.setting import in_float64, linear_like, linear_rows
from jgprior.estimators.worth import worth
from jgprior.inference.linear import LinearRows, coefficient_places, count_own, own_parameters
from jgprior.learning.feature_descent import as_position
from jgprior.learning.feature_learner import LearnedFeatures, learn_features
from jgprior.priors.features import NUM_FEATURES

MAX_GROUPS_TO_INTEGRATE = 24
MAX_PARAMETERS_TO_INTEGRATE = 40
MAX_PARAMETERS = 1000
_MAX_STUDIES_WITHOUT_GROUPS = 50
_MAX_CHECKED_GROUPS = 1000
_SAMPLED_ROWS = 20_000
_NO_POOLING_SCALES = (0.1, 0.3, 1.0, 3.0)


def checksums(data: Dataset, encoding: Encoding | None) -> list[str]:
    """Of all the rows and of each group's, as a table and as encoded, so that a certificate can refuse them."""
    parts: list[Any] = [slice(None)]
    if data.groups is not None:
        order = np.argsort(codes := np.unique(data.groups, return_inverse=True)[1], kind="stable")
        parts += np.split(order, np.cumsum(np.bincount(codes))[:-1])[:_MAX_CHECKED_GROUPS]
    hashes = dataclasses.replace(data, groups=None).row_hashes
    batch = encoding.batch(data, np.float32) if encoding else [a for a in (data.features, data.target) if a is not None]
    found = [hashlib.sha256(np.sort(hashes[part]).tobytes()).hexdigest() for part in parts]
    return found + [checksum([leaf[part] for leaf in batch]) for part in parts]


def _baselines(found: LearnedFeatures, rows: LinearRows) -> dict[str, float]:
    """On the same held-out groups. No pooling gets the best of four scales and the learned noise, which flatters it."""
    descent, likelihood = found.linear, found.priors[0].likelihood
    groups, learned = descent.groups, [descent.trained(position) for position in found.linear_state.best]
    score = lambda priors: float(descent.score(descent.forecasts(np.stack(list(map(as_position, priors))))).mean())

    def alone(prior: Any, scale: float) -> Any:
        is_slope = np.arange(len(prior.mean))[:, None] > 0
        spread = np.log(np.where(is_slope, scale, max(scale, 1.0))) + 0 * prior.mean
        return dataclasses.replace(prior, mean=descent.members[0].mean, log_spread=spread, factor=0 * prior.factor)

    def pooled(fold: int) -> Any:
        own = rows.take(groups.order[np.repeat(groups.folds != fold, groups.sizes)])
        own = own.take(slice(None, None, len(own.x) // _SAMPLED_ROWS + 1))
        theta = update(likelihood, [centred_prior(likelihood, own, 1.0, 10.0)], own).members[0].gaussians.mean
        prior, (outputs, count) = learned[fold], count_own(likelihood)
        fixed = {"log_spread": 0 * prior.mean - 12, "factor": 0 * prior.factor, "log_level": np.asarray(-5.0)}
        parameters = own_parameters(likelihood, theta[outputs : outputs + count])
        return dataclasses.replace(
            prior, mean=theta[coefficient_places(likelihood, len(theta))], own=parameters, **fixed
        )

    no_pooling = np.nanmin([score([alone(prior, scale) for prior in learned]) for scale in _NO_POOLING_SCALES])
    return {"no pooling": no_pooling, "complete pooling": score(map(pooled, range(len(descent.held_out.groups))))}


def _by_descent(
    blank: Fitted, rows: LinearRows, groups: Any, n: int, network: Any, compare: bool, **options: Any
) -> tuple[CarriedPrior, list[str]]:
    likelihood, encoding, notes = blank.likelihood, blank.encoding, list[str]()
    x = np.column_stack([rows.x, rows.column]) if likelihood.has_column else rows.x
    found = learn_features(likelihood, (x, rows.y), groups, n, network=network, weights=rows.weights, **options)
    some, members = rows.take(slice(None, None, len(x) // _SAMPLED_ROWS + 1)), []
    for prior, weight in zip(found.priors, found.weights, strict=True):
        member = prior.member(linear_like(likelihood, rows.x.shape[1] + NUM_FEATURES * (prior.warp is not None)))
        members.append(with_projection(dataclasses.replace(member, gaussians=member.gaussians.weighted(weight)), some))
    held, scores = found.linear.held_out, found.held_out | (_baselines(found, rows) if compare else {})
    places, first = np.unique(held.places[held.mask], return_index=True)
    residuals = found.forecast.residuals[held.mask][first]
    if network is None and (
        column := advice.curved_column(encoding, rows.x[found.linear.groups.order[places]], residuals)
    ):
        notes.append(
            f"Held-out residuals show a curve in {column}. Try a flexible prior: flexible=True, or --flexible."
        )
    if network is not None:
        notes.append(
            "A flexible prior holds no rows, but one that was fitted to few rows may reveal something about them."
            if members[1:]
            else "Held-out groups preferred the linear prior to the flexible one, so it is linear."
        )
    source: dict[str, Any] = {
        "method": "descent",
        "scores": {name: loss + np.log(encoding.target.scale) for name, loss in scores.items()},
    }
    if getattr(likelihood, "log_odds", False):
        source["held_out_error"] = float(np.mean(found.forecast.losses[held.mask] > np.log(2)))
    return CarriedPrior(None, encoding, 1.0, found.tilt_weight, source).with_members(members), notes


def _groups_of(data: Dataset, are_studies: bool, n: int, seed: int) -> tuple[np.ndarray, str]:
    """A number for each row's group, and what the groups are."""
    if data.groups is None and (
        are_studies or (data.role not in (None, "event") and len(data) <= _MAX_STUDIES_WITHOUT_GROUPS)
    ):
        return np.arange(len(data)), f"{len(data)} studies of one row each"
    if data.groups is None:
        count = max(len(data) // max(2 * n, 32), 4)
        if len(data) < 2 * count:
            raise InputError(f"A pool of {len(data)} rows is too small to learn a prior from. Use at least 8.")
        return np.random.default_rng(seed).permutation(len(data)) % count, f"one pool of {len(data):,} rows"
    codes = np.unique(data.groups, return_inverse=True)[1]
    if (count := codes.max() + 1) < 2 and not are_studies:
        raise InputError(
            "Learning from related tasks needs at least two groups. For one pool, leave out the group column."
        )
    if count == len(data) and data.role in (None, "event") and data.total_weight <= len(data):
        raise InputError(
            "Every row is a group of its own, so the spread between groups cannot be told from the noise. Check the "
            "group column; or, if each row sums up a study, name its trials, exposure or stderr."
        )
    return codes, f"{count:,} groups ({len(data):,} rows)"


def finished(prior: CarriedPrior, likelihood: str, origin: str, notes: Sequence[str], **source: Any) -> CarriedPrior:
    how = "integrating over their mean and spread with NUTS" if prior.method == "integration" else "descent"
    kind = "flexible" if any(member.warp for member in getattr(prior.base, "members", ())) else "linear"
    source |= {"jgprior": jgprior.__version__, "likelihood": likelihood, "notes": list(notes)}
    return dataclasses.replace(
        prior, source=prior.source | source | {"description": f"a {kind} prior learned from {origin}, by {how}"}
    )


def _count_parameters(blank: Fitted) -> int:
    outputs, own = count_own(blank.likelihood)
    return outputs * (1 + blank.encoding.num_features) + own


def planned(
    data: Dataset, likelihood: str, n: int, has_scales: bool, levels: Any, seed: int
) -> tuple[Dataset, Fitted, np.ndarray, str, list[str]]:
    """All that can be checked before learning: the rows, the model, the groups, what those are, and warnings."""
    check_counts(n=n)
    data, blank, _ = prepared(data, likelihood, None, levels)
    groups, origin = _groups_of(data, has_scales, n, seed)
    if (size := _count_parameters(blank)) > MAX_PARAMETERS:
        raise InputError(
            f"A prior is limited to {MAX_PARAMETERS:,} coefficients, not {size:,}. Drop columns with many categories, "
            "or set learn.family=diagonal."
        )
    warnings, y = (
        list(oddities.in_training(data, blank.encoding, not blank.likelihood.has_classes)),
        blank.encoding.labels(data.target),
    )
    if groups.max() + 1 < len(data) and (y[np.unique(groups, return_index=True)[1]][groups] == y).all():
        if "log_scale" in blank.likelihood.parameters():
            raise InputError(
                f"The target {data.target.name!r} is constant within every group, so a group has no noise to learn. "
                "Keep one row for each group, and fit those."
            )
        warnings.append(
            "The target is constant within every group, so one row of a new group all but settles its others."
        )
    return data, blank, groups, origin, warnings


def learn_from_table(
    data: Dataset,
    likelihood: str = "auto",
    n: int = _defaults.Learn.task_rows,
    *,
    network: Any = None,
    center_scale: float | None = None,
    spread_scale: float | None = None,
    vague: float = 0.0,
    levels: Any = (),
    seed: int = 0,
    compare: bool = False,
    num_draws: int | None = None,
    **descent: Any,
) -> tuple[CarriedPrior, list[str]]:
    """The prior, and warnings. `descent` holds keywords of `learn_features`; `num_steps` among them selects it."""
    has_scales = center_scale is not None or spread_scale is not None
    if has_scales and (network is not None or descent.get("num_steps")):
        raise InputError(
            "center_scale and spread_scale are for integration, and a flexible prior or num_steps for descent. Keep "
            "one."
        )
    data, blank, groups, origin, warnings = planned(data, likelihood, n, has_scales, levels, seed)
    rows, count = linear_rows(data, blank.encoding), int(groups.max()) + 1
    size = _count_parameters(blank)
    is_few = "pool" not in origin and (count <= MAX_GROUPS_TO_INTEGRATE or count == len(data))
    with in_float64():
        if has_scales or (
            is_few and size <= MAX_PARAMETERS_TO_INTEGRATE and network is None and not descent.get("num_steps")
        ):
            prior, problems = integration.from_rows(
                blank, rows, groups, center_scale, spread_scale, seed, num_draws, descent.get("progress")
            )
            warnings, notes = warnings + problems, list[str]()
        else:
            prior, notes = _by_descent(blank, rows, groups, n, network, compare, seed=seed, **descent)
            notes += [
                f"Descent ignores the doubt about the prior's own settings, so from {count} groups it may be too sure."
            ] * is_few
        prior = finished(prior, blank.likelihood_name, origin, notes)
        some = rows.take(slice(None, None, len(data) // _SAMPLED_ROWS + 1))
        prior = dataclasses.replace(
            prior, source=prior.source | {"worth": worth(prior, some)}, checksums=tuple(checksums(data, blank.encoding))
        )
    return prior.with_vague_component(vague), warnings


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
    exposure: str | None = None,
    trials: str | None = None,
    event: str | None = None,
    stderr: str | None = None,
    sample_weight: Any = None,
    vague: float = 0.0,
    tilt_weight: float | None = None,
    num_steps: int | None = None,
    num_draws: int | None = None,
    progress: Any = None,
) -> CarriedPrior:
    """A prior for the next group, from earlier ones. Its `.description` says how it was learned.

    Up to 24 groups, it samples their mean and spread and keeps the predictive mixture; from more, it descends
    their evidence. The likelihood and column keywords are those of `Regressor`; `"auto"` reads the target as
    `jgprior fit` does.

    Args:
        X: A frame or an array. Or, with no y, a list of fitted estimators or their paths: one for each site.
        groups: A label for each row, or the name of a column of X. Without it the rows are one pool, unless they
            are at most 50 and have trials, an exposure or a standard error: each is then a study.
        n: The rows that a new group is expected to have.
        flexible: Learn a mean, features and noise with a small network too, if held-out groups favour that. Pass
            your own Equinox or Flax network, from one encoded row to hidden units, in place of True.
        center_scale, spread_scale: The hyperpriors μ ~ N(0, center_scale²) and τ ~ HalfNormal(spread_scale), on the
            link scale and per standard deviation of an input. Giving either always integrates over μ and τ.
        vague: The weight of a wide component, which lets a fit leave a prior that its rows conflict with.
        tilt_weight: Of the Jensen gap. By default held-out groups choose among 0, 0.3 and 1.
        num_steps, num_draws: The effort of descent, which giving it selects, and of integration.

    >>> import pandas as pd
    >>> studies = pd.DataFrame({"patients": [107, 44, 51, 39], "events": [23, 12, 19, 9]})
    >>> prior = learn_prior(studies[["patients"]], studies.events, trials="patients")
    >>> prior.method, prior.summary().index.tolist()
    ('integration', ['intercept'])
    """
    seed = seed_of(random_state)
    if y is None and isinstance(X, list | tuple):
        from jgprior.estimators.scikit import fitted_of
        from jgprior.estimators.sites import learn_from_sites

        prior, warnings = learn_from_sites(list(map(fitted_of, X)), center_scale, spread_scale, seed, num_draws)
        announce(warnings, [])
        return prior.with_vague_component(vague)
    roles = {"exposure": exposure, "trials": trials, "event": event, "stderr": stderr}
    data, about = training_data(X, y, likelihood, roles, groups=groups, weights=sample_weight)
    prior, warnings = learn_from_table(
        data,
        likelihood,
        n,
        network=None if flexible is False or flexible is None else "default" if flexible is True else flexible,
        center_scale=center_scale,
        spread_scale=spread_scale,
        vague=vague,
        seed=seed,
        num_draws=num_draws,
        num_steps=num_steps,
        tilt_weights=_defaults.Learn.tilt_weights if tilt_weight is None else [tilt_weight],
        progress=progress,
    )
    targets = advice.on_target(data) if likelihood == "auto" and not data.role else ()
    announce(warnings, [*data.notes, *targets, *(note for note in prior.notes if "Try" in note)])
    return dataclasses.replace(prior, source=prior.source | about)
