import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import approx, as_stream, logistic_loss, logistic_rows, squared_loss

import jgprior as jg

ROWS, THETA = logistic_rows(0, 100), jnp.array([0.7, -1.2])
MAKERS = {
    "gap": lambda rows, **keywords: jg.JensenGap(logistic_loss, rows, 1.5, **keywords),
    "variance": lambda rows, **keywords: jg.LossVariance(logistic_loss, rows, **keywords),
    "input gradient": lambda rows, **keywords: jg.InputGradient(logistic_loss, rows, **keywords),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
class TestEveryRegularizer:
    @pytest.mark.parametrize("weights", [None, np.array([1.0, 0, 2, 5])])
    def test_minibatches_are_unbiased_over_every_pair_of_rows(self, make, weights):
        rows = logistic_rows(1, 4)
        regularizer = make(rows, weights=weights)

        def estimate(pair):
            batch, share = jax.tree.map(lambda leaf: jnp.asarray(leaf)[pair], (rows, weights))
            form = lambda theta, c: regularizer.minibatch(theta, c, batch, weights=share)
            return jax.value_and_grad(form, (0, 1))(THETA, regularizer.auxiliary(THETA))

        values, (gradients, slopes) = jax.jit(jax.vmap(estimate))(
            jnp.array(list(itertools.product(range(4), repeat=2)))
        )
        value, gradient = jax.jit(jax.value_and_grad(regularizer))(THETA)
        np.testing.assert_allclose([values.mean(), *gradients.mean(0), slopes.mean()], [value, *gradient, 0], atol=2e-6)

    def test_a_stream_equals_the_whole(self, make):
        streamed, whole = make(as_stream(ROWS)), make(ROWS)
        assert streamed(THETA) == approx(jax.jit(whole)(THETA), rel=1e-5)
        assert streamed.auxiliary(THETA) == approx(whole.auxiliary(THETA), rel=1e-5)

    def test_masked_rows_may_hold_nan(self, make):
        kept = np.arange(100) >= 10
        masked = make((np.where(kept[:, None], ROWS[0], np.nan), ROWS[1]), where=kept)
        gradient = jax.jit(lambda regularizer: jax.grad(regularizer)(THETA))
        np.testing.assert_allclose(gradient(masked), gradient(make((ROWS[0][kept], ROWS[1][kept]))), rtol=1e-4)


def test_input_gradient_of_a_linear_model():
    covariance = np.array([[2.0, 0.5], [0.5, 1.0]])
    penalty = jg.InputGradient(
        lambda theta, batch: squared_loss(theta, (batch["x"], batch["y"])),
        {"x": ROWS[0], "y": ROWS[1]},
        inputs=lambda batch: batch["x"],
        covariance=covariance,
    )
    assert penalty(THETA) == approx(np.mean((ROWS[1] - ROWS[0] @ THETA) ** 2) * (THETA @ covariance @ THETA), rel=1e-5)


def test_a_loss_of_the_wrong_shape_is_refused():
    with pytest.raises(jg.InputError, match=r"one loss per row.*\(100, 100\)"):
        jg.JensenGap(squared_loss, (ROWS[0], ROWS[1][:, None]), 1.0)(THETA)


def test_streams_refuse_generators_and_a_wrong_count():
    with pytest.raises(jg.InputError, match="generator"):
        jg.Stream(iter([ROWS]), 100)
    with pytest.raises(jg.InputError, match="held 100 rows"):
        jg.JensenGap(logistic_loss, jg.Stream([ROWS], 99))(THETA)


def test_sweeping_lam_compiles_once():
    traces = []
    call = eqx.filter_jit(lambda gap: traces.append(1) or gap(THETA))
    assert call(jg.JensenGap(logistic_loss, ROWS, 1)) > call(jg.JensenGap(logistic_loss, ROWS, 0.5))
    assert len(traces) == 1


class TestMapSamples:
    thetas = jnp.asarray(np.random.default_rng(0).normal(size=(7, 2)))

    @pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.hessian, lambda f: jax.grad(jax.jit(f), 1)])
    def test_agrees_with_vmap(self, transform):
        def total(mapper, thetas, lam):
            return jnp.sin(mapper(jg.JensenGap(logistic_loss, ROWS, lam), thetas)).sum()

        chunked = transform(lambda *a: total(lambda f, t: jg.map_samples(f, t, chunk_size=3), *a))
        plain = transform(lambda *a: total(lambda f, t: jax.vmap(f)(t), *a))
        np.testing.assert_allclose(jax.jit(chunked)(self.thetas, 0.5), jax.jit(plain)(self.thetas, 0.5), atol=1e-6)

    def test_other_leaves_pass_through(self):
        thetas = {"w": self.thetas, "activation": jnp.tanh, "index": jnp.array([1, 1, 0])}
        found = jg.map_samples(lambda theta: theta["activation"](theta["w"][theta["index"]]).sum(), thetas)
        np.testing.assert_allclose(found, np.tanh(self.thetas) @ np.array([1, 2]), atol=1e-6)

    def test_memory_under_grad_does_not_grow_with_the_samples(self):
        gap = jg.JensenGap(logistic_loss, logistic_rows(0, 5000))
        gradient = jax.jit(jax.grad(lambda thetas: jg.map_samples(gap, thetas).sum()))
        memory = lambda count: gradient.lower(jnp.ones((count, 2))).compile().memory_analysis().temp_size_in_bytes
        assert memory(2048) < 1.1 * memory(256)
