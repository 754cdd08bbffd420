"""A table's rows as each member of a prior sees them, and the members' posteriors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jgprior._core.compiling import quick_jit
from jgprior.errors import FitError, InputError
from jgprior.inference.conjugate import Sums, conjugate
from jgprior.inference.linear import Design, LinearRows, Site, coefficient_places, count_own, linear_like, site_at
from jgprior.inference.linear_posterior import Approximation, checked, laplace
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import NUM_FEATURES, Member, Warp
from jgprior.priors.gaussians import Gaussians, lower_root

_NEGLIGIBLE = 1e-6
_DOUBTFUL = 0.01


@quick_jit
def _warped(warp: Any, x: Any) -> Any:
    return warp.with_amplitudes(x)


def centred_prior(
    likelihood: Likelihood,
    rows: LinearRows,
    scales: Any,
    intercept_scale: float,
    log_weights: Any = (0.0,),
    own_scale: float | None = None,
) -> Member:
    """Independent normals: the weights at zero with each of `scales`, and the intercept near the rows' own."""
    like, (outputs, own) = linear_like(likelihood, rows.x.shape[1]), count_own(likelihood)
    spreads = np.outer(np.atleast_1d(scales), np.ones(outputs * (1 + rows.x.shape[1]) + own))
    spreads[:, :outputs], spreads[:, outputs : outputs + own] = intercept_scale, own_scale or likelihood.prior_scale
    centre = np.zeros(spreads.shape[1])
    centre[:outputs] = np.average(likelihood.link(rows.y, rows.column), weights=rows.weights + 1e-300)
    return Member(Gaussians.independent(centre, spreads, like, log_weights))


def through(warp: Warp | None, num_known: int, rows: LinearRows) -> tuple[LinearRows, np.ndarray]:
    """The rows with what a network adds; and what it adds to ln of the amplitudes of any process.

    The learned inputs follow the `num_known` that the network reads, and precede any that a new table added.
    """
    count = len(rows.x)
    if warp is None:
        return rows, np.zeros((count, 2))
    size = 64 if count <= 256 else 4096  # the only shapes that are compiled
    padded = np.zeros((max(1, -(-count // size)) * size, num_known), np.float32)
    padded[:count] = rows.x[:, :num_known]
    blocks = [_warped(warp, padded[start : start + size]) for start in range(0, len(padded), size)]
    learned, added = jax.tree.map(lambda *parts: np.concatenate(parts, dtype=float)[:count], *blocks)
    x = np.hstack([rows.x[:, :num_known], learned.inputs[:, num_known:], rows.x[:, num_known:]])
    seen = rows._replace(x=x, offset=learned.offset, log_noise=rows.log_noise + learned.log_noise)
    return seen, np.zeros((count, 2)) if added is None else added


def seen_by(member: Member, rows: LinearRows) -> LinearRows:
    return through(member.warp, member.num_known, rows)[0]


def on_own_scale(member: Member, rows: LinearRows) -> tuple[LinearRows, np.ndarray]:
    """With the targets that the member takes for normal; and what that adds to each row's weighted log-likelihood."""
    if member.box_cox is None:
        return rows, np.zeros(len(rows.y))
    y, log_slopes = member.box_cox(rows.y)
    return rows._replace(y=y), rows.weights * log_slopes


def with_projection(member: Member, rows: LinearRows) -> Member:
    if member.warp is None:
        return member
    design = np.column_stack([np.ones(len(rows.x)), rows.x])
    seen = seen_by(dataclasses.replace(member, projection=design[:1].T), rows)
    learned = np.hstack([seen.x[:, rows.x.shape[1] :], seen.offset])
    return dataclasses.replace(member, projection=np.linalg.lstsq(design, learned, rcond=1e-6)[0])


def linearised(likelihood: Likelihood, members: Sequence[Member]) -> Gaussians:
    """Over the coefficients of [1, x] alone: what a network adds is replaced by its average slopes."""
    parts = []
    for member in members:
        found = member.gaussians
        if member.projection is not None:
            size, known = found.means.shape[1], len(member.projection)
            places, matrix, shift = coefficient_places(likelihood, size), np.eye(size), np.zeros(size)
            learned = places[known : known + NUM_FEATURES]
            for output in range(places.shape[1]):
                matrix[np.ix_(places[:known, output], learned[:, output])] = member.projection[:, :NUM_FEATURES]
            shift[places[:known]] = member.projection[:, NUM_FEATURES:]
            matrix, shift = np.delete(matrix, learned.ravel(), 0), np.delete(shift, learned.ravel())
            like = found.like | {"weight": found.like["weight"][NUM_FEATURES:]}
            found = Gaussians(found.log_weights, found.means @ matrix.T + shift, lower_root(matrix @ found.roots), like)
        parts.append(found)
    return Gaussians.joined(parts)


class Update(NamedTuple):
    members: tuple[Member, ...]
    problems: list[str]
    best: int
    """The member of the prior that the rows favour."""
    site: Site
    """Of that member's θ."""
    draws: np.ndarray | None
    """Where Laplace's approximation failed its check under a linear prior. They predict better than the members do."""
    log_evidence: float


def _is_conjugate(likelihood: Likelihood, tilt: float) -> bool:
    return likelihood.is_normal and "log_scale" in likelihood.parameters() and not tilt


class MemberFit(NamedTuple):
    approximation: Approximation
    site: Callable[[], Site]


def fit_sums(sums: Sums, prior: Gaussians, lam: float) -> MemberFit:
    posterior = conjugate(sums, prior, lam)
    centre = posterior.take(np.isfinite(posterior.log_weights)).mean
    return MemberFit(Approximation(posterior, centre, 0.0), lambda: sums.site_at(centre))


def fit_member(
    likelihood: Likelihood, member: Member, rows: LinearRows, lam: float, tilt: float, check: bool
) -> MemberFit:
    if member.process is not None:
        raise InputError("This prior has a process in time, which only the estimators' own method can fit.")
    if _is_conjugate(likelihood, tilt):
        return fit_sums(Sums.of(seen_by(member, rows)), member.gaussians, lam)
    design = Design.of(likelihood, seen_by(member, rows))
    modes, is_exact = laplace(design, member.gaussians, lam, tilt), likelihood.is_normal and not tilt
    approximation = checked(modes) if check and not is_exact else modes.approximation()
    return MemberFit(approximation, lambda: site_at(design, approximation.centre))


def update(
    likelihood: Likelihood,
    prior: Sequence[Member],
    rows: LinearRows,
    lam: float = 1.0,
    tilt: float = 0.0,
    *,
    check: bool = True,
    fit: Callable[..., MemberFit] = fit_member,
) -> Update:
    """The posterior: exact for normal noise, and otherwise Laplace's, or sampled where that fails its `check`."""
    parts, sites = [], []
    for member in prior:
        own_rows, log_slopes = on_own_scale(member, rows)
        part, site = fit(likelihood, member, own_rows, lam, tilt, check)
        log_weights = part.gaussians.log_weights + lam * log_slopes.sum()
        parts.append(part._replace(gaussians=dataclasses.replace(part.gaussians, log_weights=log_weights)))
        sites.append(site)
    totals = np.array([np.logaddexp.reduce(part.gaussians.log_weights) for part in parts])
    if not np.isfinite(total := np.logaddexp.reduce(totals)):
        raise FitError("The fit met a NaN or an infinity. Look for wild values, and check the likelihood.")
    members = []
    for member, part in zip(prior, parts, strict=True):
        gaussians = dataclasses.replace(part.gaussians, log_weights=part.gaussians.log_weights - total)
        if (kept := gaussians.log_weights > np.log(_NEGLIGIBLE)).any():
            members.append(dataclasses.replace(member, gaussians=gaussians.take(kept)))

    shares, best, problems = np.exp(totals - total), int(totals.argmax()), []
    if shares @ [part.failed for part in parts] > _DOUBTFUL:
        problems.append(
            "The search for the posterior's mode did not converge. Look for wild values, or use inference=nuts."
        )
    if shares @ [part.is_rough for part in parts] > _DOUBTFUL:
        problems.append(
            "The posterior is far from a Gaussian, and could not be sampled well, so its intervals are rough. Use a "
            "narrower prior, or inference=nuts."
        )
    is_linear = len(prior) == 1 and prior[0].is_plain
    return Update(tuple(members), problems, best, sites[best](), parts[0].draws if is_linear else None, total)
