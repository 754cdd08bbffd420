"""The sparse algebra of nested and crossed factors, against dense matrices and differences."""

import jax
import numpy as np
import pytest
from scipy import stats

from jgprior import InputError
from jgprior.grouped.evidence.crossed import Crossed
from jgprior.grouped.structure import sparse
from jgprior.models import likelihoods
from jgprior.models.table import Table
from jgprior.priors.populations import Population

pytestmark = pytest.mark.usefixtures("x64")
BLOCKS = 2, 1, 2


def codes_of(design, rng, count=240):
    first = rng.permutation(np.arange(count) % 30)
    others = {
        "crossed": [np.arange(count) % 7, np.arange(count) % 4],
        "nested": [first // 3, np.minimum(first // 6, 3)],
        "wide": [np.arange(count) % 100, np.arange(count) % 40],  # past the size that is inverted in batches
    }
    return np.column_stack([first, *others[design]])


def dense_loadings(crossed, root):
    """[rows, all the effects], for one output."""
    design = np.column_stack([np.ones(crossed.table.num_rows), crossed.table.x])
    dense = np.zeros((len(design), crossed.pattern.size))
    np.put_along_axis(dense, crossed.pattern.indices.T, design @ root, axis=1)
    return design, dense


@pytest.mark.parametrize("design", ["crossed", "nested", "wide"])
def test_normal_evidence_and_covariances_are_the_dense_ones(design):
    rng = np.random.default_rng(0)
    codes = codes_of(design, rng)
    table = Table.of(rng.normal(size=(len(codes), 2)), rng.normal(size=len(codes)), codes=codes)
    crossed = Crossed(likelihoods.Normal(), table, BLOCKS)
    batch = Population(rng.normal(size=(2, 3)), rng.normal(size=(2, 3, 5)), {"log_scale": np.array([-0.5, 0.3])})
    mode = crossed.mode(batch)
    # Groups in any combination, which no row need have, and unseen ones.
    indices = crossed.pattern.indices_of(rng.integers(-1, codes.max(0) + 1, (50, 3)))
    for index, noise in enumerate(np.exp(batch.own["log_scale"])):
        x, loadings = dense_loadings(crossed, batch.root[index])
        marginal = stats.multivariate_normal(x @ batch.mean[index], loadings @ loadings.T + noise**2 * np.eye(len(x)))
        assert mode.log_evidence[index] == pytest.approx(marginal.logpdf(table.y), abs=1e-7)
        inverse = np.linalg.inv(np.eye(crossed.pattern.size) + loadings.T @ loadings / noise**2)
        is_seen = (indices >= 0)[:, None] & (indices >= 0)
        wanted = np.where(is_seen, inverse[indices[:, None], indices], np.eye(5)[..., None])
        np.testing.assert_allclose(mode.factor.covariances(indices)[index], wanted, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "num_classes"), [("normal", None), ("negative_binomial", None), ("ordinal", 4), ("classes", 3)]
)
def test_the_gradient_matches_differences(name, num_classes):
    rng, likelihood = np.random.default_rng(1), likelihoods.named(name, num_classes)
    codes, shape = codes_of("crossed", rng), likelihood.output_shape
    table = Table.of(rng.normal(size=(240, 1)), rng.integers(3, size=240), codes=codes, weights=rng.uniform(1, 2, 240))
    crossed = Crossed(likelihood, table, BLOCKS)
    like = Population(np.zeros((2, *shape)), np.zeros((2, *shape, 5)), likelihood.parameters())
    point, direction = (jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape), like) for _ in range(2))
    batch = jax.tree.map(lambda at, step: at + np.multiply.outer([0, 1e-3, -1e-3], step), point, direction)
    log_evidence, gradient = crossed.totals(batch)
    derivative = sum(jax.tree.leaves(jax.tree.map(lambda each, step: np.sum(each[0] * step), gradient, direction)))
    assert derivative == pytest.approx((log_evidence[1] - log_evidence[2]) / 2e-3, rel=1e-3)


def test_the_limit_is_on_linked_effects_so_nested_factors_may_be_large():
    rows = np.arange(4 * (sparse.MAX_LINKED + 1))
    assert sparse.Pattern(np.column_stack([rows // 2, rows // 4]), (1, 1)).width == 1
    with pytest.raises(InputError, match="link 4,001 effects together, and the limit is 4,000"):
        sparse.Pattern(np.column_stack([rows // 2, rows % (sparse.MAX_LINKED + 1)]), (1, 1))
