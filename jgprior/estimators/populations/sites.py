"""A prior from sites that share their fitted models and not their rows.

A model keeps its rows' likelihood to second order, which is its posterior with its own prior taken out.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jgprior._core.precision import in_float64
from jgprior.data.encoding import Column, Encoding
from jgprior.errors import InputError
from jgprior.estimators.diagnostics import advice
from jgprior.estimators.diagnostics.units import other_units
from jgprior.estimators.populations.provenance import recorded
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.results.terms import encoded
from jgprior.estimators.spec import Spec, named_slopes
from jgprior.grouped.fitting import sites as engine
from jgprior.grouped.fitting.hyperposterior import sample_hyperposterior
from jgprior.grouped.fitting.new_group import prior_for_a_new_group
from jgprior.grouped.fitting.populations import Stage
from jgprior.inference.linear import Site
from jgprior.models.layout import coefficient_indices, layout_of


def _pooled(columns: Sequence[Column], shares: np.ndarray) -> Column:
    """The column as it would have been fitted to all the sites' rows."""
    first, missing = columns[0], float(shares @ [column.missing_share for column in columns])
    if first.levels is not None:
        totals: Counter[str] = Counter()
        for column, share in zip(columns, shares, strict=True):
            totals.update({level: share * each for level, each in zip(column.levels or (), column.shares, strict=True)})
        levels = first.levels if len(totals) == len(first.levels) else tuple(sorted(totals))
        reference = first.first if levels == first.levels else levels[0]
        return dataclasses.replace(
            first, levels=levels, shares=tuple(float(totals[k]) for k in levels), missing_share=missing, first=reference
        )
    means, scales = np.array([(column.mean, column.scale) for column in columns]).T
    mean = float(shares @ means)
    ends = [end for column in columns for end in (column.low, column.high) if end is not None]
    scale = float(shares @ (scales**2 + (means - mean) ** 2)) ** 0.5 if len(set(ends)) > 1 else 0.0
    return dataclasses.replace(
        first, mean=mean, scale=scale, missing_share=missing, low=min(ends, default=None), high=max(ends, default=None)
    )


def _check_alike(sites: Sequence[Fitted]) -> None:
    def traits(site: Fitted) -> dict[str, object]:
        kinds = {
            f"column {name!r}": ("numbers", column.format.unit or "") if column.levels is None else "categories"
            for name, column in site.encoding.by_name.items()
        }
        return {
            "likelihood": (site.likelihood.name, site.encoding.role),
            "target": (site.encoding.target.name, site.encoding.classes),
            **kinds,
        }

    if len(sites) < 2:
        raise InputError("Learning from fitted models needs at least two of them.")
    for index, site in enumerate(sites, start=1):
        if site.site is None:
            raise InputError(
                f"Model {index} does not keep its rows' likelihood: it is not linear, had a flexible prior or a "
                "certificate, or its file is too old. Fit that site again with `jgprior fit`."
            )
        first, other = traits(sites[0]), traits(site)
        key = next((key for key in first | other if first.get(key) != other.get(key)), None)
        if key:
            raise InputError(
                f"Models 1 and {index} differ in their {key}: {first.get(key, 'absent')} and "
                f"{other.get(key, 'absent')}. Fit the sites alike."
            )


def translated(site: Fitted, common: Encoding) -> Site:
    """The site's likelihood as a function of θ under the common encoding."""
    local, likelihood = site.encoding, site.likelihood
    # Rows that span all that the site saw: one typical row, and every way to change one column of it.
    designs = []
    for encoding in (local, common):
        changes = []
        for name, column in local.by_name.items():
            absent = [None] if column.missing_share else []
            numbers = np.array([column.mean, column.mean + column.scale, *absent], float)
            changes.append(
                encoded(encoding, name, numbers if column.levels is None else pd.Categorical([*column.levels, *absent]))
            )
        typical = sum((change[0] for change in changes), np.zeros(encoding.num_features))
        rows = np.vstack([typical, *(typical + change[1:] - change[0] for change in changes)])
        designs.append(np.column_stack([np.ones(len(rows)), rows]))
    outputs, count = layout_of(likelihood)
    ratio = common.target.scale / local.target.scale
    indices, wanted = (coefficient_indices(likelihood, outputs * design.shape[1] + count) for design in designs)
    matrix, shift = np.zeros((indices.size + count, wanted.size + count)), np.zeros(indices.size + count)
    matrix[np.ix_(indices.ravel(), wanted.ravel())] = np.kron(
        np.linalg.pinv(designs[0]) @ designs[1] * ratio, np.eye(outputs)
    )
    matrix[outputs : outputs + count, outputs : outputs + count] = np.eye(count)
    shift[:outputs] = (common.target.mean - local.target.mean) / local.target.scale
    shift[outputs : outputs + ("log_scale" in likelihood.parameters())] = np.log(ratio)
    assert site.site is not None
    precision, site_shift = site.site
    return Site(matrix.T @ precision @ matrix, (site_shift - precision @ shift) @ matrix)


def common_model(sites: Sequence[Fitted]) -> Fitted:
    _check_alike(sites)
    first, sizes = sites[0].encoding, np.array([site.about.weight for site in sites], float)
    columns = tuple(
        _pooled([site.encoding.by_name[name] for site in sites], sizes / sizes.sum()) for name in first.by_name
    )
    target = _pooled([site.encoding.target for site in sites], sizes / sizes.sum())
    # A site's own imputation is in its own features. The noise that the sites learned leaves a missing input's out.
    noisy_gaps = tuple(dict.fromkeys(name for site in sites for name in site.encoding.noisy_gaps))
    target = target if target.scale else first.target
    encoding = dataclasses.replace(first, columns=columns, target=target, imputation=None, noisy_gaps=noisy_gaps)
    return Fitted(encoding, sites[0].likelihood.name)


def _varies(column: Column) -> bool:
    return (
        bool(column.scale if column.levels is None else np.count_nonzero(column.shares) > 1) or column.missing_share > 0
    )


def _units(site: Fitted) -> float:
    """Its rows, trials or exposure."""
    extra = site.encoding.extra if site.encoding.role in ("trials", "exposure") else None
    return (site.about.weight or 0) * (extra.mean if extra else 1)


def _on_unused(unfitted: Fitted, spec: Spec, for_rows: Mapping[str, object]) -> list[str]:
    has_no_effect = {
        "n": spec.n != Spec.n,
        "flexible": spec.network is not None,
        "likelihood": spec.likelihood not in ("auto", unfitted.likelihood.name),
        "levels": tuple(spec.levels) not in ((), unfitted.encoding.classes),
        "time": spec.time is not None,
        "warp": spec.warp != Spec.warp,
        "tilt_weight": bool(spec.tilt_weight),
        **{name: value is not None and name != unfitted.encoding.role for name, value in for_rows.items()},
    }
    reason = f"fitted models hold no rows, and give a linear prior for their own likelihood, {unfitted.likelihood.name}"
    return advice.on_unused(has_no_effect, reason)


@in_float64()
def learn_from_sites(
    sites: Sequence[Fitted], spec: Spec, for_rows: Mapping[str, object]
) -> tuple[CarriedPrior, list[str]]:
    """`for_rows` are the caller's other arguments by name, which only rows could use."""
    unfitted, spec = common_model(sites), dataclasses.replace(spec, curve=None)
    encoding, likelihood = unfitted.encoding, unfitted.likelihood
    stacked = Site._make(map(np.stack, zip(*(translated(site, encoding) for site in sites), strict=True)))
    varying = named_slopes(spec.varying, encoding)
    if varying is None:
        varying = tuple(
            name for name in encoding.by_name if any(_varies(site.encoding.by_name[name]) for site in sites)
        )
    information = stacked.precision.sum(0)
    intercept = float(np.linalg.lstsq(information, stacked.shift.sum(0))[0][0])
    solution = engine.fit_sites(
        likelihood,
        stacked,
        encoding.features_of(varying),
        spec.hyperprior(likelihood, encoding, intercept),
        spec.num_steps,
    )
    draws = sample_hyperposterior(solution, np.random.default_rng(spec.seed), spec.num_draws)
    convergence = solution.convergence.with_later_steps(has_mixed=draws.converged, overflowed=False)
    submodels, linear = [prior_for_a_new_group(solution, draws, likelihood)], dataclasses.replace(spec, network=None)
    origin = f"the fitted models of {len(sites)} sites"
    prior, warnings = recorded(unfitted, submodels, Stage(solution, draws), convergence, linear, origin)
    indices = coefficient_indices(likelihood, len(information)).ravel()
    information = information[np.ix_(indices, indices)] / sum(map(_units, sites))
    prior = prior.with_vague_component(spec.vague).with_worth(information)
    prior = prior.with_record(varying=varying, input_names=sites[0].about.input_names, classes=sites[0].about.classes)
    return prior, [*_on_unused(unfitted, spec, for_rows), *other_units(sites), *warnings]
