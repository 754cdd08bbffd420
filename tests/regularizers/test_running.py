import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import approx
from scipy import special

import jgprior as jg

pytestmark = pytest.mark.quick_compile

LOSSES = np.random.default_rng(0).gamma(1.0, size=(8, 12)).astype(np.float32)
REAL = np.arange(12) < np.array([12, 1, 0, 7, 3, 12, 5, 9])[:, None]


def exact(name, losses, lam=0.7):
    """The statistic, and N times its gradient."""
    losses = np.float64(losses)
    if name == "variance":
        return losses.var(), 2 * (losses - losses.mean())
    gap = lam * losses.mean() + np.log(np.exp(-lam * losses).mean())
    return gap, lam * (1 - len(losses) * special.softmax(-lam * losses))


def make(name, weight, **options):
    return jg.RunningVariance(weight, **options) if name == "variance" else jg.RunningGap(0.7, weight, **options)


@jax.jit
def one_step(penalty, state, losses, real):
    """Each example's weight in the gradient, over microbatches along the first axis."""

    def accumulate(state, microbatch):
        def total(losses):
            penalised, following = penalty(losses, state, where=microbatch[1])
            return penalised.sum(), following

        return jax.grad(total, has_aux=True)(microbatch[0])[::-1]

    state, weights = jax.lax.scan(accumulate, state, (losses, real))
    return weights, *penalty.update(state)


@pytest.mark.parametrize("name", ["gap", "variance"])
def test_microbatches_give_the_full_batchs_gradient_and_monitor(name):
    penalty, losses = make(name, 3.0), np.where(REAL, LOSSES, np.nan)
    weights, _, monitor = one_step(penalty, one_step(penalty, penalty.init(), losses, REAL)[1], losses, REAL)
    value, slopes = exact(name, LOSSES[REAL])
    np.testing.assert_allclose(weights[REAL], 1 + 3 * slopes, atol=2e-5)
    assert not weights[~REAL].any()
    assert monitor.value == approx(value, rel=1e-5)
    assert 0 < monitor.negative_share == approx(np.mean(1 + 3 * slopes < 0))


@pytest.mark.parametrize("name", ["gap", "variance"])
def test_self_scaling_sets_the_spread_of_the_weights_at_any_scale_of_loss(name):
    penalty = make(name, 1.5, self_scaling=True, decay=0.5)
    for scale in (0.01, 10.0):
        state = penalty.init()
        for _ in range(60):
            weights, state, _ = one_step(penalty, state, scale * LOSSES, REAL)
        assert (weights[REAL].mean(), weights[REAL].std()) == (approx(1, abs=1e-3), approx(1.5, rel=1e-3))


def test_a_step_with_nan_is_reported_and_forgotten():
    penalty = make("gap", 3.0)
    before = one_step(penalty, penalty.init(), LOSSES, REAL)[1]
    _, after, monitor = one_step(penalty, before, np.where(LOSSES > 2, np.nan, LOSSES), REAL)
    assert np.isnan(monitor.value)
    assert jax.tree.all(jax.tree.map(np.array_equal, before, after))


def test_weights_half_precision_and_bad_shapes():
    penalty, counts = jg.RunningGap(0.7), np.arange(12) % 3
    losses = jnp.asarray(LOSSES[0], jnp.bfloat16)
    penalised, _ = jax.jit(penalty)(losses, penalty.init(), weights=counts)
    repeated = np.repeat(np.float64(losses), counts)
    assert np.average(penalised, weights=counts) == approx(repeated.mean() + exact("gap", repeated)[0], rel=1e-5)
    with pytest.raises(jg.InputError, match="Do not average"):
        penalty(1.0, penalty.init())
    with pytest.raises(jg.InputError, match=r"\(12, 1\)"):
        penalty(losses, penalty.init(), where=REAL[0][:, None])


ON_FOUR_DEVICES = """
x = jax.random.normal(key, (8, 8, 4))
y, real = (x[..., 0] > 0.3) * 1.0, jnp.arange(8) < jnp.array([8, 1, 0, 7, 3, 8, 5, 2])[:, None]
optimizer, state = optax.sgd(1.0), penalty.init()
step = jax.jit(lambda *arguments: step_function(*arguments))
for _ in range(2):
    moved, _, state, monitor = step(weight, optimizer.init(weight), state, (x, y, real))

def whole(weight):
    losses = optax.sigmoid_binary_cross_entropy(x[real] @ weight, y[real])
    return 3 * losses.mean() + 2 * jnp.log(jnp.exp(-losses).mean())

assert mesh.size == 4
assert jnp.allclose(weight - moved, jax.grad(whole)(weight), rtol=1e-4, atol=1e-6)
"""


@pytest.mark.long
def test_eight_microbatches_on_four_devices_give_the_full_batchs_gradient():
    """It continues the manual's sharded example, so that is run on four devices too."""
    blocks = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/training.md").read_text("utf-8"), re.S
    )
    code = blocks[1].partition("layers =")[0] + blocks[-1] + "step_function = step.__wrapped__" + ON_FOUR_DEVICES
    settings = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
