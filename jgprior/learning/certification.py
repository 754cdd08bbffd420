"""One call from rows to a certified predictor."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array

from jgprior import priors
from jgprior._core.batches import Rows, checksum, count_rows, take_rows
from jgprior._core.checks import check_range
from jgprior._core.types import Batch, Key, LossFn
from jgprior.errors import InputError
from jgprior.learning.certificate import Certificate
from jgprior.learning.certifier import Certifier, Shape
from jgprior.learning.risks import Risk
from jgprior.models import Model


def split_for_certificate(key: Key, n: int, prior_fraction: float) -> tuple[Array, Array]:
    """Random, and never stratified: the split must not look at the rows."""
    check_range("prior_fraction", prior_fraction, 0, 1, open_ends=True)
    if not 0 < (count := round(prior_fraction * n)) < n:
        raise InputError(f"With {n} rows, prior_fraction={prior_fraction} leaves one part empty. Use more rows.")
    order = jax.random.permutation(key, n)
    return order[:count], order[count:]


def certify(
    key: Key,
    model: Model,
    data: Batch,
    *,
    delta: float = 0.05,
    loss: Literal["error", "log_loss"] | LossFn = "error",
    prior: Any = None,
    prior_fraction: float = 0.3,
    shape: Shape = "isotropic",
    scales: Sequence[float] | None = None,
    base_scale: float | None = None,
    floor: float = 1e-3,
    num_steps: int = 300,
    learning_rate: float = 0.03,
    num_draws: int = 200_000,
    choices: int = 1,
) -> Certificate:
    """Split the rows, learn a prior on one part, train a posterior on the certificate of the other.

    Print the result for the bound beside its baselines. It assumes independent rows, and features that were
    not fitted to them: scale with fixed constants, or use `jgprior fit --certify`, which fits the encoding
    on the prior's rows. If you try k settings and keep the best, pass `choices=k` to each.

    Args:
        loss: `"error"`; `"log_loss"`, with every probability mixed up to at least `floor`; or your own
            `(theta, batch) -> losses` in [0, 1].
        prior: A Gaussian, or the path of a prior file, from elsewhere. All rows are then certified.
        shape: The prior's covariance: isotropic, the inverse of Cov(yx), or the Laplace fit under π_J.
        scales: The prior's spreads to try, all paid for: of the logits for a linear model, else of the
            parameters.
        base_scale: The L2 prior under which the prior's mean is fitted. A linear model's default is
            cross-validated on the prior's rows; any other's is 1.
        num_draws: For the empirical risk, unless it is the error of a `Logistic` model, which is exact.
    """
    data = Rows.checked("data", model.loss, data).batch
    certifier = Certifier(
        delta,
        shape,
        None if scales is None else tuple(np.ravel(scales).tolist()),
        base_scale,
        num_steps,
        learning_rate,
        num_draws,
        choices,
    )
    split_key, init_key, key = jax.random.split(key, 3)
    init = model.init(init_key)
    risk = Risk.of(model, loss, floor, init, data)
    if prior is None:
        parts = (take_rows(data, rows) for rows in split_for_certificate(split_key, count_rows(data), prior_fraction))
        return certifier.certify_rows(key, risk, init, *parts).reported()
    if isinstance(prior, str | os.PathLike):
        if checksum(data) in priors.describe(prior)["checksums"]:
            raise InputError(
                f"{prior} was learned from these very rows, so it cannot certify them. Use other rows, or no prior."
            )
        prior = priors.load(prior, like=init, base_only=True)
    return certifier.certify_outside(key, risk, init, prior, data).reported()
