"""What an expert would bring to a small table. Each maps standardised rows and new inputs to a mixture of normals."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import linalg, optimize
from scipy.spatial.distance import cdist
from sklearn.linear_model import BayesianRidge

Normals = tuple[np.ndarray, np.ndarray]
"""Means and sds, as [components, rows]."""
_MEMBERS, _STEPS, _CHECKS, _BATCH = 5, 200, 100, 64


def linear(x: np.ndarray, y: np.ndarray, new: np.ndarray, seed: int) -> Normals:
    mean, sd = BayesianRidge().fit(x, y).predict(new, return_std=True)
    return mean[None], sd[None]


def gaussian_process(x: np.ndarray, y: np.ndarray, new: np.ndarray, seed: int) -> Normals:
    """A Matérn 5/2 kernel with a length for each input, by the marginal likelihood."""

    def kernel(logs: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """And its derivative in a log length, over that input's squared distance."""
        r = 5**0.5 * cdist(a / np.exp(logs[2:]), b / np.exp(logs[2:]))
        decay = np.exp(logs[0] - r)
        return (1 + r + r**2 / 3) * decay, 5 / 3 * (1 + r) * decay

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        covariance, change = kernel(logs, x, x)
        root = linalg.cholesky(covariance + np.exp(logs[1]) * np.eye(len(y)), lower=True)
        half = linalg.lapack.dpotri(root, lower=True)[0]
        inverse = half + np.tril(half, -1).T
        excess, scaled = inverse - np.outer(inverse @ y, inverse @ y), x / np.exp(logs[2:])
        weighted = excess * change
        of_lengths = weighted.sum(0) @ scaled**2 - np.sum(scaled * (weighted @ scaled), 0)
        gradient = np.r_[np.sum(excess * covariance) / 2, np.exp(logs[1]) * np.trace(excess) / 2, of_lengths]
        return y @ inverse @ y / 2 + np.log(np.diag(root)).sum(), gradient

    start, bounds = np.r_[0, -2, np.full(x.shape[1], np.log(x.shape[1]) / 2)], [(-5, 7), (-12, 1)]
    options = {"jac": True, "bounds": bounds + [(-3, 7)] * x.shape[1], "options": {"ftol": 1e-5}}
    logs = optimize.minimize(objective, start, method="L-BFGS-B", **options).x
    across = kernel(logs, x, new)[0]
    solved = linalg.solve(kernel(logs, x, x)[0] + np.exp(logs[1]) * np.eye(len(y)), across, assume_a="pos")
    return (y @ solved)[None], np.sqrt(np.exp(logs[0]) + np.exp(logs[1]) - np.sum(across * solved, 0))[None]


def ngboost(x: np.ndarray, y: np.ndarray, new: np.ndarray, seed: int) -> Normals:
    """Duan et al. (2020): a fifth of the rows choose the number of trees, which are then fitted to all."""
    from ngboost import NGBRegressor

    make = lambda count: NGBRegressor(n_estimators=count, learning_rate=0.02, verbose=False, random_state=seed)
    cut = len(y) // 5
    pilot = make(2000).fit(x[cut:], y[cut:], X_val=x[:cut], Y_val=y[:cut], early_stopping_rounds=30)
    predicted = make(pilot.best_val_loss_itr + 1).fit(x, y).pred_dist(new)
    return predicted.loc[None], predicted.scale[None]


@jax.jit
def _ensemble(key: Any, x: Any, y: Any, new: Any) -> Any:
    optimizer, cut = optax.adam(optax.cosine_decay_schedule(0.01, _STEPS * _CHECKS)), len(y) // 10

    def member(key: Any) -> Any:
        init_key, order_key, key = jax.random.split(key, 3)
        first, rest = eqx.partition(eqx.nn.MLP(x.shape[1], 2, 50, 1, key=init_key), eqx.is_array)
        held, kept = jnp.split(jax.random.permutation(order_key, len(y)), [cut])

        def predict(parameters: Any, inputs: Any) -> Any:
            mean, variance = jax.vmap(eqx.combine(parameters, rest))(inputs).T
            return mean, jnp.sqrt(jax.nn.softplus(variance) + 1e-6)

        loss = lambda parameters, rows: -jax.scipy.stats.norm.logpdf(y[rows], *predict(parameters, x[rows])).mean()

        def step(state: Any, rows: Any) -> Any:
            update, following = optimizer.update(jax.grad(loss)(state[0], rows), state[1])
            return (optax.apply_updates(state[0], update), following), None

        def check(state: Any, key: Any) -> Any:
            state = jax.lax.scan(step, state, jax.random.choice(key, kept, (_STEPS, _BATCH)))[0]
            return state, (loss(state[0], held), jnp.stack(predict(state[0], new)))

        losses, predictions = jax.lax.scan(check, (first, optimizer.init(first)), jax.random.split(key, _CHECKS))[1]
        return predictions[jnp.nanargmin(losses)]

    return jax.lax.map(member, jax.random.split(key, _MEMBERS))


def deep_ensemble(x: np.ndarray, y: np.ndarray, new: np.ndarray, seed: int) -> Normals:
    """Lakshminarayanan et al. (2017): five networks of 50 ReLUs, each stopped by its own tenth of the rows."""
    means, sds = np.asarray(_ensemble(jax.random.key(seed), x, y, new)).swapaxes(0, 1)
    return means, sds
