"""One trial's rows, model and prior, built from its settings."""

import dataclasses
import json
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jgprior import _catalog as catalog
from jgprior import priors
from jgprior._core.batches import Rows, count_rows, join_rows, take_rows
from jgprior._core.checks import as_float
from jgprior._core.trees import map_parameters
from jgprior._core.types import Batch, Key, Scalar, Theta
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.estimators.inputs import setting
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.inference import Posterior, fit_map
from jgprior.inference.selection import check_not_taught
from jgprior.models import Model, Simulator, likelihoods
from jgprior.models.base import with_noise
from jgprior.models.references import origin, perturbed_reference, teacher_reference
from jgprior.regularizers._grouping import Groups
from jgprior.runner.config import schema
from jgprior.runner.config.schema import Settings
from jgprior.runner.recipes import prior_files
from jgprior.runner.recipes.bases import make_base
from jgprior.runner.recipes.keys import trial_key
from jgprior.runner.recipes.sources import load_source, split_source

_SIMULATED_TEST_ROWS = 2000


def float_type() -> Any:
    return jax.dtypes.canonicalize_dtype(np.float64)


@dataclasses.dataclass(frozen=True)
class Batches:
    train: Batch
    pool: Batch | None
    test: Batch | None
    num_classes: int | None
    encoding: Encoding | None = None
    groups: np.ndarray | None = None
    """Of the training rows."""
    simulator: Simulator | None = None
    training: Dataset | None = None
    weights: tuple[Any, Any] = (None, None)
    """Of the training rows, and of the test rows."""
    carried: CarriedPrior | None = None
    """A prior file's, as it applies to the training rows."""
    test_groups: np.ndarray | None = None
    validation: Rows | None = None


def count_classes(labels: Any) -> int | None:
    return max(int(labels.max()) + 1, 2) if labels is not None and labels.dtype.kind in "iub" else None


def as_batch(data: Dataset, encoding: Encoding | None) -> Batch | None:
    if not len(data):
        return None
    if encoding is not None:
        return encoding.batch(data, float_type())
    return (data.features,) if data.target is None else (data.features, data.target)


def fit_encoding(settings: Settings, data: Dataset, inputs: Any = None) -> Encoding | None:
    if data.is_table and (stored := prior_files.stored_encoding(settings)):
        return stored
    # A user's own model, a Poisson one for example, gets the target as it is.
    is_raw = prior_files.is_raw(settings)
    if not data.is_table:
        return None
    if catalog.is_import_path(settings.model.name):
        return Encoding.fit(data, inputs=inputs, scale_target=False, is_raw=is_raw).with_imputation(data, inputs)
    name = setting.likelihood_name(settings.likelihood, data.role, data.target.dtype.kind != "f")
    is_ordered = settings.data.levels or likelihoods.family_named(name).is_ordered
    return setting.fit_encoding(
        setting.with_ordered_classes(data, name, settings.data.levels) if is_ordered else data,
        name,
        inputs,
        is_raw=is_raw,
    )


def classes_of(source: Dataset, encoding: Encoding | None) -> int | None:
    return count_classes(source.target) if encoding is None else len(encoding.classes or ()) or None


def make_batches(settings: Settings) -> Batches:
    source, data = load_source(settings), settings.data
    if isinstance(source, Simulator):
        if data.n is None:
            raise InputError("A simulator needs data.n, the number of rows to draw.")
        size_of = lambda asked: int(asked) if asked >= 1 or not asked else _SIMULATED_TEST_ROWS
        sizes = data.n, data.pool, size_of(data.test), size_of(data.validation)
        keys = *jax.random.split(trial_key(settings, "data"), 3), trial_key(settings, "split")
        train, pool, test, held = (source.sample(key, n) if n else None for key, n in zip(keys, sizes, strict=True))
        population = source.population()[0]
        num_classes = count_classes(population[1] if len(population) > 1 else None)
        return Batches(train, pool, test, num_classes, simulator=source, validation=Rows(held) if held else None)
    split, held_out = split_source(settings, source)
    training = source.take(split.train)
    inputs = source.take(np.r_[split.train, split.pool]).features if data.pool else None
    encoding, carried = fit_encoding(settings, training, inputs), None
    if source.is_table and settings.prior.file and prior_files.can_be_carried(settings):
        carried = (prior_files.carried(settings, training) or prior_files.header(settings)).for_table(training)
        encoding = carried.encoding
    if encoding and (likelihood := asked_likelihood(settings, classes_of(source, encoding), encoding.role)):
        setting.check_rows(source, likelihood)
    setting.check_weights(source)
    if source.weights is not None and (data.pool or settings.prior.reference == "held_out"):
        raise InputError(
            "Row weights cannot be combined with a pool or a held-out reference. Use prior.reference=train."
        )
    testing, validating = source.take(split.test), source.take(held_out)
    validation_weights: Any = validating.weights
    return Batches(
        as_batch(training, encoding),
        as_batch(source.take(split.pool), encoding),
        as_batch(testing, encoding),
        classes_of(source, encoding),
        encoding,
        training.groups,
        training=training,
        weights=(training.weights, testing.weights),
        carried=carried,
        test_groups=testing.groups,
        validation=Rows(as_batch(validating, encoding), validation_weights) if len(validating) else None,
    )


def asked_likelihood(settings: Settings, num_classes: int | None, role: str | None) -> Any:
    """None where the model's own will do."""
    name = prior_files.likelihood_name(settings)
    if role is None and (name == "auto" or (settings.likelihood == "auto" and name in ("classes", "normal"))):
        return None
    return likelihoods.named(setting.likelihood_name(name, role, bool(num_classes)), num_classes, role)


def _role(settings: Settings) -> str | None:
    return getattr(load_source(settings), "role", None)


def describe_model(settings: Settings, batch: Batch, num_classes: int | None) -> schema.Model:
    """The model's name and arguments, with `auto` and any prior file's choice settled."""
    chosen = prior_files.stored_model(settings)
    if chosen.name != "auto" or asked_likelihood(settings, num_classes, _role(settings)):
        return chosen
    supervised = "linear" if num_classes is None else "logistic" if num_classes == 2 else "softmax"
    return schema.Model(name=supervised if len(batch) > 1 else "gaussian_mixture", args=chosen.args)


def is_keyed(settings: Settings) -> bool:
    """Is the model made by a function that takes a key?"""
    name = prior_files.stored_model(settings).name
    return catalog.is_import_path(name) and setting.takes_key(catalog.resolve(name))


def stored_description(settings: Settings, batch: Batch, num_classes: int | None) -> dict[str, Any]:
    """From which `build_model` makes the same model again."""
    described = describe_model(settings, batch, num_classes).model_dump(mode="json")
    return described | {"seed": settings.seed} if is_keyed(settings) else described


def make_model(settings: Settings, batch: Batch, num_classes: int | None, key: Key | None = None) -> Model:
    described = describe_model(settings, batch, num_classes)
    if (
        described.name == "linear"
        and settings.likelihood == "auto"
        and num_classes
        and getattr(load_source(settings), "is_table", False)
    ):
        raise InputError(
            "The model linear needs a numeric target, but this one is classes. Use logistic or softmax, or set "
            "data.types."
        )
    role = _role(settings)
    likelihood = asked_likelihood(settings, num_classes, role)
    num_features = (*np.shape(batch[0]), 1)[1] - bool(role)
    model = setting.build_model(
        stored_description(settings, batch, num_classes), num_features, num_classes, likelihood, key
    )
    file = settings.prior.file
    if file and hasattr(model, "free_params") and priors.describe(file)["source"].get("params"):
        raise InputError(
            f"{file} holds a NumPyro program's learned `param` sites, which a run cannot apply. Open it in Python, "
            "with jg.learning.load."
        )
    is_own = catalog.is_import_path(described.name)  # a built-in has its noise among its arguments
    return with_noise(model, prior_files.header(settings).record.noise_scale) if is_own else model


class Problem(eqx.Module):
    """A trial as arrays, so that trials of one shape can be stacked and vmapped."""

    model: Model
    init: Theta
    base: priors.Prior
    train: Batch
    reference: Any
    """None when it is the training rows."""
    lam: Scalar
    strength: Scalar
    temperature: Scalar
    recipe: Any = eqx.field(static=True)
    """The prior's name, its arguments as JSON, and the names that it spares."""
    weights: Any = None
    groups: Groups | None = None
    """Of the training rows, if the prior is tilted across them."""
    own_lam: Scalar | None = None
    """The tilt's λ, if that is not the likelihood's."""

    def _weights(self, kept: Any) -> Any:
        return kept if self.weights is None else self.weights if kept is None else self.weights * kept

    def prior(self, lam: Any, strength: Any, kept: Any = None) -> priors.Prior:
        """`kept` marks the training rows outside a validation fold, whose prior takes their share of the strength."""
        (name, args, spare), weights = self.recipe, self._weights(kept)
        function = catalog.resolve(name, catalog.PRIORS)
        reference = self.train if self.reference is None else self.reference
        reads_train = (self.reference is None or origin(reference)) and "reference" in catalog.parameters(function)
        if reads_train and kept is not None:
            check_not_taught(reference)
        if kept is not None and "n" not in catalog.parameters(function):  # the others take their share through n
            strength = strength * jnp.average(kept, weights=self.weights).astype(self.strength.dtype)
        if reads_train and weights is not None and "weights" not in catalog.parameters(function):
            raise InputError(f"{name} must take `weights`, so that validation rows stay out of its reference.")
        offered = {
            "base": self.base,
            "model": self.model,
            "init": self.init,
            "reference": reference,
            "weights": jnp.resize(weights, (count_rows(reference),)) if reads_train and weights is not None else None,
            "n": count_rows(self.train) if weights is None else weights.sum(),
            "groups": self.groups,
        }
        lam = lam if self.own_lam is None else self.own_lam
        return catalog.call(function, json.loads(args), **offered, lam=lam, strength=strength, spare=spare)

    def posterior(self, lam: Any, strength: Any, kept: Any = None) -> Posterior:
        prior, weights = self.prior(lam, strength, kept), self._weights(kept)
        return Posterior(self.model.loss, prior, self.train, lam, temperature=self.temperature, weights=weights)


def _taught(settings: Settings, model: Model, init: Theta, train: Batch, x: Any) -> Batch:
    """The teacher is the model's own MAP fit to the training rows, under the normal base."""
    base = priors.Normal(map_parameters(jnp.zeros_like, init), settings.prior.base_scale)
    key = trial_key(settings, "reference")
    return teacher_reference(key, model, fit_map(Posterior(model.loss, base, train), init).draws(key, 1), x)


def _reference(settings: Settings, batches: Batches, model: Model, init: Theta) -> tuple[Batch, Any]:
    """The training rows, and the reference."""
    train, choice = batches.train, settings.prior.reference
    reads = "reference" in catalog.parameters(catalog.resolve(settings.prior.name, catalog.PRIORS))
    reference: Any
    if not reads or choice in ("train", "perturbed"):
        reference = None
    elif choice == "held_out":
        n = count_rows(train)
        kept = n - round(settings.prior.held_out * n)
        if not 0 < kept < n:
            raise InputError(f"prior.held_out leaves no rows on one side of {n}. Change it, or raise data.n.")
        train, reference = take_rows(train, slice(kept)), take_rows(train, slice(kept, None))
    elif (reference := batches.simulator if choice == "simulator" else batches.pool) is None:
        needs = "data.name to be a simulator" if choice == "simulator" else "a data.pool"
        raise InputError(f"prior.reference: {choice} needs {needs}.")
    elif choice == "unlabelled":
        reference = tuple(jax.tree.leaves(reference)[:1])
    elif choice == "teacher":
        reference = _taught(settings, model, init, train, jax.tree.leaves(reference)[0])
    train = join_rows(train, batches.pool) if settings.data.train_on_pool else train
    if reads and choice == "perturbed":
        key = trial_key(settings, "reference")
        noise = (
            settings.prior.noise * np.r_[np.ones(train[0].shape[1] - 1), 0] if _role(settings) else settings.prior.noise
        )
        reference = perturbed_reference(key, train, noise, copies=settings.prior.copies)
    return train, reference


def _across_groups(settings: Settings, batches: Batches) -> tuple[Groups | None, Any]:
    """The groups to penalise across, if any, and the training rows' weights. Those then balance the groups."""
    weights = batches.weights[0]
    if not settings.prior.across_groups:
        return None, weights
    if batches.groups is None:
        raise InputError("prior.across_groups needs groups. Let the data's function return (x, y, groups).")
    ids, weights = pd.factorize(batches.groups)[0], np.ones(len(batches.groups)) if weights is None else weights
    sizes = np.bincount(ids, weights)
    if np.count_nonzero(sizes) < 2:
        raise InputError("The training rows lie in a single group. Set data.split_groups=true, or data.test=0.")
    balanced = weights * sizes.sum() / np.count_nonzero(sizes) / np.where(sizes > 0, sizes, 1)[ids]
    return Groups(ids.astype(np.int32), len(sizes)), balanced.astype(float_type())


def make_problem(settings: Settings, batches: Batches) -> Problem:
    model = make_model(settings, batches.train, batches.num_classes)
    init = model.init(trial_key(settings, "init"))
    train, reference = _reference(settings, batches, model, init)
    if batches.carried and batches.carried.base is not None and not batches.carried.options:
        base = batches.carried.density
    else:
        base = make_base(settings, model, init, batches.simulator or batches.pool, count_rows(train))
    name, strength, (lam, tilt) = settings.prior.name, settings.prior.strength, prior_files.lam_and_tilt(settings)
    name, strength = ("jensen_gap", tilt) if tilt and name == "none" else (name, strength)
    recipe = name, json.dumps(settings.prior.args), tuple(settings.prior.spare)
    groups, weights = _across_groups(settings, batches)
    return Problem(
        model,
        init,
        base,
        train,
        reference,
        as_float(lam),
        as_float(strength),
        as_float(settings.temperature),
        recipe,
        weights,
        groups,
        None if settings.prior.lam is None else as_float(settings.prior.lam),
    )
