"""One training loop and one tuning rule for every regularizer of an image classifier."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jgprior as jg
from experiments.studies.display import Row

BATCH_SIZE = 100


class Recipe(NamedTuple):
    """A field that is None is left out of the compiled step."""

    weight_decay: Any = 0.0
    smoothing: Any = 0.0
    penalty: Any = None
    input_gradient: Any = None
    input_noise: Any = None
    noise_for_penalty_only: bool = False
    augment: bool = False


class Splits(NamedTuple):
    train: Any
    validation: Any
    test: Any


@functools.cache
def images(name: str) -> tuple[np.ndarray, np.ndarray]:
    data = jg.data.load(name)
    x = np.asarray(data.features, np.float32) / (16 if name == "digits" else 1)
    return (x - np.float32(0.3)) / np.float32(0.35), np.asarray(data.target, np.int32)


def splits(name: str, seed: int, label_noise: float = 0.0) -> Splits:
    """1,000 training rows of Fashion-MNIST and its standard test set, or 150 of scikit-learn's digits.

    `label_noise` is the share of training labels that are redrawn at random. Validation labels are clean.
    """
    (x, y), rng = images(name), np.random.default_rng(seed)
    n, num_validation = (150, 300) if name == "digits" else (1000, 2000)
    train, validation, rest = np.split(rng.permutation(len(y)), [n, n + num_validation])
    labels = np.where(rng.random(n) < label_noise, rng.integers(10, size=n), y[train]).astype(np.int32)
    test = (x[rest], y[rest]) if name == "digits" else images("fashion_mnist_test")
    return jax.device_put(Splits((x[train], labels), (x[validation], y[validation]), test))


def classifier(data: Splits) -> jg.models.MLP:
    return jg.models.MLP(data.train[0].shape[1], 10, width=128, activation="relu")


def _augmented(key: Any, x: Any) -> Any:
    """The batch shifted by up to a pixel each way, and half of it mirrored."""
    shift_key, mirror_key = jax.random.split(key)
    shaped = x.reshape(len(x), *[math.isqrt(x.shape[1])] * 2)
    shaped = jnp.where(jax.random.bernoulli(mirror_key, shape=(len(x), 1, 1)), shaped[..., ::-1], shaped)
    return jnp.roll(shaped, jax.random.randint(shift_key, (2,), -1, 2), (1, 2)).reshape(x.shape)


def train(key: Any, model: Any, data: Any, recipe: Recipe, num_steps: int) -> Any:
    traced = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, float) else leaf, recipe)
    return _train(key, model, data, traced, num_steps)


@eqx.filter_jit
def _train(key: Any, model: Any, data: Any, recipe: Recipe, num_steps: int) -> Any:
    parameters, rest = eqx.partition(model.init(key), eqx.is_inexact_array)
    optimizer, penalty = optax.adam(optax.cosine_decay_schedule(3e-3, num_steps)), recipe.penalty

    def objective(parameters: Any, state: Any, key: Any) -> tuple[Any, Any]:
        theta, (row_key, noise_key) = eqx.combine(parameters, rest), jax.random.split(key)
        rows = jax.random.randint(row_key, (BATCH_SIZE,), 0, len(data[1]))
        batch = (_augmented(noise_key, data[0][rows]) if recipe.augment else data[0][rows], data[1][rows])
        noisy = batch
        if recipe.input_noise is not None:
            noisy = jg.models.perturbed_reference(noise_key, batch, recipe.input_noise, copies=1)
        x, y = batch if recipe.noise_for_penalty_only else noisy
        targets = optax.smooth_labels(jax.nn.one_hot(y, 10), recipe.smoothing)
        losses = optax.softmax_cross_entropy(model.outputs(theta, x), targets)
        value = losses.mean() + recipe.weight_decay / 2 * optax.tree.norm(parameters, squared=True)
        if penalty is not None:
            plain = model.loss(theta, noisy) if recipe.noise_for_penalty_only else losses
            penalised, state = penalty(plain, state)
            value, state = value + jnp.mean(penalised - plain), penalty.update(state)[0]
        if recipe.input_gradient is not None:
            value += recipe.input_gradient * jg.InputGradient(model.loss, batch)(theta)
        return value, state

    def step(index: Any, carry: Any) -> Any:
        gradient, state = jax.grad(objective, has_aux=True)(carry[0], carry[2], jax.random.fold_in(key, index))
        update, optimizer_state = optimizer.update(gradient, carry[1])
        return optax.apply_updates(carry[0], update), optimizer_state, state

    first = parameters, optimizer.init(parameters), penalty and penalty.init()
    return eqx.combine(jax.lax.fori_loop(0, num_steps, step, first)[0], rest)


@eqx.filter_jit
def _scores(model: Any, theta: Any, data: Splits) -> dict[str, Any]:
    log_loss = lambda logits, y: optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    held, factors = model.outputs(theta, data.validation[0]), jnp.geomspace(0.1, 10, 81)
    validation = jax.vmap(lambda factor: log_loss(factor * held, data.validation[1]))(factors)
    test = jg.evaluate(model, jax.tree.map(lambda leaf: leaf[None] if eqx.is_array(leaf) else leaf, theta), data.test)
    return {
        "validation": validation.min(),
        "error": test.error,
        "log-loss": test.loss,
        "scaled log-loss": log_loss(factors[validation.argmin()] * model.outputs(theta, data.test[0]), data.test[1]),
        "calibration error": test.calibration_error,
    }


def compare(name: str, label_noise: float, methods: dict[str, dict[Any, Recipe]], quick: bool) -> Iterator[Row]:
    """For each seed and method, the candidate with the least validation loss after temperature scaling."""
    for seed in range(1 if quick else 5):
        data = splits(name, seed, label_noise)
        model = classifier(data)
        for method, candidates in methods.items():
            scored = {}
            for setting, recipe in list(candidates.items())[:: 4 if quick else 1]:
                theta = train(jax.random.key(seed), model, data.train, recipe, 100 if quick else 1500)
                scored[setting] = jax.tree.map(float, _scores(model, theta, data))
            best = min(scored, key=lambda setting: np.nan_to_num(scored[setting]["validation"], nan=np.inf))
            worst = max(each["error"] for each in scored.values())
            yield {"method": method, "seed": seed, "setting": str(best), **scored[best], "worst error": worst}
