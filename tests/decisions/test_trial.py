"""Two-arm trials, beside enumerations with conjugate posteriors, closed forms and simulated trials."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from simulated import printed_table

import jgprior as jg
from jgprior.decisions import TwoArmTrial
from jgprior.estimators import Regressor, learn_prior
from jgprior.estimators.results.worth import elir

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
LEVELS = (np.arange(4000) + 0.5) / 4000
PLACEBO = pd.DataFrame({"n": [107, 44, 51, 39, 139, 20, 78, 35], "events": [23, 12, 19, 9, 39, 6, 9, 10]})


@pytest.fixture(scope="module")
def placebo():
    return learn_prior(PLACEBO[["n"]], PLACEBO.events, trials="n", center_scale=2, spread_scale=1)


@pytest.fixture(scope="module")
def crohn():
    errors = pd.DataFrame({"se": 88 / np.sqrt([74, 166, 328, 20, 25, 58])})
    return learn_prior(errors, [-51.0, -49, -36, -47, -90, -54], stderr="se", center_scale=88, spread_scale=44)


def enumerated(posteriors, results, threshold, margin, sign):
    """Each arm's posteriors have an axis for its counts, and its results' chances have one for the true values too."""
    (control, treated), (of_control, of_treated) = posteriors, results
    above = np.array([treated.sf(row + sign * margin).mean(1) for row in control.ppf(LEVELS)])
    return np.einsum("vi,ij,vj->v", of_control, (above if sign > 0 else 1 - above) > threshold, of_treated)


@pytest.mark.parametrize(
    ("shapes", "sizes", "threshold", "margin", "better"),
    [
        ((11, 32, 1, 1), (6, 24), 0.95, 0, "higher"),
        ((0.5, 0.5, 2, 3), (20, 15), 0.9, 0.1, "lower"),
        ((40, 90, 0.01, 0.01), (0, 30), 0.975, -0.05, "higher"),
    ],
)
def test_binomial_success_is_that_of_beta_posteriors(shapes, sizes, threshold, margin, better):
    rates, counts = (
        np.array([[0.25, 0.25], [0.3, 0.6], [0.7, 0.3], [0, 1], [0.5, 0.5]]).T,
        [np.arange(n + 1) for n in sizes],
    )
    priors = np.reshape(shapes, (2, 2))
    posteriors = [
        stats.beta(a + k[:, None], b + n - k[:, None]) for (a, b), n, k in zip(priors, sizes, counts, strict=True)
    ]
    results = [stats.binom(n, p[:, None]).pmf(k) for n, p, k in zip(sizes, rates, counts, strict=True)]
    trial = TwoArmTrial(stats.beta(*priors[0]), sizes, threshold, margin, better, stats.beta(*priors[1]))
    wanted = enumerated(posteriors, results, threshold, margin, trial.sign)
    np.testing.assert_allclose(trial.success(*rates), wanted, atol=1e-6)


def test_poisson_success_is_that_of_gamma_posteriors():
    rates, counts, sizes = np.array([[0.8, 0.8], [0.8, 0.3], [1.5, 0.6], [0.5, 0]]).T, np.arange(45), (7.5, 12.25)
    posteriors = (
        stats.gamma(6 + counts[:, None], scale=1 / (8 + 7.5)),
        stats.gamma(1 + counts[:, None], scale=1 / 12.25),
    )
    results = [stats.poisson(size * rate[:, None]).pmf(counts) for size, rate in zip(sizes, rates, strict=True)]
    trial = TwoArmTrial(stats.gamma(6, scale=1 / 8), sizes, 0.9, 0.05, "lower")
    np.testing.assert_allclose(trial.success(*rates), enumerated(posteriors, results, 0.9, 0.05, -1), atol=1e-6)


@pytest.mark.parametrize(("better", "treated_sd", "sizes"), [("higher", 1e6, (10, 40)), ("lower", 4, (300, 5))])
def test_normal_success_and_assurance_have_closed_forms(better, treated_sd, sizes):
    sds, sign, truth = np.array([3, treated_sd]), 1 - 2 * (better == "lower"), np.linspace(-20, 40, 7)
    variances = 1 / (sds**-2.0 + np.array(sizes) / 100)
    gains, needed = variances * sizes / 100, 1 + stats.norm.ppf(0.9) * variances.sum() ** 0.5

    def exact(control, treated, variance=0):
        difference = gains[1] * (treated - 10) - gains[0] * (control - 10)
        return stats.norm.cdf((sign * difference - needed) / (gains**2 @ (100 / np.array(sizes)) + variance) ** 0.5)

    trial = TwoArmTrial(stats.norm(10, 3), sizes, 0.9, 1, better, stats.norm(10, treated_sd), sigma=10)
    np.testing.assert_allclose(trial.success(truth, truth + sign * 7), exact(truth, truth + sign * 7), atol=2e-4)
    assert trial.assurance(sign * 7) == pytest.approx(exact(10, 10 + sign * 7, (3 * np.diff(gains)[0]) ** 2), abs=3e-4)


def test_the_sample_size_is_the_textbooks_without_a_prior():
    wanted = np.ceil(2 * (stats.norm.ppf(0.975) + stats.norm.ppf(0.9)) ** 2 * (10 / 3) ** 2)
    assert TwoArmTrial(None, (1, 1), 0.975, sigma=10).sample_size(0, 3, 0.9) == (wanted, wanted)


def test_no_smaller_size_has_the_power_despite_the_sawtooth():
    prior = stats.beta(11, 32)
    sizes = TwoArmTrial(prior, (1, 2)).sample_size(0.25, 0.47)
    powers = [TwoArmTrial(prior, (-(-n // 2), n)).success(0.25, 0.47) for n in range(1, sizes.treated + 1)]
    assert sizes.treated > 25 and powers[-1] >= 0.8 > max(powers[:-1]) and np.diff(powers).min() < 0


def test_a_finished_trial_is_analysed_by_the_same_rule():
    analysis = TwoArmTrial(stats.beta(11, 32), (6, 24), margin=0.1).analyse(1, 14, sizes=(5, 22))
    control, treated = stats.beta(12, 36), stats.beta(15, 9)
    chance_above = lambda margin: treated.sf(control.ppf(LEVELS) + margin).mean()
    assert analysis.success and analysis.probability == pytest.approx(chance_above(0.1), abs=2e-5)
    wanted = [[arm.mean(), arm.std(), *arm.interval(0.9)] for arm in (control, treated)]
    np.testing.assert_allclose(analysis.summary[:2], wanted, atol=1e-4)
    assert chance_above(analysis.summary.lower["difference"]) == pytest.approx(0.95, abs=1e-4)


def test_a_tie_with_the_threshold_is_no_success_even_in_another_process():
    trial = pickle.loads(pickle.dumps(TwoArmTrial(stats.uniform(), (5, 5), threshold=0.5)))
    assert trial.success(0.5, 0.5) == pytest.approx((1 - stats.binom.pmf(5, 10, 0.5)) / 2)


def test_a_prior_with_edges_and_one_in_conflict_are_integrated():
    inside = stats.beta(10, 2).ppf(LEVELS * np.diff(stats.beta(10, 2).cdf([0.1, 0.4])) + stats.beta(10, 2).cdf(0.1))
    assert TwoArmTrial(stats.uniform(0.1, 0.3), (10, 10)).analyse(9, 5).summary["mean"].control == pytest.approx(
        inside.mean(), abs=1e-4
    )
    far = TwoArmTrial(stats.norm(0, 0.01), (10_000, 10), sigma=1).analyse(50, 0).summary.loc["control"]
    assert (far["mean"], far.sd) == pytest.approx((25, 0.01 / 2**0.5), rel=1e-3)


@pytest.mark.long
def test_a_learned_prior_agrees_with_simulated_trials(placebo):
    """Each trial is analysed by weighting draws of the prior."""
    rng, prior = np.random.default_rng(0), placebo.with_vague_component(0.2)
    draws, trial = special.expit(prior.sample(200_000).intercept.to_numpy()), TwoArmTrial(prior, (6, 24))
    weights, events = stats.binom(6, draws).pmf(np.c_[:7]), np.c_[:25]
    wins = (weights @ special.betainc(25 - events, 1 + events, 1 - draws).T) / weights.sum(1, keepdims=True) > 0.95
    for control, treated in ((0.25, 0.25), (0.25, 0.6), (0.6, 0.6)):
        simulated = wins[rng.binomial(6, control, 400_000), rng.binomial(24, treated, 400_000)].mean()
        assert trial.success(control, treated) == pytest.approx(simulated, abs=0.003)
    simulated = wins[rng.binomial(6, draws), rng.binomial(24, np.minimum(draws + 0.2, 1))].mean()
    assert trial.assurance(0.2) == pytest.approx(simulated, abs=0.004)


@pytest.mark.long
def test_a_learned_prior_is_read_in_the_targets_units_at_its_covariates(crohn, cli):
    analysed = TwoArmTrial(crohn, (20, 40), sigma=88).analyse(-60.0, -100.0).summary.loc["control"]
    fitted = Regressor(crohn, stderr="se").fit(pd.DataFrame({"se": [88 / 20**0.5]}), [-60.0]).summary().iloc[0]
    np.testing.assert_allclose(analysed, fitted, rtol=2e-3)
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"years": 200.0, "age": rng.uniform(40, 70, 12), "kind": ["a", "b"] * 6})
    prior = learn_prior(x, rng.poisson(200 * np.exp(0.03 * x.age - 3)), exposure="years")
    draws, at = prior.sample(100_000), {"age": 60, "kind": "b"}
    wanted = np.median(np.exp(draws.intercept + 60 * draws.age + draws["kind[b]"]))
    assert TwoArmTrial(prior, (50, 100), at=at).control_values(0.5) == pytest.approx(wanted, rel=0.01)
    prior.save("p.npz")
    assert len(printed_table(cli("design", "p.npz", "--sizes=50,100", "--at=age=60", "--at=kind=b", "--better=lower")))
    for given, message in (
        (None, "depends on 'age', 'kind'"),
        (at | {"kind": "c"}, "one of"),
        (at | {"x": 1}, "no column"),
    ):
        with pytest.raises(jg.InputError, match=message):
            TwoArmTrial(prior, (50, 100), at=given)


def test_elir_has_its_closed_forms():
    links = np.linspace(-30, 30, 8001)
    of_beta = lambda a, b: -a * np.logaddexp(0, -links) - b * np.logaddexp(0, links) - special.betaln(a, b)
    assert elir(lambda _: of_beta(5, 15), links, "binomial") == pytest.approx(20, rel=1e-3)
    mixture = np.logaddexp(np.log(0.2) + of_beta(1, 1), np.log(0.8) + of_beta(10, 2))
    assert elir(lambda _: mixture, links, "binomial") == pytest.approx(8.05, abs=0.01)
    assert elir(lambda link: 3 * link - 7 * np.exp(link), links / 3, "poisson") == pytest.approx(7, rel=1e-3)
    assert elir(stats.norm(1, 2).logpdf, links, "normal", 10) == pytest.approx(25, rel=1e-3)


@pytest.mark.filterwarnings("ignore:The data conflict")
def test_elir_is_near_rbests_and_grows_by_the_sample_size(placebo, crohn):
    assert (placebo.effective_size(), crohn.effective_size(88)) == pytest.approx((38, 39), rel=0.15)
    rates = special.expit(placebo.sample(200_000).intercept.to_numpy())
    chances, sizes = stats.binom(10, rates).pmf(np.c_[:11]).mean(1), []
    for events in range(11):
        posterior = Regressor(placebo, trials="n").fit(pd.DataFrame({"n": [10]}), [events]).fitted_.coefficients
        sizes.append(dataclasses.replace(placebo, base=posterior).effective_size())
    assert chances @ sizes == pytest.approx(placebo.effective_size() + 10, rel=0.05)
    with pytest.raises(jg.InputError, match="Give `sigma`"):
        crohn.effective_size()


def test_the_command_draws_what_borrowing_costs(placebo, cli):
    placebo.save("p.npz")
    curves = printed_table(cli("design", "p.npz", "--sizes=6,24", "--effect=0.3")).reset_index()
    learned = curves[curves.prior == "learned"].dropna()
    trial = TwoArmTrial("p.npz", (6, 24))
    np.testing.assert_allclose(learned.power, trial.success(learned.control, learned.control + 0.3), atol=1e-6)
    worst = curves.groupby("prior").type_1_error.max()
    assert worst["flat"] < worst["with 20% vague"] < worst["learned"]
    assert Path("design.html").read_text().count('role="img"') == 2
    for wrong in ("--sizes=6", "--threshold=1", "--effect=-0.1", "--sigma=2", "--out=p.npz", "--at=age=3"):
        cli("design", "p.npz", "--sizes=6,24", wrong, status=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda prior: TwoArmTrial(prior, (6, 24), threshold=1), "strictly between 0 and 1"),
        (lambda prior: TwoArmTrial(prior, (6, 24)).success(0.2, 1.2), r"within \[0, 1\], but got 1.2"),
        (lambda prior: TwoArmTrial(prior, (6, 24)).sample_size(0.3, 0.3), "No size reaches"),
        (lambda prior: TwoArmTrial(prior, (0, 24)).sample_size(0.2, 0.3), "No size up to"),
        (lambda prior: TwoArmTrial(prior, (6, 24)).analyse(7, 3), "from 0 to 6"),
        (lambda prior: TwoArmTrial(prior, (6, 24)).analyse("1", 3), "from 0 to 6"),
        (lambda prior: TwoArmTrial(prior, (6, 24)).success([0.1, 0.2], [0.1, 0.2, 0.3]), "one shape"),
        (lambda prior: TwoArmTrial(prior, (6.5, 24)), "whole numbers"),
        (lambda prior: TwoArmTrial(prior, (6, 24), margin=10), "difference of rates"),
        (lambda prior: TwoArmTrial(prior, (6, 24), treated_prior=stats.norm()), "covers"),
        (lambda prior: TwoArmTrial(prior.dist, (6, 24)), "frozen"),
        (lambda _: TwoArmTrial(stats.norm(), (6, 24)), "Give `sigma`"),
        (lambda _: TwoArmTrial(None, (6, 24), sigma=1).assurance(1), "proper prior"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(jg.InputError, match=message):
        call(stats.beta(11, 32))


@pytest.mark.parametrize("treated", [0.6, 0.7])
def test_no_size_has_power_where_the_treated_arm_is_no_better(treated):
    with pytest.raises(jg.InputError, match="type I error"):
        TwoArmTrial(stats.beta(11, 32), (6, 24)).sample_size(0.7, treated)


@pytest.mark.parametrize(
    "keywords",
    [
        {"threshold": [0.9, 0.95]},
        {"threshold": "0.9"},
        {"margin": [0.1]},
        {"margin": None},
        {"margin": "wide"},
        {"sizes": ("6", "24")},
        {"sizes": "6,24"},
        {"sizes": ([6, 7], 24)},
    ],
    ids=str,
)
def test_lists_and_text_are_named(keywords):
    with pytest.raises(jg.InputError, match=f"`{next(iter(keywords))}` must be"):
        TwoArmTrial(stats.beta(11, 32), **{"sizes": (6, 24)} | keywords)
