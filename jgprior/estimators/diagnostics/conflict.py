"""Whether a new group's rows are ones that its prior could have produced."""

import numpy as np

from jgprior.data.encoding import Encoding
from jgprior.estimators.results.terms import Terms
from jgprior.inference.linear import Site
from jgprior.models.layout import coefficient_indices, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.gaussians import Gaussians

_FALSE_ALARMS = 0.02
"""The chance of any warning for a group that the prior fits."""
_NOISE_FALSE_ALARMS = 0.001
_CURVE_SDS = 3.5


def _tail_chances(prior: Gaussians, site: Site, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a shift in each of these entries of θ: the score test's two-sided p-value, and its z.

    Under the prior, the likelihood's shift is a mixture of normals (Box 1980), so the test needs no draws.
    """
    from scipy.special import ndtr

    precision, means, roots = site.precision[np.ix_(indices, indices)], prior.means[:, indices], prior.roots[:, indices]
    others = np.setdiff1d(np.arange(len(site.shift)), indices)
    shift = site.shift[indices] - site.precision[np.ix_(indices, others)] @ prior.mean[others]
    root = prior.covariance_root[indices]
    weigh = np.linalg.inv(np.eye(len(indices)) + precision @ root @ root.T)
    through = weigh @ precision
    variances = np.sum(through * weigh, axis=1) + np.sum((through @ roots) ** 2, axis=-1)
    is_seen = np.diag(precision) > 1e-8
    z = np.where(is_seen, weigh @ shift - means @ through.T, 0) / np.sqrt(np.where(is_seen, variances, 1) + 1e-300)
    return 2 * np.minimum(prior.weights @ ndtr(z), prior.weights @ ndtr(-z)), prior.weights @ z


def conflicts(prior: Gaussians, site: Site, encoding: Encoding, likelihood: Likelihood, has_vague: bool) -> list[str]:
    """`encoding` is the prior's own; anything after its features was added by a network or by the table."""
    size, outputs = prior.means.shape[1], layout_of(likelihood).outputs
    indices = coefficient_indices(likelihood, size).ravel()
    names = ["intercept"]
    for column in encoding.columns:
        levels = [column.name] if column.levels is None else [f"{column.name}[{level}]" for level in column.levels]
        names += [*levels, f"{column.name}[missing]"] if column.missing_share else levels
    chances, z = (each[: len(names) * outputs] for each in _tail_chances(prior, site, indices))
    # The indicators of a column sum to one, so it has one test fewer than it has levels.
    tests = (len(names) - sum(bool(column.levels) for column in encoding.columns)) * max(outputs - 1, 1)
    worst = [index for index in np.lexsort((-np.abs(z), chances)) if chances[index] < _FALSE_ALARMS / tests][:3]
    findings = [
        f"the coefficient {names[i // outputs]!r} is {abs(z[i]):.1f} predictive sds "
        f"{'above' if z[i] > 0 else 'below'} it"
        for i in worst
    ]
    if "log_scale" in likelihood.parameters():
        chance, (noise_z,) = _tail_chances(prior, site, np.array([outputs]))
        if chance[0] < _NOISE_FALSE_ALARMS:
            findings.append(f"the noise is far {'larger' if noise_z > 0 else 'smaller'} than it expects")
    if not findings:
        return []
    advice = (
        "The prior's vague component lets the fit move away from it."
        if has_vague
        else "Then fit without the prior, or set vague=0.05 (prior.vague=0.05), so that the fit can let go of it."
    )
    return [
        f"The data conflict with the prior: {'; '.join(findings)}. Check that the target and the columns are coded as "
        f"in the prior's data. {advice}"
    ]


def curve_conflicts(prior: Gaussians, posterior: Gaussians, terms: Terms) -> list[str]:
    """The posterior's mean is beyond nearly all of the prior."""
    z = (
        terms.directions
        @ (posterior.mean - prior.mean)
        / np.linalg.norm(terms.directions @ prior.covariance_root, axis=1)
    )
    pairs = zip(terms.names, np.abs(z), strict=True)
    far = [f"{name!r} is {sds:.1f} of its sds out" for name, sds in pairs if sds > _CURVE_SDS]
    if not far:
        return []
    return [
        f"The data conflict with the prior: {'; '.join(far)}. Check that the target and the columns are in the same "
        "units as in the prior's data."
    ]
