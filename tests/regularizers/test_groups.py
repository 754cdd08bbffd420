import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from problems import approx, logistic_loss, logistic_rows
from scipy import special

import jgprior as jg

rng = np.random.default_rng(0)
SHARES, MEANS = np.array([0.5, 0.25, 0.12, 0.07, 0.04, 0.02]), np.array([0.3, 0.5, 0.4, 0.9, 1.1, 1.4])
IDS = rng.choice(6, 3000, p=SHARES)
LOSSES = (MEANS[IDS] * rng.exponential(size=3000)).astype(np.float32)


def exact(losses, ids, lam, weights=None):
    """J over the groups' means, and its gradient in each loss, in 60 digits."""
    with mpmath.workdps(60):
        weights, present = np.ones(len(ids)) if weights is None else weights, np.unique(ids)
        sums = [mpmath.fdot(np.float64(losses)[ids == k], np.float64(weights)[ids == k]) for k in present]
        sizes = np.array([np.float64(weights)[ids == k].sum() for k in present])
        means = [total / size for total, size in zip(sums, sizes, strict=True)]
        terms = [mpmath.exp(float(lam) * (sum(means) / len(means) - mean)) for mean in means]
        by_group = np.array([float(float(lam) * (mpmath.mpf(1) / len(terms) - term / sum(terms))) for term in terms])
        return float(mpmath.log(sum(terms) / len(terms))), (by_group / sizes)[np.searchsorted(present, ids)] * weights


def group_weights(lam, weight, means):
    return (1 + weight * lam) / len(means) - weight * lam * special.softmax(-lam * means)


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("grouped", [False, True])
def test_float32_agrees_with_mpmath_for_lam_of_either_sign(grouped, offset):
    losses, ids = (LOSSES + np.float32(offset), IDS) if grouped else (LOSSES[:50] + np.float32(offset), np.arange(50))
    both = jax.jit(jax.value_and_grad(lambda losses, lam: jg.jensen_gap(losses, lam, ids if grouped else None)))
    for lam in np.float32(np.outer([-1, 1], [1e-4, 0.1, 3, 100, 1e4])).ravel():
        (value, gradient), wanted = both(losses, lam), exact(losses, ids, lam)
        assert value == approx(wanted[0], rel=1e-5, abs=0)
        np.testing.assert_allclose(gradient, wanted[1], atol=2e-5 * np.abs(wanted[1]).max())


def test_a_large_negative_lam_gives_the_worst_group_and_the_variance_is_that_of_the_means():
    means = np.bincount(IDS, LOSSES) / np.bincount(IDS)
    assert means.mean() + jg.jensen_gap(LOSSES, -1e4, IDS) / 1e4 == approx(means.max(), abs=1e-3)
    assert jg.loss_variance(LOSSES, groups=IDS) == approx(means.var(), rel=1e-5)


@pytest.mark.parametrize("num_groups", [None, 80, 10_000])
def test_masks_weights_and_empty_groups(num_groups):
    weights, real = rng.random(3000).astype(np.float32), (IDS != 2) & (np.arange(3000) % 7 > 0)
    gap = lambda losses, ids: jg.jensen_gap(losses, -2.0, ids, num_groups, weights=weights, where=real)
    arguments, wanted = (
        (np.where(real, LOSSES, np.nan), np.where(real, 10 * IDS, -1)),
        exact(LOSSES[real], IDS[real], -2, weights[real]),
    )
    value, gradient = jax.jit(jax.value_and_grad(gap))(*arguments)
    assert value == approx(wanted[0], rel=1e-5) == gap(*arguments)
    np.testing.assert_allclose(gradient[real], wanted[1], atol=1e-7)
    assert not gradient[~real].any()


@pytest.mark.long
def test_a_prior_is_tilted_across_groups_for_many_thetas_and_on_minibatches():
    rows, ids, thetas = logistic_rows(0, 90), np.arange(90) % 3 * 5, jnp.array([[1.0, -1.0], [0.3, 2.0]])
    gap, variance = (
        jg.JensenGap(logistic_loss, rows, -3.0, groups=ids),
        jg.LossVariance(logistic_loss, rows, groups=ids),
    )
    losses = np.array([logistic_loss(theta, rows) for theta in thetas])
    np.testing.assert_allclose(jax.vmap(gap)(thetas), [exact(each, ids, -3)[0] for each in losses], rtol=1e-4)
    np.testing.assert_allclose(jax.vmap(variance)(thetas), losses.reshape(2, 30, 3).mean(1).var(1), rtol=1e-4)
    np.testing.assert_allclose(jg.jensen_gap(losses, -3.0, ids), jax.vmap(gap)(thetas), rtol=1e-4)
    posterior = jg.Posterior(logistic_loss, jg.priors.Tilted(jg.priors.Normal(jnp.zeros(2), 1.0), gap, 90), rows)
    np.testing.assert_allclose(
        *(jg.fit_map(posterior, thetas[0], batch_size=size).theta for size in (None, 30)), atol=0.05
    )
    with pytest.raises(jg.InputError, match="RunningGap"):
        gap.minibatch(thetas[0], 0.0, rows)
    with pytest.raises(jg.InputError, match="reference"):
        jg.bounds.high_probability_bound(jax.random.key(0), posterior)


@pytest.mark.parametrize(
    ("ids", "message"), [([0, 1, 3], "has the id 3"), ([0, -1, 1], "has the id -1"), ([1, 1, 1], "single group")]
)
def test_bad_groups_are_an_error_or_nan(ids, message):
    gap = lambda losses, ids: jg.jensen_gap(losses, groups=ids, num_groups=3)
    with pytest.raises(jg.InputError, match=message):
        gap(jnp.arange(3.0), ids)
    value, gradient = jax.jit(jax.value_and_grad(gap))(jnp.arange(3.0), jnp.array(ids))
    assert np.isnan(value)
    assert np.isnan(gradient).any()


def test_other_mistakes_are_named(key):
    rows, base = logistic_rows(0, 9), jg.priors.Normal(jnp.zeros(2), 1.0)
    penalty = jg.RunningGap(num_groups=2)
    mistakes = {
        r"losses\[:, 0\]": lambda: jg.jensen_gap(LOSSES[:, None]),
        "whole numbers": lambda: jg.loss_variance(LOSSES, groups=1.0 * IDS),
        "both, or neither": lambda: penalty(LOSSES, penalty.init()),
        "has the id 2": lambda: penalty(LOSSES[:3], penalty.init(), groups=[0, 1, 2]),
        "another penalty's": lambda: penalty.update(jg.RunningGap().init()),
        "Flip one": lambda: jg.RunningGap(-1.0, -0.5),
        "`lam` must be finite and at least 0": lambda: jg.Posterior.with_jensen_gap(
            logistic_loss, base, rows, rows, -1
        ),
        "at least 0": lambda: jg.bounds.overfitting_term(key, base, jg.JensenGap(logistic_loss, rows, -1.0), 9),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(jg.InputError, match=message):
            mistake()
    assert np.isnan(jax.jit(lambda lam: jg.bounds.deviation_bound(logistic_loss, base.loc, rows, 9, lam).value)(-1.0))


@eqx.filter_jit
def one_step(penalty, state, losses, ids):
    """Each example's weight in the mean's gradient, over microbatches along the first axis."""

    def accumulate(state, microbatch):
        def total(losses):
            penalised, following = penalty(losses, state, groups=microbatch[1])
            return penalised.sum() / ids.size, following

        return jax.grad(total, has_aux=True)(microbatch[0])[::-1]

    state, weights = jax.lax.scan(accumulate, state, (losses, ids))
    return weights, *penalty.update(state)


@pytest.mark.parametrize(("lam", "weight"), [(1.0, 0.0), (-3.0, 1 / 3), (0.1, 50.0)])
def test_batches_of_32_give_each_group_its_full_batch_weight(lam, weight):
    penalty, rows = (
        jg.RunningGap(lam, weight, num_groups=6),
        np.random.default_rng(1).integers(3000, size=(16, 3000, 1, 32)),
    )
    step = lambda state, batch: one_step(penalty, state, *batch)[1::-1]
    # One run's mean has a Monte Carlo error of 0.03 in the rarest group.
    weights = jax.vmap(lambda *batches: jax.lax.scan(step, penalty.init(), batches)[1])(LOSSES[rows], IDS[rows])
    wanted = group_weights(lam, weight, np.bincount(IDS, LOSSES) / np.bincount(IDS))
    np.testing.assert_allclose(np.bincount(IDS[rows].ravel(), weights.ravel()) / (16 * 3000), wanted, atol=0.03)


def test_the_first_step_and_later_microbatches_have_the_full_batchs_gradient():
    penalty, means = jg.RunningGap(-2.0, 0.7, num_groups=8), np.bincount(IDS, LOSSES) / np.bincount(IDS)
    by_group = group_weights(-2, 0.7, means)
    first, state, _ = one_step(penalty, penalty.init(), LOSSES[None], IDS[None])
    later, _, monitor = one_step(penalty, state, LOSSES.reshape(100, 30), IDS.reshape(100, 30))
    for weights in first, later:
        np.testing.assert_allclose(weights.ravel(), (by_group / np.bincount(IDS))[IDS], rtol=1e-3)
    np.testing.assert_allclose(monitor.group_losses, np.r_[means, np.nan, np.nan], rtol=1e-5)
    np.testing.assert_allclose(monitor.group_weights, np.r_[by_group, 0, 0], atol=1e-5)
    assert monitor.value == approx(exact(LOSSES, IDS, -2)[0], rel=1e-4)
    assert monitor.negative_share == approx(np.mean(by_group[IDS] < 0), rel=1e-4)
    assert penalty(LOSSES, state, groups=IDS)[0].mean() == approx(means.mean() + 0.7 * monitor.value, rel=1e-4)


def test_devices_add_up_to_one_batch():
    whole, split = (jg.RunningVariance(3.0, 6, axis_name=name) for name in (None, "devices"))
    on_devices = jax.vmap(lambda *batch: one_step(split, split.init(), *batch), axis_name="devices")
    weights, states, _ = on_devices(LOSSES.reshape(4, 1, -1), IDS.reshape(4, 1, -1))
    wanted, state, _ = one_step(whole, whole.init(), LOSSES[None], IDS[None])
    np.testing.assert_allclose(weights.ravel() / 4, wanted.ravel(), rtol=1e-3, atol=1e-8)
    np.testing.assert_allclose(states.means, np.tile(state.means, (4, 1)), rtol=1e-5)
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ("devices",)), jax.sharding.PartitionSpec
    noting = lambda losses, ids: split.update(split(losses, split.init(), groups=ids)[1])[0].means
    means = jax.jit(jax.shard_map(noting, mesh=mesh, in_specs=spec("devices"), out_specs=spec()))(LOSSES, IDS)
    np.testing.assert_allclose(means, state.means, rtol=1e-5)


def test_an_id_out_of_range_spoils_its_step_and_is_not_learned():
    penalty = jg.RunningGap(num_groups=6)
    before = one_step(penalty, penalty.init(), LOSSES[None], IDS[None])[1]
    weights, after, monitor = one_step(penalty, before, LOSSES[None], IDS[None] + 1)
    assert np.isnan(monitor.value)
    assert np.isnan(weights).all()
    assert eqx.tree_equal(before, after)


@pytest.mark.parametrize("num_groups", [None, 6])
def test_the_weight_follows_a_schedule(num_groups):
    penalty = jg.RunningVariance(optax.piecewise_constant_schedule(1.0, {2: 100.0}), num_groups)
    state, used = penalty.init(), []
    for _ in range(4):
        state, monitor = jax.jit(penalty.update)(penalty(LOSSES, state, groups=num_groups and IDS)[1])
        used.append(float(monitor.weight))
    assert used == [1, 1, 100, 100]


def test_an_ungrouped_state_keeps_the_layout_that_users_stored():
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(jg.RunningGap().init())]
    seen = ["weight", "summary.value", "summary.auxiliary", "squared_gradient", "negative_share"]
    assert paths == [".auxiliary", ".spread", ".started", *(f".seen.{name}" for name in seen)]
