"""One call from rows to a certified predictor."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jgprior import _defaults as defaults
from jgprior import priors
from jgprior._core.batches import Rows, count_rows, take_rows
from jgprior._core.types import Batch, Key, LossFn
from jgprior.certificates.certificate import Certificate
from jgprior.certificates.certifier import Certifier, Shape
from jgprior.certificates.risks import Risk
from jgprior.certificates.units import (
    check_not_trained_on,
    check_unseen,
    real_rows,
    seen_error,
    split_for_certificate,
)
from jgprior.models import Model
from jgprior.models.base import check_model


def expected_risk(header: Mapping[str, Any], loss: Any) -> Any:
    """The error rate that a prior file's own held-out groups had, if it is known and is the loss to certify."""
    error = header["source"].get("held_out_error") if loss == "error" else None
    return None if error is None else np.asarray(error, float)


def _is_fitted_to(data: Batch, header: Mapping[str, Any]) -> bool:
    """Version-1 files from `learn-prior` hold no checksum of encoded rows, but their encoding centres those exactly."""
    if not (header["source"].get("checksums") and header["encoding"]) or header["checksums"]:
        return False
    x, y = map(np.asarray, data)
    shares = header["encoding"]["target"]["shares"]
    same_labels = np.allclose([np.mean(y == k) for k in range(len(shares))], shares) if shares else abs(y.mean()) < 1e-6
    return bool(same_labels and np.abs(x.mean(0, dtype=float)).max() < 1e-6)


def certify(
    key: Key,
    model: Model,
    data: Batch,
    *,
    delta: float = defaults.DELTA,
    loss: Literal["error", "log_loss"] | LossFn = "error",
    prior: Any = None,
    prior_fraction: float = defaults.Certify.prior_fraction,
    shape: Shape = "isotropic",
    scales: Sequence[float] | None = None,
    base_scale: float | None = None,
    floor: float = defaults.Certify.floor,
    num_steps: int = defaults.Certify.num_steps,
    learning_rate: float = defaults.Certify.learning_rate,
    num_draws: int = defaults.Certify.num_draws,
    choices: int = 1,
    groups: Any = None,
    saw_data: bool = False,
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
        groups: One label per row, where rows share a subject or site. Groups are then the independent units,
            and the bound is on the mean loss of a new group.
        saw_data: Set it if the prior or the model's starting weights were fitted to these rows; the result is
            then only an `objective`.
    """
    check_model(model, "init", "loss")
    data, groups = real_rows(model, data, groups)
    data = Rows.checked("data", model.loss, data).batch
    if not saw_data:
        check_not_trained_on(model, data)
    certifier = Certifier(
        delta,
        shape,
        None if scales is None else tuple(np.ravel(scales).tolist()),
        base_scale,
        num_steps,
        learning_rate,
        num_draws,
        choices,
        saw_data=saw_data,
    )
    split_key, init_key, key = jax.random.split(key, 3)
    init = model.init(init_key)
    risk = Risk.of(model, loss, floor, init, data)
    if prior is None:
        fitting, certified = map(np.asarray, split_for_certificate(split_key, count_rows(data), prior_fraction, groups))
        parts = take_rows(data, fitting), take_rows(data, certified), None if groups is None else groups[certified]
        return certifier.certify_rows(key, risk, init, *parts).reported()
    if isinstance(prior, str | os.PathLike):
        header = priors.describe(prior)
        if not saw_data:
            check_unseen(data, header["checksums"], prior)
            if _is_fitted_to(data, header):
                raise seen_error(prior)
        certifier = dataclasses.replace(certifier, expected_risk=expected_risk(header, loss))
        prior = priors.load(prior, like=init, base_only=True)
    return certifier.certify_outside(key, risk, init, prior, data, groups).reported()
