"""The task `bounds`: the PAC-Bayes bounds of a prior, term by term."""

from typing import Any

import jax
import numpy as np

from jgprior import _catalog as catalog
from jgprior import bounds
from jgprior._core.batches import Rows, count_rows
from jgprior._core.trees import take_sample
from jgprior.bounds.kinds import Bound
from jgprior.bounds.kl import confidence_cost
from jgprior.errors import InputError
from jgprior.inference import Annealing
from jgprior.models import Simulator
from jgprior.models.references import origin
from jgprior.priors.tilted import untilted
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.recipes.keys import trial_key
from jgprior.runner.recipes.problem import Problem, make_batches, make_problem
from jgprior.runner.tasks import Outcome

_TERMS = {"neg_log_marginal": "−LM", "overfitting": "R", "one_run": "−LM + R", "confidence": "ln(1/δ)"}


def check(settings: Settings) -> None:
    batches = make_batches(settings)
    if settings.repeats and batches.simulator is None:
        raise InputError("`repeats` draws many data sets, so it needs a simulator as data.name.")
    if (
        settings.repeats
        and settings.prior.name in catalog.PRIORS_WITH_REFERENCE
        and settings.prior.reference in ("train", "held_out")
    ):
        raise InputError("With `repeats` the prior is fixed before the data. Set prior.reference to simulator or pool.")


def _outcome(bound: Bound, metrics: dict[str, Any]) -> Outcome:
    details = {
        "terms": {f"{_TERMS[name]} / λn": float(value) for name, value in bound.terms.items()},
        "general_statements": [bound.meaning, *filter(None, [bound.reason])],
    }
    terms = {"overfitting_term" if name == "overfitting" else name: float(value) for name, value in bound.terms.items()}
    error = "The bound is NaN." if np.isnan(bound.value) else None
    return Outcome(
        {**terms, **metrics, "bound_stderr": float(bound.stderr), "kind": bound.kind}, details=details, error=error
    )


def _fixed_theta_failures(settings: Settings, problem: Problem, prior: Any, simulator: Simulator, n: int) -> float:
    """How often the bound on L − L̂ of one θ, at its best λ, fails."""
    theta_key, key = jax.random.split(trial_key(settings, "split"))
    theta, loss_fn, population = (
        take_sample(untilted(prior).sample(theta_key, 1), 0),
        problem.model.loss,
        Rows(*simulator.population()),
    )
    true = population.total(population.losses(loss_fn, theta)) / population.total_weight
    seen = jax.vmap(lambda key: loss_fn(theta, simulator.sample(key, n)).mean())(
        jax.random.split(key, settings.repeats or 0)
    )
    return float(
        np.mean(true - seen > bounds.deviation_bound(loss_fn, theta, simulator, n, delta=settings.delta).value)
    )


def run(settings: Settings, job: Job) -> Outcome:
    batches = make_batches(settings)
    problem, key, effort = (
        make_problem(settings, batches),
        trial_key(settings, "fit"),
        Annealing(**settings.annealing.model_dump()),
    )
    posterior, n = problem.posterior(problem.lam, problem.strength), count_rows(problem.train)
    if settings.repeats and (simulator := batches.simulator):
        bound = bounds.expectation_bound(
            key,
            problem.model.loss,
            posterior.prior,
            simulator,
            n,
            problem.lam,
            num_datasets=settings.repeats,
            effort=effort,
        )
        each = bound.per_dataset + confidence_cost(settings.delta, settings.choices) / (problem.lam * n)
        metrics = {
            "expectation_bound": float(bound.value),
            "true_loss": float(bound.true_losses.mean()),
            "failure_rate": float(np.mean(~(bound.true_losses <= each))),
            "fixed_theta_failure_rate": _fixed_theta_failures(settings, problem, posterior.prior, simulator, n),
        }
        return _outcome(bound, metrics)
    reference = next(
        each for each in (problem.reference, batches.simulator, batches.pool, problem.train) if each is not None
    )
    # A prior that read the training rows has seen the data, whatever J is taken under.
    reads = "reference" in catalog.parameters(catalog.resolve(settings.prior.name, catalog.PRIORS))
    saw_data = (reads and (problem.reference is None or bool(origin(problem.reference)))) or settings.data.train_on_pool
    probable = bounds.high_probability_bound(
        key, posterior, reference, delta=settings.delta, choices=settings.choices, saw_data=saw_data, effort=effort
    )
    return _outcome(probable, {"risk_bound": float(probable.value)})
