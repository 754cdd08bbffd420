"""The task `certify`: a predictor with a certificate."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.batches import Rows, count_rows, take_rows
from jgprior._core.trees import named_parameters
from jgprior._core.types import Batch, Key, Theta
from jgprior.bounds.kinds import MEANING
from jgprior.certificates.certificate import Certificate
from jgprior.certificates.randomised import risk_by_draws
from jgprior.certificates.risks import Risk
from jgprior.errors import InputError
from jgprior.estimators.fits import assessment
from jgprior.estimators.fits.certifying import Plan, batch_of, certificate_json, certify_table, check_new, unfitted_for
from jgprior.models import Simulator
from jgprior.regularizers import map_samples
from jgprior.runner.config.schema import Model, Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.recipes import prior_files
from jgprior.runner.recipes.keys import trial_key
from jgprior.runner.recipes.methods import make_plan
from jgprior.runner.recipes.problem import Batches, describe_model, make_batches, make_model
from jgprior.runner.recipes.sources import load_source
from jgprior.runner.tasks import Outcome, table
from jgprior.runner.tasks.scoring import score

_TRUE_RISK_DRAWS = 256
_TEST_DRAWS = 20_000


def _is_table(settings: Settings) -> bool:
    return getattr(load_source(settings), "is_table", False)


def _table_arguments(settings: Settings) -> tuple[Any, ...]:
    data: Any = load_source(settings)
    prior, model = prior_files.carried(settings, data), None
    chosen = prior_files.stored_model(settings)
    if chosen != Model():
        num_classes = None if data.target.dtype.kind == "f" else data.target.nunique()
        model = (chosen if chosen.name != "auto" else describe_model(settings, ((), ()), num_classes)).model_dump()
    return data, make_plan(settings), settings.likelihood, prior, model, settings.data.levels


def _setup(settings: Settings, batches: Batches) -> tuple[Plan, Risk, Any, Any]:
    """For arrays and simulators, which need no encoding."""
    plan, model = make_plan(settings), make_model(settings, batches.train, batches.num_classes)
    Rows.checked("data", model.loss, batches.train)
    init = model.init(trial_key(settings, "init"))
    if settings.prior.file and batches.training is not None:
        check_new(load_source(settings), prior_files.header(settings))  # type: ignore[arg-type]
    prior = prior_files.load_base(settings, init) if settings.prior.file else None
    return plan, Risk.of(model, plan.loss, plan.floor, init, batches.train), init, prior


def check(settings: Settings) -> None:
    if settings.repeats and not isinstance(load_source(settings), Simulator):
        raise InputError("`repeats` draws many data sets, so it needs a simulator as data.name.")
    if settings.repeats and settings.certify.method != "pac_bayes":
        raise InputError("`repeats` is for certify.method: pac_bayes. Use a grid of seeds.")
    if not _is_table(settings):
        _setup(settings, make_batches(settings))
        return
    arguments = _table_arguments(settings)
    unfitted, fitting, _ = unfitted_for(*arguments)
    Risk.of(
        unfitted.model,
        arguments[1].loss,
        arguments[1].floor,
        unfitted.model.init(trial_key(settings, "init")),
        batch_of(fitting, unfitted),
    )


def _true_risk(key: Key, certificate: Certificate, risk: Risk, simulator: Simulator) -> Any:
    population = Rows(*simulator.population())
    of_theta = lambda theta: population.total(risk(theta, population.batch)) / population.total_weight
    return risk.unit * map_samples(of_theta, certificate.sample(key, _TRUE_RISK_DRAWS)).mean()


@eqx.filter_jit
def _test_risk(key: Key, certificate: Certificate, risk: Risk, like: Theta, test: Batch) -> Any:
    passes = -(-_TEST_DRAWS // count_rows(test))
    return risk.unit * risk_by_draws(key, risk, like, certificate.posterior.flat_gaussian(like), Rows(test), passes)[0]


def _certify(key: Key, split_key: Key, setup: Any, data: Batch, groups: Any = None) -> tuple[Any, Any]:
    plan, risk, init, prior = setup
    fitting, certified = plan.cut(split_key, count_rows(data), groups)
    parts = take_rows(data, fitting), take_rows(data, certified), None if groups is None else groups[certified]
    return plan.run(key, risk, init, *parts, prior)


def _coverage(settings: Settings, setup: Any, simulator: Simulator, job: Job) -> Outcome:
    n, count = settings.data.n or 0, settings.repeats or 0

    def one(index: Any, table: Any) -> Any:
        data_key, split_key, key, risk_key = jax.random.split(jax.random.fold_in(trial_key(settings, "fit"), index), 4)
        certificate = _certify(key, split_key, setup, simulator.sample(data_key, n))[0]
        return table.at[index].set([certificate.risk_bound, _true_risk(risk_key, certificate, setup[1], simulator)])

    advance = jax.jit(lambda table, begin, end: jax.lax.fori_loop(begin, end, one, table))
    bounds, risks = np.asarray(job.iterate(lambda: jnp.zeros((count, 2)), advance, count)).T
    kind = "objective" if settings.certify.reuse_rows else "certificate"
    metrics = {
        "risk_bound": bounds.mean(),
        "true_risk": risks.mean(),
        "failure_rate": np.mean(~(risks <= bounds)),
        "kind": kind,
    }
    return Outcome(
        metrics,
        details={"general_statements": [MEANING[kind]]},
        error="A bound was NaN." if np.isnan(bounds).any() else None,
    )


def run(settings: Settings, job: Job) -> Outcome:
    key, fitted = trial_key(settings, "fit"), None
    if _is_table(settings):
        data, plan, *rest = _table_arguments(settings)
        fitted, result, parts = certify_table(data, plan, *rest)
        model, init, testing = fitted.model, fitted.model.init(key), data.take(parts.test)
        test = batch_of(testing, fitted) if len(testing) else None
        risk = Risk.of(model, plan.loss, plan.floor, init, batch_of(data.take(slice(1)), fitted))
        known = lambda rows: rows.take(batch_of(rows, fitted)[1] >= 0) if fitted.encoding.classes else rows
        outcome = Outcome(assessment.scores(fitted, known(testing), is_test=True) if test else {})
        if test and fitted.encoding.classes:  # a class that the model does not know is an error too
            outcome.metrics["test_error"] = float(np.mean(fitted.probabilities(testing).argmax(1) != test[1]))
        outcome = table.record(outcome, settings, fitted, data, rest[1], {}, [])
    else:
        batches = make_batches(settings)
        _, risk, init, _ = setup = _setup(settings, batches)
        if settings.repeats and batches.simulator:
            return _coverage(settings, setup, batches.simulator, job)
        result, thetas = _certify(key, trial_key(settings, "split"), setup, batches.train, batches.groups)
        outcome, test = score(settings, risk.model, thetas, batches), batches.test
    certificate = certificate_json(result.reported())
    if result.method == "pac_bayes":
        if test is not None:  # what the certificate covers; `test_error` is that of the model average
            outcome.metrics["test_risk"] = float(_test_risk(key, result, risk, init, test))
        gaussians = {part: named_parameters(getattr(result, part)) for part in ("prior", "posterior")}
        outcome.arrays |= {f"{part}/{name}": leaf for part, each in gaussians.items() for name, leaf in each.items()}
    figures = "risk_bound", "empirical_risk", "kl", "holdout_bound", "plain_bound", "majority_error", "kind"
    outcome.metrics = {name: certificate[name] for name in figures if name in certificate} | outcome.metrics
    outcome.details |= {
        "certificate": certificate,
        "terms": {
            "risk on the certified rows": certificate["empirical_risk"],
            "complexity and confidence": certificate["risk_bound"] - certificate["empirical_risk"],
        },
        "statements": certificate["statements"],
        "general_statements": certificate["caveats"],
    }
    return outcome
