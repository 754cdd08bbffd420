"""Token models: the example is the sequence, and padding counts for nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import jgprior as jg

RNG = np.random.default_rng(0)
TABLE = (3 * np.eye(5, k=1) + RNG.normal(size=(5, 5))).astype(np.float32)
MODEL = jg.models.wrap(lambda table, tokens: table[tokens], jnp.asarray(TABLE))


def sequences(count, table=TABLE):
    rng = np.random.default_rng(count)
    x, real = rng.integers(5, size=(count, 6)), np.arange(6) < rng.integers(1, 7, (count, 1))
    return x, np.where(real, (table[x] + rng.gumbel(size=(count, 6, 5))).argmax(-1), -100), real


def token_losses(table, x, y, real):
    return -np.take_along_axis(special.log_softmax(table[x], -1), (y * real)[..., None], -1)[..., 0] * real


def test_losses_are_of_sequences_and_errors_of_real_tokens():
    (x, y, real), tables = sequences(40), np.stack([TABLE, TABLE.T])
    losses = np.array([token_losses(table, x, y, real).sum(1) for table in tables])
    np.testing.assert_allclose(MODEL.loss(TABLE, (x, y, real)), losses[0], rtol=1e-5)
    np.testing.assert_allclose(
        MODEL.loss(TABLE, (x, y * real)), token_losses(TABLE, x, y * real, y < 9).sum(1), rtol=1e-5
    )
    found, chances = jg.evaluate(MODEL, jnp.asarray(tables), (x, y, real)), special.softmax(tables[:, x], -1).mean(0)
    assert found.loss == pytest.approx(-np.log(np.exp(-losses).mean(0)).mean(), rel=1e-5)
    assert found.error == pytest.approx(np.mean((chances.argmax(-1) != y)[real]))
    np.testing.assert_allclose(jg.predict(MODEL, jnp.asarray(tables), x).probabilities, chances, atol=1e-6)


def test_padding_is_named_if_it_has_no_mask():
    x, y, real = sequences(8)
    with pytest.raises(jg.InputError, match=r"-100 at position \d. Mark padding"):
        MODEL.loss(TABLE, (x, y))
    with pytest.raises(jg.InputError, match=r"the mask \(8,\)"):
        MODEL.loss(TABLE, (x, y, real[:, 0]))


def test_a_teacher_labels_tokens_and_keeps_their_mask(key):
    x, _, real = sequences(3000)
    reference = jg.models.teacher_reference(key, MODEL, jnp.asarray(TABLE)[None], x, mask=real)
    np.testing.assert_allclose(np.bincount(reference[1][x == 0]) / np.sum(x == 0), special.softmax(TABLE[0]), atol=0.03)
    wanted = jg.jensen_gap(token_losses(TABLE, *map(np.asarray, reference)).sum(1))
    assert jg.JensenGap(MODEL.loss, reference)(jnp.asarray(TABLE)) == pytest.approx(float(wanted), rel=1e-4)


def test_a_certificate_counts_sequences_and_bounds_their_share_of_wrong_tokens():
    x, y, real = sequences(200)
    certificate = jg.certify_hold_out(MODEL, jnp.asarray(TABLE), (x, y, real))
    risk = np.mean((TABLE[x].argmax(-1) != y).mean(1, where=real))
    excess = lambda p: special.rel_entr([risk, 1 - risk], [p, 1 - p]).sum() - np.log(20) / 200
    assert certificate.m == 200 and "wrong tokens in a sequence" in str(certificate)
    assert certificate.risk_bound == pytest.approx(optimize.brentq(excess, risk, 0.999), abs=1e-4)


@pytest.mark.long
def test_fine_tuning_and_pac_bayes_take_sequences(key):
    moved = TABLE + 4 * np.eye(5, dtype=np.float32)[[0]].T * np.eye(5)[0]
    few, test = sequences(30, moved), sequences(2000, moved)
    tuned = jg.fine_tune(key, MODEL, few, sequences(100), learning_rate=0.03)
    loss = lambda thetas: jg.evaluate(MODEL, jnp.asarray(thetas), test).loss
    assert tuned.source_helps and loss(tuned.thetas) < (loss(TABLE[None]) + loss(moved[None])) / 2
    padded = tuple(np.pad(leaf, ((0, 400), (0, 0))) for leaf in sequences(600, moved))
    certificate = jg.certify(key, MODEL, padded, num_draws=2000)
    assert np.mean((moved[test[0]].argmax(-1) != test[1]).mean(1, where=test[2])) < certificate.risk_bound < 0.6


def test_what_sets_a_cut_off_multiplies_at_full_precision():
    x, y, theta = jnp.ones((4, 2)), jnp.array([0, 1, 0, 1]), jg.models.Logistic(2).init()
    base, thetas = jg.priors.Normal(theta, 1.0), jax.tree.map(lambda leaf: leaf[None], theta)
    for function in (
        lambda x: jg.priors.cov_yx(base, (x, y), 1.0).root,
        lambda x: jg.priors.g_prior(base, x, 1.0).root,
        lambda x: jg.evaluate(jg.models.Logistic(2), thetas, (x, y)),
    ):
        products = [line for line in jax.jit(function).lower(x).as_text().splitlines() if "dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)


def test_sequences_that_are_all_padding_are_not_certified():
    rows = sequences(300)
    padded = tuple(np.pad(leaf, ((0, 212), (0, 0))) for leaf in rows)
    for groups in (None, np.arange(512) // 4):
        wanted = jg.certify_hold_out(MODEL, jnp.asarray(TABLE), rows, groups=None if groups is None else groups[:300])
        certificate = jg.certify_hold_out(MODEL, jnp.asarray(TABLE), padded, groups=groups)
        assert (certificate.m, certificate.risk_bound) == (wanted.m, wanted.risk_bound)
    with pytest.raises(jg.InputError, match="no token as real"):
        jg.certify_hold_out(MODEL, jnp.asarray(TABLE), tuple(leaf[300:] for leaf in padded))


@pytest.mark.parametrize("padding", [-1e9, -np.inf, 0.5])
def test_a_mask_is_of_booleans_or_of_zeros_and_ones(key, padding):
    x, y, real = sequences(40)
    np.testing.assert_equal(*(np.asarray(MODEL.loss(TABLE, (x, y, mask))) for mask in (real, 1.0 * real)))
    rows = x, y * real, np.where(real, 0, padding)
    calls = [
        lambda: jg.certify_hold_out(MODEL, jnp.asarray(TABLE), rows),
        lambda: jg.certify(key, MODEL, rows),
        lambda: jg.jensen_gap(jnp.ones(x.shape), where=rows[2]),
    ]
    for call in calls:
        with pytest.raises(jg.InputError, match="must hold booleans, or 0 and 1"):
            call()
