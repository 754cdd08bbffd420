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


@pytest.mark.parametrize("microbatches", [1, 8])
@pytest.mark.parametrize("weight", [1.0, -1.0, 5.0])
def test_widely_spread_losses_keep_the_gradient_near_the_batchs_own(weight, microbatches):
    penalty, real = jg.RunningGap(1.0, weight), np.ones((microbatches, 32 // microbatches), bool)
    step = lambda state, losses: one_step(penalty, state, losses, real)[1::-1]
    for sd in (1, 2, 4, 30, 1000):
        losses = np.random.default_rng(sd).normal(30, sd, (1000, *real.shape)).astype(np.float32)
        weights = jax.lax.scan(step, penalty.init(), losses)[1].reshape(1000, 32)
        own = 1 + weight * (1 - 32 * special.softmax(-np.float64(losses).reshape(1000, 32), axis=1))
        ratios = np.linalg.norm(weights, axis=1) / np.linalg.norm(own, axis=1)
        assert ratios.max() < 5
        assert ratios.min() > 0.2 / microbatches  # an early microbatch cannot know that it holds the largest weight


def test_tame_weights_use_the_last_steps_c_whatever_the_microbatches():
    penalty, earlier = make("gap", 3.0), 0.8 * LOSSES
    state = one_step(penalty, penalty.init(), earlier, REAL)[1]
    wanted = 1 + 3 * 0.7 * (1 - np.exp(-0.7 * LOSSES) / np.exp(-0.7 * earlier[REAL]).mean())
    order = np.argsort(-LOSSES[REAL])[:, None]  # one at a time, the least likely first
    weights = one_step(penalty, state, LOSSES[REAL][order], order >= 0)[0]
    np.testing.assert_allclose(weights, wanted[REAL][order], atol=2e-5)


def test_the_monitor_gives_the_effective_share_of_all_tokens():
    penalty = make("gap", 1.0)
    state = one_step(penalty, penalty.init(), LOSSES, REAL)[1]
    monitor, shares = one_step(penalty, state, 30 * LOSSES, REAL)[2], special.softmax(-21 * LOSSES[REAL])
    assert monitor.effective_share == approx(1 / np.sum(shares**2) / REAL.sum(), rel=1e-4)
    value, _, _ = monitor
    assert value == approx(jg.jensen_gap(30 * LOSSES, 0.7, axis=None, where=REAL), rel=1e-5)


def test_a_stored_state_still_loads():
    """Its leaves, in order, as the first releases gave them."""
    penalty, stored = make("gap", 1.0), [-0.5, 0.3, True, 0.0, 0.0, 0.0, 0.0, 0.0]
    state = jax.tree.unflatten(jax.tree.structure(penalty.init()), map(jnp.asarray, stored))
    weights = one_step(penalty, state, LOSSES, REAL)[0]
    np.testing.assert_allclose(weights[REAL], 1.7 - 0.7 * np.exp(0.5 - 0.7 * LOSSES[REAL]), atol=1e-5)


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
    rows = next(block for block in blocks if "layers =" in block).partition("layers =")[0]
    code = rows + blocks[-1] + "step_function = step.__wrapped__" + ON_FOUR_DEVICES
    settings = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
