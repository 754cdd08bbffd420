"""Kalman's filter, and the evidence of groups with a process in time, against dense linear algebra."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats
from simulated import kernel

from jgprior import grouped
from jgprior.grouped.evidence.batching import Chunks
from jgprior.grouped.posterior.smoothing import krige
from jgprior.models import likelihoods
from jgprior.models.predictors import LINEAR
from jgprior.models.process import Process
from jgprior.models.table import Table
from jgprior.priors.populations import Population, stacked, taken

pytestmark = pytest.mark.usefixtures("x64")
AMPLITUDES, LENGTHS = np.array([0.5, 1.2]), np.array([0.7, 2.0])
PROCESS = Process(np.log(AMPLITUDES), np.log(LENGTHS))
MEAN, ROOT = np.array([0.3, -0.5, 0.2]), np.array([[0.6, 0], [0.1, 0.3], [0, 0.05]])


def table(sizes, seed=0):
    """In any order, with times that repeat or nearly do. The time is the second input."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    times = rng.uniform(0, 6, len(groups)).round(1) + 1e-9 * rng.integers(0, 2, len(groups))
    x = np.column_stack([rng.normal(size=len(groups)), times])
    return Table.of(x, rng.poisson(2, len(x)), rng.uniform(0.5, 2, len(x)), codes=groups)._replace(time=times)


def by_group(rows):
    for group in range(len(rows.sizes)):
        own = rows.take(rows.groups == group)
        yield own, np.column_stack([np.ones(len(own.y)), own.x]), kernel(own.x[:, 1], AMPLITUDES, LENGTHS)


def evidence(likelihood, rows, population):
    """As a fit computes it, with its gradient."""
    batch = stacked([population])
    (value,), gradient = Chunks(likelihood, LINEAR, rows, batch).totals(batch, 1)
    return value, taken(gradient, 0)


def public_evidence(likelihood, rows, population):
    design = np.column_stack([np.ones(rows.num_rows), rows.x])
    tiles = grouped.Rows.of(design, rows.y, rows.groups, column=rows.column, time=rows.time)
    return jax.jit(grouped.log_evidence)(likelihood, population, tiles)


@pytest.mark.parametrize("sizes", [[1, 5, 9, 12], [1, 2, 300, *[3] * 40]], ids=["side by side", "one series"])
def test_normal_evidence_is_the_dense_gaussians(sizes):
    rows, population = table(sizes), Population(MEAN, ROOT, {"log_scale": np.log(0.8)}, process=PROCESS)
    wanted = sum(
        stats.multivariate_normal(
            x @ MEAN, x @ ROOT @ ROOT.T @ x.T + 0.64 * (np.diag(own.column**2) + process_covariance)
        ).logpdf(own.y)
        for own, x, process_covariance in by_group(rows)
    )
    assert evidence(likelihoods.Normal(), rows, population)[0] == pytest.approx(wanted, abs=1e-7)
    assert public_evidence(likelihoods.Normal(), rows, population) == pytest.approx(wanted, abs=1e-7)


def dense_laplace(losses, hessian, base, covariance):
    """With each row's correction. `losses` takes outputs as [..., rows, outputs]."""
    root = np.linalg.cholesky(covariance + 1e-10 * np.eye(base.size))
    outputs = lambda u: base + (root @ u).reshape(base.shape)
    best = optimize.minimize(lambda u: losses(outputs(u)).sum() + u @ u / 2, np.zeros(base.size), tol=1e-10)
    mode, (count, size) = outputs(best.x), base.shape
    precision = np.eye(base.size) + root.T @ hessian(mode.ravel()) @ root
    by_row = lambda matrix: np.einsum("iaib->iab", matrix.reshape(count, size, count, size))
    normals = stats.norm.ppf(stats.qmc.Sobol(size, seed=0).random(2**14))
    moves = np.einsum("iab,sb->sia", np.linalg.cholesky(by_row(root @ np.linalg.solve(precision, root.T))), normals)
    gradients = np.stack([losses(mode + 1e-6 * unit) - losses(mode - 1e-6 * unit) for unit in np.eye(size)], -1) / 2e-6
    quadratic = np.sum(moves * (gradients + np.einsum("iab,sib->sia", by_row(hessian(mode.ravel())), moves) / 2), -1)
    correction = np.log(np.exp(losses(mode) + quadratic - losses(mode + moves)).mean(0)).sum()
    return -best.fun - np.linalg.slogdet(precision)[1] / 2 + correction


@pytest.mark.long
def test_the_evidence_of_counts_is_the_dense_laplace_approximation():
    rows, population = table([1, 5, 9, 12]), Population(MEAN, ROOT, {}, process=PROCESS)
    wanted = sum(
        dense_laplace(
            lambda outputs, own=own: -stats.poisson.logpmf(own.y, own.column * np.exp(outputs[..., 0])),
            lambda outputs, own=own: np.diag(own.column * np.exp(outputs)),
            (x @ MEAN)[:, None],
            x @ ROOT @ ROOT.T @ x.T + process_covariance,
        )
        for own, x, process_covariance in by_group(rows)
    )
    assert evidence(likelihoods.Poisson(), rows, population)[0] == pytest.approx(wanted, abs=2e-3)
    assert public_evidence(likelihoods.Poisson(), rows, population) == pytest.approx(wanted, abs=2e-3)


@pytest.mark.long
def test_rows_that_are_independent_have_their_true_evidence_even_under_a_huge_process():
    """Laplace's approximation alone would take the zeros for certain."""
    rows = table([1, 5, 9, 12])
    rows, mean = (
        rows._replace(y=rows.y % 2 * (rows.x[:, 0] > 1), time=rows.time + np.arange(27)),
        np.array([-4.0, 0, 0]),
    )
    process = PROCESS._replace(log_amplitudes=np.log([2.5, 1e-6]), log_lengths=np.log([1e-4, 1.0]))
    population, outputs = (
        Population(mean, 0 * ROOT, {}, process=process),
        stats.norm(-4, 2.5).ppf(np.c_[0.5:20_000] / 20_000),
    )
    wanted = np.log(stats.poisson.pmf(rows.y, rows.column * np.exp(outputs)).mean(0)).sum()
    assert evidence(likelihoods.Poisson(), rows, population)[0] == pytest.approx(wanted, abs=0.05)


@pytest.mark.long
def test_each_of_three_classes_has_a_process():
    rows, rng = table([4, 7]), np.random.default_rng(1)
    rows, mean, root = rows._replace(y=rows.y % 3), rng.normal(0, 0.3, (3, 3)), rng.normal(0, 0.3, (3, 3, 2))
    wanted, chances = 0, lambda outputs: special.softmax(outputs.reshape(-1, 3), axis=1)
    for own, x, process_covariance in by_group(rows):
        count, loadings = len(x), np.tensordot(x, root, 1).reshape(-1, 2)
        loss = lambda outputs, y=own.y: -special.log_softmax(outputs, -1)[..., np.arange(len(y)), y.astype(int)]
        hessian = lambda outputs, blocks=np.kron(np.eye(count), np.ones((3, 3))): (  # noqa: B008
            np.diag(p := chances(outputs).ravel()) - blocks * np.outer(p, p)
        )
        wanted += dense_laplace(loss, hessian, x @ mean, loadings @ loadings.T + np.kron(process_covariance, np.eye(3)))
    population = Population(mean, root, {}, process=PROCESS)
    value = evidence(likelihoods.named("classes", 3), rows, population)[0]
    assert value == pytest.approx(wanted, abs=0.05)  # the error of 12 nodes, in a correction of 0.29


@pytest.mark.long
@pytest.mark.parametrize("name", ["normal", "negative_binomial", "student_t"])
def test_gradients_are_the_finite_differences(name):
    likelihood, rng = likelihoods.named(name), np.random.default_rng(2)
    population = Population(MEAN, ROOT, {key: np.array(-0.7) for key in likelihood.parameters()}, process=PROCESS)
    of = lambda population: evidence(likelihood, table([1, 5, 9, 12]), population)
    step = jax.tree.map(lambda leaf: 1e-4 * rng.normal(size=np.shape(leaf)), population)
    above, below = (of(jax.tree.map(lambda a, b, s=sign: a + s * b, population, step))[0] for sign in (1, -1))
    change = sum(jax.tree.leaves(jax.tree.map(lambda gradient, each: np.sum(gradient * each), of(population)[1], step)))
    assert change == pytest.approx((above - below) / 2, rel=2e-3)


def test_new_rows_are_conditioned_as_a_dense_gaussian_is():
    seen, new = table([6, 40, 1]), table([9, 9, 9, 9], seed=1)
    population = Population(MEAN, ROOT, {"log_scale": 0.0}, process=PROCESS)
    kriging = krige(likelihoods.Normal(), population, LINEAR.prepare(seen), LINEAR.prepare(new))
    for group in range(4):  # the last has no rows
        old, asked = seen.groups == group, new.groups == group
        joint, count = kernel(np.r_[seen.x[old, 1], new.x[asked, 1]], AMPLITUDES, LENGTHS), old.sum()
        smoother = joint[count:, :count] @ np.linalg.inv(joint[:count, :count] + np.diag(seen.column[old] ** 2))
        np.testing.assert_allclose(kriging.offset[asked, 0], smoother @ seen.y[old], atol=1e-9)
        np.testing.assert_allclose(kriging.design[asked, 0, 1:], smoother @ seen.x[old], atol=1e-9)
        variances = np.diag(joint[count:, count:] - smoother @ joint[:count, count:])
        np.testing.assert_allclose(kriging.variance[asked], variances, atol=1e-9)


def test_the_process_under_counts_has_the_posteriors_mean_and_not_its_mode():
    seen, rng = table([8]), np.random.default_rng(0)
    seen = seen._replace(y=np.array([0.0, 0, 1, 0, 2, 0, 0, 1]))
    population = Population(0 * MEAN, 0 * ROOT, {}, process=PROCESS)
    kriging = krige(likelihoods.Poisson(), population, LINEAR.prepare(seen), LINEAR.prepare(seen))
    draws = rng.multivariate_normal(np.zeros(8), kernel(seen.x[:, 1], AMPLITUDES, LENGTHS), 400_000, method="eigh")
    weights = special.softmax(stats.poisson.logpmf(seen.y, seen.column * np.exp(draws)).sum(1))
    mean = weights @ draws
    np.testing.assert_allclose(kriging.offset[:, 0], mean, atol=0.03)  # the mode is off by 0.1 to 0.2
    np.testing.assert_allclose(kriging.variance, weights @ (draws - mean) ** 2, rtol=0.12)
