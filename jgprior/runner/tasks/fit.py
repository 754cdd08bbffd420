"""The task `fit`: choose a strength if asked, fit the posterior, and score it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jgprior import _catalog as catalog
from jgprior._core.batches import count_rows
from jgprior._core.checks import as_float
from jgprior._core.compiling import quick_jit
from jgprior._core.hardware import local_devices
from jgprior._core.precision import in_float64
from jgprior._core.resuming import resumable
from jgprior._core.trees import count_parameters, flatten_samples, named_parameters
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior._files import prefixed, under
from jgprior.data.copies import copy_labels
from jgprior.errors import InputError
from jgprior.estimators.diagnostics import advice
from jgprior.estimators.fits import adoption
from jgprior.estimators.fits.general import key_for_rows, thinned
from jgprior.estimators.records import About
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.terms import Terms
from jgprior.inference import Annealing, Ensemble, Posterior, log_marginal
from jgprior.inference.calibration import Calibrated, calibration
from jgprior.inference.energy import Energy
from jgprior.inference.laplace import LaplaceFit
from jgprior.inference.map import MAP, Newton, check_proper, suited
from jgprior.inference.marginal import select_by_marginal
from jgprior.inference.method import Method
from jgprior.inference.selection import Search, assign_folds
from jgprior.inference.training import Training
from jgprior.learning import check_conflict
from jgprior.models.base import Conditional, trait
from jgprior.models.linearised import is_network
from jgprior.models.references import origin
from jgprior.priors import Gaussians, Mixture, cov_yx_matrix
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.execution.vectorising import TrialBatch, shape_of
from jgprior.runner.recipes import prior_files
from jgprior.runner.recipes.keys import trial_key
from jgprior.runner.recipes.methods import make_method
from jgprior.runner.recipes.problem import Batches, Problem, float_type, make_batches, make_problem
from jgprior.runner.recipes.starts import make_starts
from jgprior.runner.tasks import Outcome, table
from jgprior.runner.tasks.scoring import score, unit_of
from jgprior.runner.tasks.training import history_of, training_for, working_floats

_MAX_RATIOS = 20
_MAX_DRAWN_ENTRIES, _LEAST_DRAWS = 2**24, 64
"""A large θ gets fewer draws, since they are all stored."""


class _Inputs(eqx.Module):
    problem: Problem
    method: Method
    key: Key
    folds: Any
    """None unless cross-validating."""
    lams: Any
    strengths: Any
    num_folds: int = eqx.field(static=True)
    average: bool = eqx.field(static=True)
    """Cross-validation's own fits are the result, so `method` has nothing to do."""


class _Choice(NamedTuple):
    lam: Scalar
    strength: Scalar
    validation: Any = None


def _folds(key: Key, settings: Settings, batches: Batches, n: int) -> Any:
    groups, data = None if settings.data.split_groups else batches.groups, batches.training
    if groups is not None and len(groups) < n:
        raise InputError("Grouped cross-validation cannot be combined with data.train_on_pool.")
    if groups is None and settings.data.is_table and data is not None and len(data) == n:
        groups = copy_labels(data)
    return assign_folds(key, n, settings.select.folds, None if groups is None else groups[:n])


def _prepare(settings: Settings, batches: Batches) -> _Inputs:
    problem, select = make_problem(settings, batches), settings.select
    key, fold_key = jax.random.split(trial_key(settings, "fit"))
    if settings.data.is_table and batches.training is not None:
        key = key_for_rows(key, batches.training)
    strengths = np.union1d([0.0], select.strength) if select.strength else np.array([problem.strength])
    folds, n = None, count_rows(problem.train)
    if select.by == "cross_validation" and (select.strength or select.lam):
        folds = _folds(fold_key, settings, batches, n)
    lams = np.array(select.lam or [float(problem.lam)])
    starts = make_starts(settings, batches, problem)
    return _Inputs(
        problem,
        training_for(settings, batches, problem, starts)
        if settings.trains
        else make_method(settings.inference, starts),
        key,
        folds,
        lams,
        strengths,
        select.folds,
        select.average,
    )


def check(settings: Settings) -> tuple[int, int]:
    """Raise now whatever tracing would raise later. Returns the bytes of one trial's rows, and of all its work."""
    inputs = _prepare(settings, make_batches(settings))
    problem, method = inputs.problem, inputs.method
    Posterior(problem.model.loss, problem.base, problem.train)  # checks the labels while they are concrete
    if settings.prior.name == "cov_yx" and np.max(problem.train[1]) > 1:
        raise InputError("The prior cov_yx is for two classes. Use variance or jensen_gap.")
    weights = None if inputs.folds is None else inputs.folds != 0
    jax.eval_shape(lambda: problem.posterior(problem.lam, problem.strength, weights).log_density(problem.init))
    arrays = [leaf for leaf in jax.tree.leaves(problem) if eqx.is_array(leaf)]
    rows, size = max(len(leaf) for leaf in arrays if leaf.ndim), count_parameters(problem.init)
    draws = getattr(method, "num_chains", 1) * getattr(method, "num_samples", settings.draws)
    working = 64 * rows if isinstance(method, MAP) else 512 * rows + 8 * min(size, 1000) ** 2 + 4 * draws * size
    if isinstance(method, Training):
        working = working_floats(method, problem)
    row_bytes = sum(leaf.nbytes for leaf in arrays)
    copies = 16 * getattr(method.inner, "num_members", 1) if isinstance(method, Training) else 200
    return row_bytes, 3 * row_bytes + np.dtype(float_type()).itemsize * (working + copies * size)


def _fold_posterior(inputs: _Inputs, fold: Any, lam: Scalar, strength: Scalar) -> Posterior:
    return inputs.problem.posterior(lam, strength, inputs.folds != fold)


def _search(inputs: _Inputs) -> Search:
    method = inputs.method if isinstance(inputs.method, MAP) else MAP()
    grid = inputs.folds, inputs.num_folds, inputs.lams, inputs.strengths
    averages = len(inputs.lams) > 1 and not isinstance(inputs.method, MAP | Newton | Ensemble)
    make_posterior = eqx.Partial(_fold_posterior, inputs)
    return Search(make_posterior, inputs.problem.init, *grid, method, inputs.average, averages=averages)


def _start_search(inputs: _Inputs) -> Any:
    return _search(inputs).start()


def _advance_search(inputs: _Inputs, state: Any, begin: Any, end: Any) -> Any:
    return _search(inputs).advance(state, begin, end)


@quick_jit
def _chosen(inputs: _Inputs, state: Any) -> _Choice:
    if state is None:
        return _Choice(inputs.problem.lam, inputs.problem.strength)
    validation = _search(inputs).finish(state)
    return _Choice(validation.lam, validation.strength, validation)


def _choose(batch: TrialBatch, example: _Inputs, *, unfitted: bool = False) -> _Choice:
    """With `unfitted`, only its shapes are right, which is all that reading a checkpoint needs."""
    if example.folds is None:
        return batch(_chosen, None)
    start, advance = lambda: batch(_start_search), lambda state, *ends: batch(_advance_search, state, shared=ends)
    total = _search(example).total_steps
    return batch(_chosen, start() if unfitted else resumable("cross_validation", (), start, advance, total))


def _posterior(problem: Problem, lam: Scalar, strength: Scalar) -> Posterior:
    # A user's own prior may need plain numbers, which it gets whenever its trial runs alone.
    build: Any = Problem.posterior if catalog.is_import_path(problem.recipe[0]) else _compiled_posterior
    return build(problem, lam, strength)


_compiled_posterior = quick_jit(Problem.posterior)


def _energy(inputs: _Inputs, choice: _Choice) -> Energy:
    return inputs.method.energy(_posterior(inputs.problem, choice.lam, choice.strength), inputs.problem.init)


def _start(inputs: _Inputs, choice: _Choice) -> tuple[_Choice, Any]:
    return choice, None if inputs.average else inputs.method.start(inputs.key, _energy(inputs, choice))


def _advance(inputs: _Inputs, state: tuple[_Choice, Any], begin: Any, end: Any) -> tuple[_Choice, Any]:
    return state[0], inputs.method.advance(_energy(inputs, state[0]), state[1], begin, end)


def _finish(inputs: _Inputs, state: tuple[_Choice, Any]) -> tuple[_Choice, Any]:
    return state[0], None if inputs.average else inputs.method.finish(_energy(inputs, state[0]), state[1])


def _before_fitting(settings: Settings, batches: Batches, job: Job) -> _Inputs:
    """The steps that need concrete numbers."""
    inputs = _prepare(settings, batches)
    problem = inputs.problem
    if settings.select.by == "marginal" and settings.select.strength:
        make = lambda strength: _posterior(problem, problem.lam, as_float(strength))
        chosen = select_by_marginal(
            inputs.key, make, inputs.strengths, effort=Annealing(**settings.annealing.model_dump())
        ).strength
        inputs = eqx.tree_at(lambda inputs: inputs.problem.strength, inputs, chosen)
    posterior = _posterior(problem, problem.lam, problem.strength)
    if isinstance(problem.base, Gaussians) and batches.carried and batches.training and batches.encoding:
        start = adoption.start_under(batches.carried, batches.training, problem.init)
        inputs = eqx.tree_at(lambda inputs: inputs.problem.init, inputs, start)
    elif prior_files.header(settings).record.vague and isinstance(problem.base, Mixture):
        inputs = eqx.tree_at(lambda inputs: inputs.problem.init, inputs, check_conflict(posterior, problem.init).init)
    if inputs.method.needs_proper_posterior:
        check_proper(inputs.method.energy(posterior, problem.init))
    # A checkpoint of version 1 holds L-BFGS's state.
    return (
        inputs
        if job.resumes_version_1
        else dataclasses.replace(inputs, method=suited(inputs.method, posterior, problem.init))
    )


def run(settings: Settings, job: Job) -> Outcome:
    return run_together([settings], job, same_rows=True)[0]


class ShapesDiffer(Exception):
    """These trials cannot share a vmap after all: their splits saw different categories, for example."""


def _chain_devices(method: Method) -> list[Any] | None:
    """A trial that runs alone spreads its chains over as many devices as divide them evenly."""
    method = method.inner if isinstance(method, Training) else method
    count = math.gcd(getattr(method, "num_chains", getattr(method, "num_members", 1)), len(local_devices()))
    return local_devices()[:count] if count > 1 else None


def _rows_of(inputs: _Inputs) -> list[Any]:
    return jax.tree.leaves((inputs.problem.train, inputs.problem.reference, getattr(inputs.method, "validation", None)))


def run_together(trials: Sequence[Settings], job: Job, *, same_rows: bool) -> list[Outcome]:
    """Trials that differ only in seed, λ, temperature, strength or learning rate, in one vmap."""
    by_seed = {seed: make_batches(settings) for seed, settings in {each.seed: each for each in trials}.items()}
    inputs = [_before_fitting(settings, by_seed[settings.seed], job) for settings in trials]
    if any(shape_of(each) != shape_of(inputs[0]) for each in inputs[1:]):
        raise ShapesDiffer
    batch = TrialBatch(inputs, _rows_of if same_rows else None)
    method = inputs[0].method
    devices = _chain_devices(method) if len(inputs) == 1 else None

    def advance(state: Any, begin: Any, end: Any) -> Any:
        if isinstance(method, Training) and method.has_stopped(state[1].record).all():
            return state
        state = state[0], method.sharded(state[1], devices)
        state = batch(_advance, state, shared=(begin, end), uneven=method.has_uneven_steps)
        if isinstance(method, Training):
            for index, record in enumerate(batch.unstack(state[1].record)):
                unit = unit_of(inputs[index].problem.model, by_seed[trials[index].seed])
                job.note_history(index, history_of(method, record, unit))
        return state

    start = lambda: batch(_start, _choose(batch, inputs[0], unfitted=job.checkpoint.is_file()))
    state = job.iterate(start, advance, 0 if inputs[0].average else method.total_steps)
    results = zip(trials, inputs, batch.unstack(batch(_finish, state)), strict=True)
    return [_outcome(settings, by_seed[settings.seed], each, *result) for settings, each, result in results]


@quick_jit
def _averaged(validation: Any, init: Theta, per_fold: bool) -> Thetas:
    return validation.average(init, per_fold=per_fold)


def _by_fold(settings: Settings, batches: Batches, inputs: _Inputs, choice: _Choice) -> adoption.Folds:
    """A single mode is fitted again without each fold."""
    if not inputs.average:
        folds = (
            _folds(inputs.key, settings, batches, count_rows(inputs.problem.train))
            if inputs.folds is None
            else inputs.folds
        )
        inputs = dataclasses.replace(
            inputs, folds=folds, lams=choice.lam[None], strengths=choice.strength[None], average=True
        )
        choice = _choose(TrialBatch([inputs]), inputs)
    return adoption.Folds(inputs.folds, _averaged(choice.validation, inputs.problem.init, True))


def _as_table_fit(
    outcome: Outcome, settings: Settings, batches: Batches, inputs: _Inputs, choice: _Choice, thetas: Thetas
) -> Outcome:
    data, problem = batches.training, inputs.problem
    if data is None or batches.encoding is None or not isinstance(problem.model, Conditional):
        return outcome
    is_mode = isinstance(inputs.method, MAP | Newton)
    can_refit = is_mode and trait(problem.model, "is_linear") and not origin(problem.reference) and len(data) >= 10
    with in_float64():
        at_mode = _posterior(problem, choice.lam, choice.strength) if is_mode else None
    study = adoption.StudyFit(
        thetas,
        settings.prior.name,
        settings.inference.name,
        at_mode,
        by_fold=(lambda: _by_fold(settings, batches, inputs, choice)) if inputs.average or can_refit else None,
        is_of_these_rows=count_rows(problem.train) == len(data),
    )
    likelihood, about = outcome.details.get("likelihood", "auto"), About(lam=float(choice.lam))
    unfitted = Fitted(batches.encoding, likelihood, described=outcome.details["model"], about=about)
    unfitted = unfitted.but(mode=under(outcome.arrays, "mode/") or None)
    prior = batches.carried and prior_files.carried(settings, data)
    return table.record_fit(outcome, settings, adoption.adopted(unfitted, data, study, prior, batches.carried))


def _ratios_by_term(calibrated: Calibrated, thetas: Thetas, batches: Batches, model: Any) -> dict[str, float]:
    """A table's linear model has the terms of its summary, and any other the entries of θ."""
    encoding = batches.encoding
    if encoding is not None and getattr(model, "is_linear", False) and getattr(model, "intercept", False):
        terms = Terms.of(encoding, model.likelihood)
        before, after = (terms.values(np.asarray(flatten_samples(each))).std() for each in (thetas, calibrated.thetas))
        return (after / before).to_dict()
    return {
        name + (str(list(index)) if index else ""): float(ratio)
        for name, leaf in named_parameters(calibrated.ratio).items()
        for index, ratio in np.ndenumerate(np.asarray(leaf))
    }


def _record_calibration(outcome: Outcome, calibrated: Calibrated, thetas: Thetas, batches: Batches, model: Any) -> None:
    ratios = _ratios_by_term(calibrated, thetas, batches, model)
    outcome.metrics |= {"calibrated_lam": float(calibrated.lam), "median_ratio": float(np.median([*ratios.values()]))}
    farthest = sorted(ratios, key=lambda name: -abs(np.log(ratios[name] + 1e-30)))[:_MAX_RATIOS]
    listed = ", ".join(f"{name} {ratios[name]:.2f}" for name in farthest)
    general = "The draws are calibrated, so their spread is the sampling error even if the model is wrong."
    most = f", for the {_MAX_RATIOS} that changed most" if len(ratios) > _MAX_RATIOS else ""
    outcome.details["general_statements"] = [general]
    on_lam = f"On average, λ = {calibrated.lam:.3g} gives that width."
    outcome.details["statements"] = [f"{general} Their sds over the posterior's{most}: {listed}. {on_lam}"]


def _outcome(settings: Settings, batches: Batches, inputs: _Inputs, choice: _Choice, fit: Any) -> Outcome:
    checked = [result for result in (choice.validation, fit) if result is not None]
    failures = [failure for result in checked if (failure := result.failure())]
    if failures:
        return Outcome(error=failures[0])
    problem, (draw_key, marginal_key) = inputs.problem, jax.random.split(jax.random.fold_in(inputs.key, 1))
    is_linearised = isinstance(fit, LaplaceFit) and is_network(problem.model)
    model = fit.linearised(problem.model) if is_linearised else problem.model
    count = min(settings.draws, max(_MAX_DRAWN_ENTRIES // count_parameters(problem.init), _LEAST_DRAWS))
    thetas = _averaged(choice.validation, problem.init, False) if fit is None else fit.draws(draw_key, count)
    calibrated, uncalibrated = None, thetas
    if settings.calibrate:
        are_units = batches.groups is not None and not settings.data.split_groups
        groups = batches.groups[: count_rows(problem.train)] if are_units else None  # type: ignore[index]
        posterior = _posterior(dataclasses.replace(problem, model=model), choice.lam, choice.strength)
        calibrated = calibration(posterior, thetas, groups)
        if calibrated.failure():
            return Outcome(error=calibrated.failure())
        thetas, checked = calibrated.thetas, [*checked, calibrated]
    thetas = thinned(thetas, settings.draws)
    outcome = score(settings, model, thetas, batches)
    if isinstance(inputs.method, Training):
        outcome.history = history_of(inputs.method, fit.record, unit_of(model, batches))
    if is_linearised:
        outcome.arrays |= prefixed("mode/", jax.device_get(named_parameters(fit.theta)))
    if calibrated is not None:
        _record_calibration(outcome, calibrated, uncalibrated, batches, problem.model)
    outcome.warnings = [line for result in checked for line in result.problems()]
    if outcome.warnings and (outcome.error or not np.isfinite(getattr(fit, "log_density", 0))):
        outcome.error = outcome.warnings[-1]
    reason = "there is no prior.file that is carried with its own model"
    outcome.warnings += advice.on_unused({"prior.vague": settings.prior.vague and not batches.carried}, reason)
    if settings.prior.strength < 0:
        outcome.metrics["kind"] = "objective"
        outcome.details["general_statements"] = [
            "A negative strength gives a training objective under which wrong labels fade. It is no prior, and "
            "tightens no bound."
        ]
    if settings.select.strength:
        outcome.metrics["chosen_strength"] = float(choice.strength)
    if settings.select.lam:
        outcome.metrics["chosen_lam"] = float(choice.lam)
    if choice.validation is not None:
        unit = batches.encoding.target.scale if batches.encoding else 1.0
        outcome.metrics.setdefault(
            "validation_loss", float(np.asarray(choice.validation.loss)[choice.validation.best] + np.log(unit))
        )
    outcome.metrics |= {name: np.asarray(value).item() for name, value in (fit.summary() if fit else {}).items()}
    if settings.log_marginal and not outcome.error:
        estimate = log_marginal(
            marginal_key,
            _posterior(problem, choice.lam, choice.strength),
            effort=Annealing(**settings.annealing.model_dump()),
            approximations=True,
        )
        values = estimate.value, estimate.stderr, estimate.elbo, estimate.laplace
        names = "log_marginal", "log_marginal_stderr", "log_marginal_elbo", "log_marginal_laplace"
        outcome.metrics |= {name: np.asarray(value).item() for name, value in zip(names, values, strict=True)}
    if settings.prior.name == "cov_yx" and batches.simulator is None:
        outcome.arrays["cov_yx"] = np.float32(cov_yx_matrix(problem.reference or problem.train))
    is_own_model = catalog.is_import_path(settings.model.name)
    if is_own_model and (noise := prior_files.header(settings).record.noise_scale):
        outcome.details["about"] = About(noise_scale=noise).to_json()
    is_own_table = settings.data.is_table and not outcome.error and not is_own_model
    return _as_table_fit(outcome, settings, batches, inputs, choice, thetas) if is_own_table else outcome
