"""Columns, labels, keywords and threads as people really have them."""

import decimal
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import threadpoolctl
from simulated import FAMILIES, patients

import jgprior as jg
from jgprior import estimators
from jgprior.data import spellings
from jgprior.estimators.diagnostics.units import other_units
from jgprior.estimators.fits import blas

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
NORMAL = FAMILIES["normal"]


def as_decimals(values, dtype):
    return pd.Series([None if np.isnan(value) else decimal.Decimal(f"{value:.2f}") for value in values], dtype=dtype)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [pd.ArrowDtype(pa.decimal128(9, 2)), object])
def test_decimals_are_numbers(dtype):
    x, y, _ = NORMAL.groups(np.random.default_rng(0), 30, 8)
    x = x[["age", "site"]]
    x, y = x.assign(age=x.age.round(2).where(x.index != 3)), y.round(2)
    tables = (x, y), (x.assign(age=as_decimals(x.age, dtype)), as_decimals(y, dtype))
    for fit in (estimators.Regressor().fit, lambda x, y: estimators.learn_prior(x, y, "site", np.int64(5), np.False_)):
        pd.testing.assert_frame_equal(*(fit(*table).summary() for table in tables), atol=1e-6)


@pytest.mark.parametrize(
    ("counts", "wanted"),
    [
        ({"north": 40, "North": 30}, [("North", "north")]),
        ({"St. Mary": 40, "St Mary": 1, "stmary.": 2}, [("stmary.", "St. Mary"), ("St Mary", "St. Mary")]),
        ({"A1": 40, "a 1": 1, "7": 9, "7.": 1}, [("a 1", "A1"), ("7.", "7")]),
        ({"1.1": 40, "11": 1, "1 1": 1, "a": 20, "A": 20, "xYz": 2, "xyz": 2}, []),
    ],
)
def test_labels_that_look_alike(counts, wanted):
    assert spellings.look_alikes(counts) == wanted


def test_a_misspelt_group_is_warned_of_and_not_said_to_be_merged(cli):
    x, y, _ = NORMAL.table(np.random.default_rng(0), 24)
    x["site"] = ["North"] + ["north"] * 11 + ["south"] * 12
    x.assign(y=y).to_csv("t.csv", index=False)
    with pytest.warns(jg.FitWarning, match=r"'North' \(1 rows\) and 'north' \(11\)"):
        estimators.Regressor().fit(x, y, groups="site")
    printed = " ".join("".join(cli("fit", "t.csv", "--target=y", "--group=site", "--out=out")).split())
    assert "kept apart" in printed
    assert "read 'North' as" not in printed


def sites(change=lambda x, y: (x, y), count=4, n=60, seed=0):
    """The last site's table is changed."""
    rng = np.random.default_rng(seed)
    tables = [NORMAL.table(rng, n, rng.normal(20, 2))[:2] for _ in range(count)]
    return [estimators.Regressor().fit(*table) for table in (*tables[:-1], change(*tables[-1]))]


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda x, y: (x.assign(age=12 * x.age), y), "column 'age'"),
        (lambda x, y: (x.assign(age=x.age / 2.54), y), "column 'age'"),
        (lambda x, y: (x, y / 1000), "target 'y'"),
    ],
)
def test_a_site_in_other_units_is_named(change, name):
    with pytest.warns(jg.FitWarning) as caught:
        estimators.learn_prior(sites(change))
    assert any(f"The {name} runs from" in (line := str(each.message)) and "model 4, but" in line for each in caught)


def test_sites_that_merely_differ_are_not():
    older = lambda x, y: (x.assign(age=x.age + 30), y + 15)
    for seed in range(5):
        assert list(other_units([site.fitted_ for site in sites(older, 6, 12, seed)])) == []


@pytest.mark.long
def test_keywords_with_no_effect_are_named():
    fitted = sites()
    estimators.learn_prior(fitted, likelihood="normal", flexible=False)
    with pytest.warns(jg.FitWarning, match="`flexible`, `likelihood` have no effect"):
        estimators.learn_prior(fitted, likelihood="poisson", flexible=True)
    with pytest.raises(jg.InputError, match="`flexible` must be"):
        estimators.learn_prior(fitted, flexible="yes")
    with pytest.warns(jg.FitWarning, match="`lam` has no effect"):
        estimators.Classifier(certify="hold_out", lam=0.5).fit(*patients(0, 120))
    with pytest.warns(jg.FitWarning, match="`delta` has no effect"):
        estimators.Classifier(delta=0.01).fit(*patients(0, 120))


def test_flags_with_no_effect_on_fitted_sites_are_named(cli):
    for index, site in enumerate(sites()):
        site.save(f"{index}.npz")
    flags = "--target=y", "--flexible", "--likelihood=student_t", "--group=site"
    printed = " ".join("".join(cli("learn-prior", "0.npz", "1.npz", "2.npz", "--out=p.npz", *flags)).split())
    assert "`flexible`, `likelihood`, `group` have no effect" in printed


def test_fits_that_overlap_give_the_blas_its_threads_back():
    counts = lambda: {pool["num_threads"] for pool in blas._thread_pools().select(user_api="blas").info()}
    has_entered, may_leave = threading.Event(), threading.Event()

    def second_fit():
        with blas.one_thread():
            has_entered.set()
            may_leave.wait()

    with threadpoolctl.threadpool_limits(2, "blas"):
        with blas.one_thread():
            (thread := threading.Thread(target=second_fit)).start()
            has_entered.wait()
            while_inside = counts()
        may_leave.set()
        thread.join()
        assert (while_inside, counts()) == ({1}, {2})
