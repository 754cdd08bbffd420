"""A network prior learned from 20 sinusoid tasks of 5 points, scored on new tasks given 5 points.

A task is y = bx + a·sin(1.5(x − u)) + c + N(0, 0.1²), as in the demo of PACOH (Rothfuss et al.).
Run: python -m experiments.sinusoids [NUM_SEEDS]
"""

import sys
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jgprior as jg

NUM_PARTICLES = 8192


def draw_tasks(rng: np.random.Generator, count: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    x, size = rng.uniform(-5, 5, (count, n)), (count, 1)
    a, u, b, c = (
        rng.uniform(0.7, 1.3, size),
        rng.normal(0, 0.1, size),
        rng.normal(0.5, 0.2, size),
        rng.normal(5, 0.1, size),
    )
    return x[..., None], b * x + a * np.sin(1.5 * (x - u)) + c + rng.normal(0, 0.1, x.shape)


@eqx.filter_jit
def rmse(key: Any, model: Any, prior: Any, x: Any, y: Any) -> Any:
    """Of the posterior mean, by importance sampling from the prior: each task's first 5 points, then the rest."""
    thetas = prior.sample(key, NUM_PARTICLES)

    def of_task(task: Any) -> Any:
        inputs, targets = task
        losses = eqx.filter_vmap(lambda theta: model.loss(theta, (inputs[:5], targets[:5])).sum())(thetas)
        means = eqx.filter_vmap(lambda theta: model.outputs(theta, inputs[5:]))(thetas)
        return jnp.sqrt(jnp.mean((jax.nn.softmax(-losses) @ means - targets[5:]) ** 2))

    return jax.lax.map(of_task, (x, y))


def run(seed: int, num_steps: int = 3000, num_test_tasks: int = 50) -> tuple[np.ndarray, np.ndarray]:
    """Each test task's RMSE before and after learning."""
    rng, (init_key, key, test_key) = np.random.default_rng(seed), jax.random.split(jax.random.key(seed), 3)
    (x, y), (test_x, test_y) = draw_tasks(rng, 20, 5), draw_tasks(rng, num_test_tasks, 35)
    centre, unit = y.mean(), y.std()
    model = jg.models.MLP(1, width=16, noise_scale=0.2)
    family = jg.priors.LayerwiseGaussian(model.init(init_key), 0.05)
    tasks = jg.learning.Tasks.from_batches(list(zip(x, (y - centre) / unit, strict=True)))
    learned = jg.learn_prior(
        key,
        model,
        family,
        tasks,
        5,
        tilt_weight=0,
        validation=0,
        inner="particles",
        learn_noise=True,
        num_steps=num_steps,
        learning_rate=0.02,
    )
    scored = lambda model, prior: unit * np.asarray(rmse(test_key, model, prior, test_x, (test_y - centre) / unit))
    return scored(model, jg.priors.Normal(family.loc, 0.5)), scored(learned.model, learned.base)


if __name__ == "__main__":
    results = np.array([run(seed) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 5)]).mean(-1)
    for label, values in zip(("before learning", "learned prior"), results.T, strict=True):
        print(f"{label:16} RMSE {values.mean():.3f} ± {values.std(ddof=1) / len(values) ** 0.5:.3f}  {values.round(3)}")
