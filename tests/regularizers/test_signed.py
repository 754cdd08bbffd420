import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jgprior as jg

LOSSES = np.float32([0.1, 0.5, 2.0, 9.0])


def test_the_most_negative_weight_counts_each_row_by_its_likelihood():
    gap = jg.RunningGap(0.5, -2.0)
    state = gap.update(gap(LOSSES, gap.init())[1])[0]
    slopes = jax.grad(lambda losses: gap(losses, state)[0].mean())(LOSSES)
    np.testing.assert_allclose(slopes, special.softmax(-0.5 * LOSSES), atol=1e-6)
    with pytest.raises(jg.InputError, match="at least −1/lam"):
        jg.RunningGap(0.5, -2.1)


def test_a_config_calls_it_an_objective(cli):
    arguments = "run", "breast_cancer", "arms={}", "grid={}", "prior={name: jensen_gap, reference: train}"
    cli(*arguments, "prior.strength=-0.5", "inference=map", "--out=out")
    assert jg.load_run("out").results.kind.item() == "objective"
    assert "not a prior" in cli(*arguments, "prior.strength=-0.5", "inference=nuts", status=2).err


def learn(loss, theta, train, validation, rate):
    tuner = jg.LearnedWeights(loss)

    def step(_, carry):
        theta, weights = carry
        theta = jax.tree.map(lambda a, b: a - rate * b, theta, jax.grad(tuner.objective)(theta, train, weights))
        return theta, tuner.update(weights, theta, train, validation)

    return jax.lax.fori_loop(0, 1500, step, (theta, tuner.init(theta)))


def test_decay_is_learned_by_layer():
    rng = np.random.default_rng(0)
    rows = lambda n: (x := rng.normal(size=(n, 22)), 2 * x[:, 0] - x[:, 1] + rng.normal(0, 0.5, n))
    loss = lambda theta, rows: (rows[0] @ jnp.concatenate([theta["signal"], theta["noise"]]) - rows[1]) ** 2 / 2
    _, weights = learn(loss, {"signal": jnp.zeros(2), "noise": jnp.zeros(20)}, rows(40), rows(1000), 0.1)
    assert weights.decay["noise"] > 10 * weights.decay["signal"]


def test_wrong_labels_turn_the_gaps_weight_negative():
    clean = np.random.default_rng(0).normal(size=400)
    spoiled = np.where(np.arange(400) < 100, 5.0, clean)
    theta, weights = learn(lambda theta, y: (theta - y) ** 2 / 2, jnp.array(1.0), spoiled, clean, 0.1)
    assert weights.gap < -0.7
    assert abs(theta) < 0.3 < spoiled.mean()
