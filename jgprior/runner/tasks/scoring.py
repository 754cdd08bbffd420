"""From draws of θ to a trial's metrics, details and stored arrays."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior import _catalog as catalog
from jgprior._core.trees import count_samples, named_parameters, parameter_axis, take_sample
from jgprior._core.types import Batch, Theta, Thetas
from jgprior.errors import InputError
from jgprior.inference import evaluate, model_average_loss
from jgprior.models import GaussianMixture, Model
from jgprior.models.base import Conditional
from jgprior.models.linear import Linear
from jgprior.runner.config.schema import Settings
from jgprior.runner.recipes.problem import Batches, describe_model
from jgprior.runner.tasks import Outcome

_MAX_COEFFICIENTS = 30


def thinned(thetas: Thetas, limit: int) -> Thetas:
    count = count_samples(thetas)
    return thetas if count <= limit else take_sample(jax.device_get(thetas), np.arange(limit) * count // limit)


def score(settings: Settings, model: Model, thetas: Thetas, batches: Batches, spread: Theta | None = None) -> Outcome:
    """Losses and RMSE are in the target's own units. `spread` gives a point fit's coefficients their intervals."""
    encoding, outcome = batches.encoding, Outcome()
    unit = encoding.target.scale if encoding and not isinstance(model, GaussianMixture) else 1.0
    if batches.test is None:
        found = evaluate(model, thetas, batches.train)
        outcome.metrics["train_loss"] = float(found.loss) + np.log(unit)
    else:
        found = evaluate(model, thetas, batches.test)
        outcome.metrics = {
            "test_loss": float(found.loss) + np.log(unit),
            "test_error": found.error,
            "test_rmse": None if found.rmse is None else float(found.rmse) * unit,
            "calibration_error": found.calibration_error,
            "gibbs_loss": float(found.gibbs_loss) + np.log(unit),
            "train_loss": float(model_average_loss(model.loss, thetas, batches.train)) + np.log(unit),
        }
    if settings.inference.name == "ensemble":
        outcome.metrics["diversity"] = found.gibbs_loss - found.loss
    if found.reliability is not None:
        rows = (
            "the test rows" if batches.test else "the training rows, which flatters it (data.test=0.2 holds some out)"
        )
        outcome.details |= {"reliability": found.reliability, "reliability_rows": rows}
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
    outcome.details["model"] = describe_model(settings, batches.train, batches.num_classes).model_dump(mode="json")
    if isinstance(model, Linear):
        outcome.details["coefficients"] = _coefficients(
            np.asarray(thetas["weight"]) * unit, spread and np.asarray(spread["weight"]) * unit, batches
        )
    if any(np.isnan(outcome.metrics.get(name, 0)) for name in ("train_loss", "test_loss")):
        outcome.error = "The fitted model's loss is NaN."
    return outcome


class _OutOfFold(Conditional):
    """θ has a leading axis of folds, and the last column of x says which one's fit never saw the row."""

    model: Any

    def init(self, key: Any) -> Theta:
        return self.model.init(key)

    def outputs(self, theta: Theta, x: Any) -> Any:
        every = eqx.filter_vmap(lambda each: self.model.outputs(each, x[:, :-1]), in_axes=parameter_axis)(theta)
        return every[x[:, -1].astype(int), jnp.arange(len(x))]


def score_out_of_fold(outcome: Outcome, model: Conditional, thetas: Thetas, train: Batch, folds: Any) -> None:
    """For a classifier with no test rows: loss, error and calibration from cross-validation's own fits."""
    x = np.column_stack([train[0], np.asarray(folds, train[0].dtype)])
    found = evaluate(_OutOfFold(model.num_features + 1, model.likelihood, model), thetas, (x, train[1]))
    figures = {
        "validation_loss": found.loss,
        "validation_error": found.error,
        "calibration_error": found.calibration_error,
    }
    outcome.metrics |= {name: np.asarray(value).item() for name, value in figures.items()}
    outcome.details |= {"reliability": found.reliability, "reliability_rows": "rows left out in cross-validation"}


def _coefficients(weights: np.ndarray, sd: Any, batches: Batches) -> list[Any]:
    """Name, mean, and the 5% and 95% points of the largest weights."""
    encoding = batches.encoding
    names = encoding.feature_names if encoding else [f"x{i + 1}" for i in range(weights.shape[1])]
    if weights.ndim == 3:
        classes = encoding.classes if encoding and encoding.classes else range(weights.shape[2])
        names = [f"{name} → {label}" for name in names for label in classes]
        weights = (weights - weights.mean(-1, keepdims=True)).reshape(len(weights), -1)
    mean, (low, high) = weights.mean(0), np.quantile(weights, [0.05, 0.95], axis=0)
    if sd is not None:
        low, high = mean - 1.645 * sd.ravel(), mean + 1.645 * sd.ravel()
    return [[names[i], mean[i], low[i], high[i]] for i in np.argsort(-np.abs(mean), kind="stable")[:_MAX_COEFFICIENTS]]
