"""One curve for all the rows, from which the search for its population starts.

A poor start would otherwise be taken for a wide variation between groups.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.grouped.evidence.batching import Chunks
from jgprior.models.layout import dispersion_by_name, has_noise, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.predictors import Predictor
from jgprior.models.table import Table
from jgprior.priors.populations import NoiseLevels, Population

_MAX_STEPS = 200
_MAX_ROWS = 5000


class Pooled(NamedTuple):
    """With the dispersion parameters at zero."""

    coefficients: Float[Any, "size"]
    loss: float
    gradient: Float[Any, "size"]
    information: Float[Any, "size size"]
    squares: Float[Any, "size"]
    """The mean square of each column of the Jacobian."""
    noise: float

    @property
    def units(self) -> Float[Any, "size"]:
        """The change in each coefficient that moves a typical row's output by 1, as a standardised slope's does."""
        return np.where(self.squares > 1e-200, self.squares, 1) ** -0.5


def some_groups(table: Table) -> Table:
    return table.every_nth_group(table.num_rows // _MAX_ROWS + 1) if len(table.sizes) > 100 else table


class Pool:
    """`like` has the shapes of the search that follows, so that one compiled program serves both."""

    def __init__(self, likelihood: Likelihood, predictor: Predictor, table: Table, like: Population) -> None:
        dispersion = dispersion_by_name(likelihood, np.zeros((1, layout_of(likelihood).dispersions)))
        levels = like.levels and NoiseLevels(np.full(1, 1e-9))
        process = like.process and like.process._replace(log_amplitudes=np.full((1, 2), -20.0))
        self._fixed = Population(0 * like.mean, 0 * like.root, dispersion, levels, process)
        self.chunks = Chunks(likelihood, predictor, table, self._fixed)

    @np.errstate(all="ignore")
    def at(self, coefficients: np.ndarray) -> Pooled:
        results = list(self.chunks.results(self._fixed._replace(mean=coefficients[None])))
        design = np.concatenate([each.design for each in results]).reshape(-1, len(coefficients))
        curvatures = np.abs(np.concatenate([each.hessians for each in results])).ravel()
        loss = -sum(each.fits.log_evidence.sum() for each in results)
        gradient = -np.sum([each.gradient.mean.sum(0) for each in results], axis=0)
        information = design.T * curvatures @ design
        # For normal noise, the gradient in ln σ is Σ z² − n.
        in_noise = sum(np.sum(each.gradient.own.get("log_scale", 0)) for each in results)
        return Pooled(
            coefficients,
            loss if np.isfinite([loss, gradient.sum(), information.sum()]).all() else np.inf,
            gradient,
            information,
            np.sum(design**2, axis=0) / max(np.count_nonzero(curvatures), 1),
            np.sqrt(max(1 + in_noise / self.chunks.total_weight, 1e-12)),
        )

    @np.errstate(all="ignore")
    def fit(self, start: np.ndarray) -> Pooled:
        """By SciPy's least squares, on the compressed problem with this loss, gradient and information."""
        from scipy.optimize import least_squares

        first = latest = self.at(start)
        if not np.isfinite(first.loss):
            return first
        floor = min(first.loss, 0) - 100 * self.chunks.total_weight  # the cost must be positive

        def factored(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Residuals r and a Jacobian J with JᵀJ the information, Jᵀr the gradient, and ‖r‖²/2 the cost."""
            nonlocal latest
            latest = latest if np.array_equal(coefficients, latest.coefficients) else self.at(coefficients)
            if not np.isfinite(latest.loss):
                return np.full(len(start) + 1, np.inf), np.zeros(0)
            scales = np.sqrt(np.diag(latest.information)) + 1e-150
            values, vectors = np.linalg.eigh(latest.information / np.outer(scales, scales))
            roots = np.sqrt(np.maximum(values, 1e-14))
            explained = latest.gradient / scales @ vectors / roots
            rest = np.sqrt(max(2 * (latest.loss - floor) - explained @ explained, 0))
            return np.append(explained, rest), np.vstack([roots[:, None] * vectors.T * scales, 0 * start])

        options = {"x_scale": "jac", "ftol": 1e-12, "gtol": None, "max_nfev": _MAX_STEPS}
        result = least_squares(lambda at: factored(at)[0], start, lambda at: factored(at)[1], **options)
        return self.at(result.x)

    def nats(self, pooled: Pooled) -> float:
        """Its loss, with any noise at its best."""
        likelihood = self.chunks.likelihood
        is_noisy = has_noise(likelihood) and not likelihood.is_discrete and np.isfinite(pooled.loss)
        return self.chunks.total_weight * float(np.log(pooled.noise)) if is_noisy else pooled.loss
