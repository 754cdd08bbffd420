"""From draws of θ to a trial's metrics, details and stored arrays."""

from typing import Any

import numpy as np
import pandas as pd

from jgprior import _catalog as catalog
from jgprior._core.batches import Rows
from jgprior._core.trees import as_pytree, named_parameters
from jgprior._core.types import Thetas
from jgprior.errors import InputError
from jgprior.estimators.fits.assessment import Source
from jgprior.inference import evaluate, model_average_loss, predict
from jgprior.inference.prediction import row_losses
from jgprior.models import Model
from jgprior.models.base import trait
from jgprior.runner.config.schema import Settings
from jgprior.runner.recipes.problem import Batches, asked_likelihood, stored_description
from jgprior.runner.tasks import Outcome, largest_weights


def _of_worst_group(model: Model, thetas: Thetas, batches: Batches, unit: float, has_error: bool) -> dict[str, float]:
    """The highest of the groups' mean test losses, and the highest of their error rates."""
    test: Any = batches.test
    ids = pd.factorize(batches.test_groups)[0]
    weights = np.ones(len(ids)) if batches.weights[1] is None else batches.weights[1]
    sizes = np.bincount(ids, weights)
    worst = lambda values: float(np.max(np.bincount(ids, weights * np.asarray(values))[sizes > 0] / sizes[sizes > 0]))
    figures = {"worst_group_loss": worst(row_losses(as_pytree(model.loss), thetas, Rows(test))[0]) + np.log(unit)}
    if has_error and np.ndim(test[1]) == 1:
        probabilities = np.asarray(predict(model, thetas, test[0]).probabilities)
        figures["worst_group_error"] = worst(probabilities.argmax(-1) != test[1])
    return figures


def unit_of(model: Model, batches: Batches) -> float:
    """Of the target. Its logarithm turns a loss into the target's own units."""
    return batches.encoding.target.scale if batches.encoding and not trait(model, "is_density") else 1.0


def score(settings: Settings, model: Model, thetas: Thetas, batches: Batches) -> Outcome:
    """Losses and RMSE are in the target's own units."""
    encoding, outcome = batches.encoding, Outcome()
    unit = unit_of(model, batches)
    if batches.test is None:
        evaluation = evaluate(model, thetas, batches.train, weights=batches.weights[0])
        outcome.metrics["train_loss"] = float(evaluation.loss) + np.log(unit)
    else:
        evaluation = evaluate(model, thetas, batches.test, weights=batches.weights[1])
        outcome.metrics = {
            "test_loss": float(evaluation.loss) + np.log(unit),
            "test_error": evaluation.error,
            "test_rmse": None if evaluation.rmse is None else float(evaluation.rmse) * unit,
            "calibration_error": evaluation.calibration_error,
            "gibbs_loss": float(evaluation.gibbs_loss) + np.log(unit),
            "train_loss": float(model_average_loss(model.loss, thetas, batches.train, weights=batches.weights[0]))
            + np.log(unit),
        }
    if batches.validation is not None:
        held = batches.validation
        loss = model_average_loss(model.loss, thetas, held.batch, weights=held.weights)
        outcome.metrics["validation_loss"] = float(loss) + np.log(unit)
    if batches.test is not None and batches.test_groups is not None:
        outcome.metrics |= _of_worst_group(model, thetas, batches, unit, evaluation.error is not None)
    if settings.inference.name == "ensemble":
        outcome.metrics["diversity"] = evaluation.gibbs_loss - evaluation.loss
    if evaluation.reliability is not None:
        rows = (Source.TEST if batches.test else Source.TRAINING).value
        outcome.details |= {"reliability": evaluation.reliability, "reliability_rows": rows}
    for metric in settings.metrics:
        offered = {"model": model, "thetas": thetas, "test": batches.test, "train": batches.train}
        value = catalog.call(catalog.resolve(metric.name), metric.args, **offered)
        for name, each in (value if isinstance(value, dict) else {metric.name.rpartition(":")[2]: value}).items():
            if np.ndim(each) != 0 or name in outcome.metrics:
                raise InputError(f"The metric {name} must be one number, under a name that is not yet taken.")
            outcome.metrics[name] = float(each)
    outcome.metrics = {name: float(value) for name, value in outcome.metrics.items() if value is not None}
    outcome.arrays = {f"theta/{name}": np.asarray(leaf) for name, leaf in named_parameters(thetas).items()}
    outcome.details |= {"num_classes": batches.num_classes, "encoding": encoding and encoding.to_json()}
    outcome.details["model"] = stored_description(settings, batches.train, batches.num_classes)
    asked = asked_likelihood(settings, batches.num_classes, encoding.role if encoding else None)
    if asked:
        outcome.details["likelihood"] = asked.name
    if trait(model, "is_linear"):
        outcome.details["coefficients"] = largest_weights(np.asarray(thetas["weight"]) * unit, encoding)
    if any(np.isnan(outcome.metrics.get(name, 0)) for name in ("train_loss", "test_loss")):
        outcome.error = "The fitted model's loss is NaN."
    return outcome
