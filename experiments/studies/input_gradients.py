"""J against the input-gradient penalty: as numbers on a trained MLP, and as regularizers of it."""

import itertools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display
from experiments.studies.training import Recipe, classifier, compare, splits, train

SPREADS = (0.01, 0.03, 0.1, 0.3, 1.0)


def methods() -> dict[str, dict]:
    pairs = itertools.product((0.5, 1.0, 1.5), (1.5, 5.0))
    noisy_gap = lambda noise, weight: Recipe(
        penalty=jg.RunningGap(1.0, weight), input_noise=noise, noise_for_penalty_only=True
    )
    return {
        "none": {0: Recipe()},
        "input gradient": {w: Recipe(input_gradient=w) for w in (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)},
        "J on the batch": {w: Recipe(penalty=jg.RunningGap(1.0, w)) for w in (0.5, 1.5, 5, 15, 50, 150)},
        "J on noisy inputs": {pair: noisy_gap(*pair) for pair in pairs},
        "training on noisy inputs": {s: Recipe(input_noise=s) for s in (0.1, 0.25, 0.5, 0.75, 1.0, 1.5)},
    }


@eqx.filter_jit
def ratios(key: Any, model: Any, theta: Any, rows: Any) -> Any:
    """½·∇ₓℓᵀC∇ₓℓ over J at λ = 1, when each image varies with covariance C = spread²·Cov(x)."""
    x, y = rows[0][:100], rows[1][:100]
    centred = rows[0] - rows[0].mean(0)
    linearised = jg.InputGradient(model.loss, (x, y), covariance=centred.T @ centred / len(centred))(theta) / 2
    shifts = centred[jax.random.randint(key, (256,), 0, len(centred))]

    def gap(spread: Any) -> Any:
        losses = jax.lax.map(lambda shift: model.loss(theta, (x + spread * shift, y)), shifts)
        return jg.jensen_gap(losses, axis=0).mean()

    return linearised * jnp.array(SPREADS) ** 2 / jax.lax.map(gap, jnp.array(SPREADS))


def run(quick: bool = False) -> Iterator[display.Row]:
    name = "digits" if quick else "fashion_mnist"
    for seed, (label, decay) in itertools.product(range(1 if quick else 5), {"none": 0.0, "0.01": 0.01}.items()):
        data, key = splits(name, seed), jax.random.key(seed)
        theta = train(key, model := classifier(data), data.train, Recipe(decay), 100 if quick else 1500)
        for spread, ratio in zip(SPREADS, ratios(key, model, theta, data.validation).tolist(), strict=True):
            yield {"seed": seed, "network": f"weight decay: {label}", "spread": spread, "ratio": ratio}
    chosen = {label: each for label, each in methods().items() if not quick or label.startswith(("input", "J on n"))}
    yield from compare(name, 0.0, chosen, quick)


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    numbers = display.table(results, ["network", "spread"], ["ratio"])
    trained = display.table(results, ["method"], ["error", "log-loss", "scaled log-loss"])
    return pd.concat([numbers, trained]).fillna("")


def draw(results: pd.DataFrame) -> Figure:
    figure, (left, middle, right) = display.panels(1, 3)
    display.lines(left, results, "spread", "ratio", "network")
    left.axhline(1, color="0.7", linewidth=1)
    left.set(xlabel="spread of the inputs; 1 is the data's", ylabel="input-gradient form / J")
    left.legend(frameon=False)
    display.dots(middle, results, "error", "method")
    display.dots(right, results, "scaled log-loss", "method")
    right.tick_params(labelleft=False)
    return figure
