"""The task `learn`: a prior file for any model and family, from a pool, a simulator or related tasks."""

import numpy as np

import jgprior
from jgprior import _catalog as catalog
from jgprior import _defaults as defaults
from jgprior.data import oddities
from jgprior.data.dataset import Dataset, split_rows
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.estimators.inputs.checksums import checksums
from jgprior.estimators.records import Provenance
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.learning import Tasks, with_vague_component
from jgprior.learning.comparison import Comparison
from jgprior.learning.learned import LearnedPrior
from jgprior.learning.learner import Learner
from jgprior.learning.solver import Solver
from jgprior.learning.tasks import HeldOut
from jgprior.models import Simulator
from jgprior.models.base import noise_of
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.recipes.bases import make_learner_from
from jgprior.runner.recipes.keys import trial_key
from jgprior.runner.recipes.problem import as_batch, classes_of, fit_encoding, make_batches, make_model
from jgprior.runner.recipes.sources import load_source
from jgprior.runner.tasks import Outcome
from jgprior.runner.tasks.table import table_names

_TEST_TASKS = 32


def prepare(settings: Settings) -> tuple[Learner | Solver, HeldOut | None, Encoding | None]:
    source, key = load_source(settings), trial_key(settings, "split")
    if getattr(source, "weights", None) is not None:
        raise InputError("Row weights need learn.method: auto.")
    grouped = isinstance(source, Dataset) and source.groups is not None
    n = settings.learn.task_rows or (defaults.Learn.task_rows if grouped else 50)
    if isinstance(source, Simulator):
        batches = make_batches(settings)
        model = make_model(settings, batches.train, batches.num_classes)
        test = HeldOut.drawn(key, source, n, _TEST_TASKS) if settings.data.test else None
        return make_learner_from(settings, model, source, n), test, None
    split = split_rows(len(source), settings.seed, n=settings.data.n, test=settings.data.test, groups=source.groups)
    training, testing = source.take(split.train), source.take(split.test)
    encoding = fit_encoding(settings, training)
    rows, test_rows = as_batch(training, encoding), as_batch(testing, encoding)
    model = make_model(settings, rows, classes_of(source, encoding))
    if not grouped:
        return (
            make_learner_from(settings, model, rows, n),
            test_rows and HeldOut.drawn(key, test_rows, n, _TEST_TASKS),
            encoding,
        )
    if len(np.unique(np.asarray(training.groups))) < 2:
        raise InputError(
            "Learning from related tasks needs at least two groups. For one pool, leave out the group column."
        )
    test = test_rows and Tasks.from_groups(test_rows, testing.groups).cut(key, n)
    return make_learner_from(settings, model, Tasks.from_groups(rows, training.groups), n), test, encoding


def check(settings: Settings) -> None:
    prepare(settings)


def _learned(learner: Learner | Solver, test: HeldOut | None, job: Job) -> tuple[LearnedPrior, Comparison | None]:
    if isinstance(learner, Solver):
        # A checkpoint for the whole trial is of a descent, which goes on as it began.
        with job.driving(quiet=True):
            solved = None if job.checkpoint.is_file() else learner.solve(job.progress, test)
        if solved:
            return solved
        learner = learner.descent()
    state = job.iterate(learner.start, learner.advance, learner.total_steps)
    return learner.finish(state), learner.compare(state, test, final=True) if test else None


def run(settings: Settings, job: Job) -> Outcome:
    learner, test, encoding = prepare(settings)
    (learned, on_test), shift = _learned(learner, test, job), np.log(encoding.target.scale) if encoding else 0.0
    learned.reported()
    outcome = Outcome(
        {"tilt_weight": float(learned.tilt_weight), "lam": float(learned.lam), "converged": learned.converged}
    )
    if learned.held_out is not None:
        outcome.metrics["validation_loss"] = float(learned.held_out.learned) + shift
    comparison = on_test or learned.held_out
    if comparison is not None:
        losses = [float(loss) + shift for loss in comparison]
        outcome.metrics |= {"no_pooling_loss": losses[1], "complete_pooling_loss": losses[2]} | (
            {"test_loss": losses[0]} if test else {}
        )
    noise = noise_of(learned.model)
    record = Provenance(
        jgprior=jgprior.__version__,
        data=table_names(settings),
        model=settings.model.model_dump(mode="json") if settings.model.name in ("auto", *catalog.MODELS) else None,
        noise_scale=None if noise is None else float(noise),
        likelihood=settings.likelihood,
        vague=settings.learn.vague,
        held_out=outcome.metrics,
        convergence=learned.convergence if learned.covariance_root is not None else None,
    )
    base = with_vague_component(learned.base, settings.learn.vague) if settings.learn.vague else learned.base
    data = load_source(settings)
    known = () if isinstance(data, Simulator) else tuple(checksums(data, encoding))
    outcome.warnings += oddities.in_groups(data) if isinstance(data, Dataset) else ()
    outcome.save_prior = CarriedPrior(
        base, encoding, float(learned.lam), float(learned.tilt_weight), checksums=known, record=record
    ).save
    return outcome
