"""A table's rows as each member of a prior sees them, and the members' posteriors."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jgprior._core.compiling import quick_jit
from jgprior.errors import FitError
from jgprior.inference.conjugate import Sums, conjugate
from jgprior.inference.linear import Design, LinearRows, Site, coefficient_places, laplace, site_at
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import NUM_FEATURES, Member
from jgprior.priors.gaussians import Gaussians, lower_root

_NEGLIGIBLE = 1e-6


@quick_jit
def _warped(warp: Any, x: Any) -> Any:
    return warp(x)


def seen_by(member: Member, rows: LinearRows) -> LinearRows:
    """The learned inputs follow those that the network reads, and precede any that a new table added."""
    if member.warp is None or member.projection is None:
        return rows
    (n, _), known = rows.x.shape, len(member.projection) - 1
    size = 64 if n <= 256 else 4096  # the only shapes that are compiled
    x = np.zeros((max(1, -(-n // size)) * size, known), np.float32)
    x[:n] = rows.x[:, :known]
    found = [_warped(member.warp, x[start : start + size]) for start in range(0, len(x), size)]
    inputs, offset, log_noise = (np.concatenate(parts, dtype=float)[:n] for parts in zip(*found, strict=True))
    return rows._replace(
        x=np.hstack([rows.x[:, :known], inputs[:, known:], rows.x[:, known:]]), offset=offset, log_noise=log_noise
    )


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


def _is_conjugate(likelihood: Likelihood, tilt: float) -> bool:
    return likelihood.is_normal and "log_scale" in likelihood.parameters() and not tilt


def update(
    likelihood: Likelihood, prior: Sequence[Member], rows: LinearRows, lam: float = 1.0, tilt: float = 0.0
) -> Update:
    """The posterior: exact for normal noise, and otherwise Laplace's under each Gaussian of the prior."""
    summaries: list[Any] = []
    posteriors, failed = [], []
    for member in prior:
        if _is_conjugate(likelihood, tilt):
            summaries.append(Sums.of(seen_by(member, rows)))
            posteriors.append(conjugate(summaries[-1], member.gaussians, lam))
            failed.append(np.zeros(len(member.gaussians.means), bool))
        else:
            summaries.append(Design.of(likelihood, seen_by(member, rows)))
            found, converged = laplace(summaries[-1], member.gaussians, lam, tilt)
            posteriors.append(found)
            failed.append(~converged)
    totals = np.array([np.logaddexp.reduce(found.log_weights) for found in posteriors])
    if not np.isfinite(total := np.logaddexp.reduce(totals)):
        raise FitError("The fit met a NaN or an infinity. Look for wild values, and check the likelihood.")
    members, doubtful = [], 0.0
    for member, found, bad in zip(prior, posteriors, failed, strict=True):
        found = dataclasses.replace(found, log_weights=found.log_weights - total)
        doubtful += np.exp(found.log_weights[bad]).sum()
        if (kept := found.log_weights > np.log(_NEGLIGIBLE)).any():
            members.append(dataclasses.replace(member, gaussians=found.take(kept)))
    best = int(totals.argmax())
    summary, centre = summaries[best], posteriors[best].take(np.isfinite(posteriors[best].log_weights)).mean
    problems = ["The search for the posterior's mode did not converge. Look for wild values, or use inference=nuts."]
    site = summary.site_at(centre) if isinstance(summary, Sums) else site_at(summary, centre)
    return Update(tuple(members), problems * bool(doubtful > 0.01), best, site)
