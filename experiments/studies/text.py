"""A transformer of characters on English text, with clean targets and with 30% of them replaced at random.

The text is that of Python's language reference, which ships with Python under the PSF licence. Each method has three
candidates, and clean validation text picks one, by its loss after a temperature is fitted there.
"""

import re
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display
from experiments.transformer import Transformer

ALPHABET, LENGTH, BATCH = " abcdefghijklmnopqrstuvwxyz.,", 16, 32
_TEMPERATURES = np.geomspace(0.4, 4, 41)


class Recipe(NamedTuple):
    decay: float = 0.1
    smoothing: float = 0.0
    dropped: float = 0.0
    """The share of each batch's tokens, with the highest losses."""
    lam: float = 1.0
    weight: float = 0.0


CANDIDATES = {
    "weight decay": [Recipe(decay=decay) for decay in (0.1, 0.3, 1.0)],
    "label smoothing": [Recipe(smoothing=share) for share in (0.02, 0.1, 0.3)],
    "dropping the highest": [Recipe(dropped=share) for share in (0.02, 0.1, 0.3)],
    "signed gap": [Recipe(lam=lam, weight=weight) for lam, weight in ((1.0, 0.5), (0.25, -4.0), (0.5, -2.0))],
}


def passages(seed: int) -> list[np.ndarray]:
    """Of 17 characters, for training, validation and testing. They come from different paragraphs."""
    paragraphs = {" ".join(each.lower().split()) for topic in topics.values() for each in topic.split("\n\n")}
    prose = sorted(re.sub(f"[^{ALPHABET}]", "", each) for each in paragraphs if len(each) > 200 and ">>>" not in each)
    parts = np.array_split(np.random.default_rng(seed).permutation(prose), 3)
    codes = [np.array([ALPHABET.index(letter) for letter in " ".join(part)]) for part in parts]
    return [
        each[: count * (LENGTH + 1)].reshape(count, -1) for each, count in zip(codes, (2048, 512, 1024), strict=True)
    ]


@eqx.filter_jit
def train(key: Any, x: Any, y: Any, recipe: Recipe, num_steps: int) -> Transformer:
    network, penalty = Transformer(key, len(ALPHABET), LENGTH), jg.RunningGap(recipe.lam, recipe.weight)
    rates = optax.warmup_cosine_decay_schedule(0, 0.01, num_steps // 10, num_steps)
    optimizer = optax.adamw(rates, weight_decay=recipe.decay)

    def objective(network: Transformer, state: Any, rows: Any) -> Any:
        wanted = optax.smooth_labels(jax.nn.one_hot(y[rows], len(ALPHABET)), recipe.smoothing)
        losses = optax.softmax_cross_entropy(jax.vmap(network)(x[rows]), wanted)
        kept = losses <= jnp.quantile(jax.lax.stop_gradient(losses), 1 - recipe.dropped)
        losses, state = penalty(losses, state, where=kept)
        return losses.sum() / kept.sum(), state

    def step(carry: Any, step_key: Any) -> Any:
        network, optimizer_state, state = carry
        gradient, state = jax.grad(objective, has_aux=True)(
            network, state, jax.random.choice(step_key, len(x), (BATCH,))
        )
        updates, optimizer_state = optimizer.update(gradient, optimizer_state, network)
        return (optax.apply_updates(network, updates), optimizer_state, penalty.update(state)[0]), None

    first = network, optimizer.init(network), penalty.init()
    return jax.lax.scan(step, first, jax.random.split(key, num_steps))[0][0]


@jax.jit
def scores(network: Transformer, text: Any) -> tuple[Any, Any]:
    """The loss of a character at each temperature, with 1 last; and the error rate."""
    logits, y = jax.vmap(network)(text[:, :-1]), text[:, 1:]
    loss = lambda temperature: optax.softmax_cross_entropy_with_integer_labels(logits / temperature, y).mean()
    return jax.lax.map(loss, np.r_[_TEMPERATURES, 1]), jnp.mean(logits.argmax(-1) != y)


def run(quick: bool = False, seeds: Any = range(5)) -> Iterator[display.Row]:
    for seed in seeds[: 1 if quick else None]:
        (training, validation, test), rng = passages(seed), np.random.default_rng(seed)
        for share in (0.3,) if quick else (0.0, 0.3):
            x, y = training[:, :-1], training[:, 1:]
            y = np.where(rng.random(y.shape) < share, rng.integers(len(ALPHABET), size=y.shape), y)
            for method, recipes in CANDIDATES.items():
                fit = lambda recipe, y=y, x=x, seed=seed: train(
                    jax.random.key(seed), x, y, Recipe(*map(jnp.float32, recipe)), 10 if quick else 800
                )
                networks = list(map(fit, recipes[: 1 if quick else None]))
                held_out = np.array([scores(network, validation)[0] for network in networks])
                best, temperature = np.unravel_index(held_out.argmin(), held_out.shape)
                losses, error = map(np.asarray, scores(networks[best], test))
                figures = {"loss": losses[-1], "scaled loss": losses[temperature], "error": error, "candidate": best}
                yield {"corrupted": share, "method": method, "seed": seed, **figures}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    gaps = display.paired(results, ["corrupted", "seed"], "method", "weight decay", "scaled loss")
    columns = ["loss", "scaled loss", "over decay", "error", "candidate"]
    return display.table(results.assign(**{"over decay": gaps}), ["corrupted", "method"], columns)


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(1, 2, 2.0, sharey=True)
    for axes, (share, part) in zip(grid, results.groupby("corrupted"), strict=False):
        display.dots(axes, part, "scaled loss", "method")
        axes.set_title(f"{share:.0%} of targets corrupted", loc="left")
    return figure
