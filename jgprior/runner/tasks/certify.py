"""The task `certify`: a predictor with a PAC-Bayes-kl certificate."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior import _catalog as catalog
from jgprior import priors
from jgprior._core.batches import Rows, checksum, count_rows, take_rows
from jgprior._core.trees import named_parameters
from jgprior._core.types import Batch, Key, Theta
from jgprior.bounds.kinds import MEANING
from jgprior.certificates.certificate import Certificate
from jgprior.certificates.certification import split_for_certificate
from jgprior.certificates.certifier import Certifier
from jgprior.certificates.randomised import risk_by_draws
from jgprior.certificates.risks import Risk
from jgprior.data.dataset import Dataset, split_rows
from jgprior.errors import InputError
from jgprior.models import Simulator
from jgprior.regularizers import map_samples
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.recipes import prior_files
from jgprior.runner.recipes.keys import trial_key
from jgprior.runner.recipes.problem import Batches, as_batch, classes_of, fit_encoding, make_batches, make_model
from jgprior.runner.recipes.sources import load_source
from jgprior.runner.tasks import Outcome
from jgprior.runner.tasks.scoring import score

_TRUE_RISK_DRAWS = 256
_TEST_DRAWS = 20_000


def _parts(settings: Settings, n: int, key: Key) -> tuple[Any, Any]:
    """The prior's rows and the certified rows."""
    if settings.prior.file or settings.certify.reuse_rows:
        return np.arange(n), np.arange(n)
    return split_for_certificate(key, n, settings.certify.prior_fraction)


def _batches(settings: Settings) -> tuple[Batches, Any, Any]:
    source, data, key = load_source(settings), settings.data, trial_key(settings, "split")
    if isinstance(source, Simulator):
        return make_batches(settings), *_parts(settings, data.n or 0, key)
    if source.groups is not None:
        raise InputError(
            "A certificate needs independent rows, and rows in groups are not. Certify one group, or one row of each."
        )
    split = split_rows(len(source), settings.seed, n=data.n, test=data.test)
    training = source.take(split.train)
    own, certified = map(np.asarray, _parts(settings, len(training), key))
    # Scales and category lists are fitted too, so they come from the prior's rows alone.
    encoding = fit_encoding(settings, dataclasses.replace(training.take(own), declared=False))
    batches = Batches(
        as_batch(training, encoding),
        None,
        as_batch(source.take(split.test), encoding),
        classes_of(source, encoding),
        encoding,
    )
    if settings.prior.file:
        known = priors.describe(settings.prior.file)
        if _checksums(source, batches) & {*known["checksums"], *known["source"].get("checksums", ())}:
            raise InputError(
                f"{settings.prior.file} was learned from these very rows, so it cannot certify them. Use new rows, or "
                "drop the prior."
            )
    return batches, own, certified


def _checksums(source: Dataset, batches: Batches) -> set[str]:
    columns = batches.encoding and [column.name for column in batches.encoding.columns]
    used = dataclasses.replace(source, features=source.features[columns]) if columns else source
    return {source.checksum, used.checksum, checksum(as_batch(source, batches.encoding))}


def _setup(settings: Settings, batches: Batches) -> tuple[Certifier, Risk, Any]:
    options, model = settings.certify, make_model(settings, batches.train, batches.num_classes)
    Rows.checked("data", model.loss, batches.train)
    init = model.init(trial_key(settings, "init"))
    loss = catalog.resolve(options.loss) if catalog.is_import_path(options.loss) else options.loss
    scales = tuple(options.scales) or None
    certifier = Certifier(
        settings.delta,
        options.shape,
        scales,
        options.base_scale,
        options.num_steps,
        options.learning_rate,
        options.num_draws,
        settings.choices,
    )
    return certifier, Risk.of(model, loss, options.floor, init, batches.train), init


def check(settings: Settings) -> None:
    init = _setup(settings, _batches(settings)[0])[2]
    if settings.prior.file:
        prior_files.load_base(settings, init)
    if settings.repeats and not isinstance(load_source(settings), Simulator):
        raise InputError("`repeats` draws many data sets, so it needs a simulator as data.name.")


def _true_risk(key: Key, certificate: Certificate, risk: Risk, simulator: Simulator) -> Any:
    population = Rows(*simulator.population())
    of_theta = lambda theta: population.total(risk(theta, population.batch)) / population.total_weight
    return risk.unit * map_samples(of_theta, certificate.sample(key, _TRUE_RISK_DRAWS)).mean()


@eqx.filter_jit
def _test_risk(key: Key, certificate: Certificate, risk: Risk, like: Theta, test: Batch) -> Any:
    passes = -(-_TEST_DRAWS // count_rows(test))
    return risk.unit * risk_by_draws(key, risk, like, certificate.posterior.flat_gaussian(like), Rows(test), passes)[0]


def _certify(key: Key, settings: Settings, setup: Any, data: Any, own: Any, certified: Any) -> Certificate:
    certifier, risk, init = setup
    if settings.prior.file:
        return certifier.certify_outside(key, risk, init, prior_files.load_base(settings, init), data)
    return certifier.certify_rows(
        key, risk, init, take_rows(data, own), take_rows(data, certified), same=settings.certify.reuse_rows
    )


def _coverage(settings: Settings, setup: Any, simulator: Simulator, job: Job) -> Outcome:
    n, count = settings.data.n or 0, settings.repeats or 0

    def one(index: Any, table: Any) -> Any:
        data_key, split_key, key, risk_key = jax.random.split(jax.random.fold_in(trial_key(settings, "fit"), index), 4)
        found = _certify(key, settings, setup, simulator.sample(data_key, n), *_parts(settings, n, split_key))
        return table.at[index].set([found.risk_bound, _true_risk(risk_key, found, setup[1], simulator)])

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
    batches, own, certified = _batches(settings)
    setup, (key, draw_key) = _setup(settings, batches), jax.random.split(trial_key(settings, "fit"))
    if settings.repeats and batches.simulator:
        return _coverage(settings, setup, batches.simulator, job)
    found = _certify(key, settings, setup, batches.train, own, certified).reported()
    outcome = score(settings, setup[1].model, found.sample(draw_key, settings.draws), batches)
    names = "risk_bound", "empirical_risk", "kl", "holdout_bound", "majority_error"
    figures = {name: float(value) for name in names if (value := getattr(found, name)) is not None}
    if batches.test is not None:  # what the certificate covers; `test_error` is that of the model average
        outcome.metrics["test_risk"] = float(_test_risk(draw_key, found, setup[1], setup[2], batches.test))
    outcome.metrics = {**figures, "kind": found.kind, **outcome.metrics}
    outcome.arrays |= {
        f"{part}/{name}": leaf
        for part in ("prior", "posterior")
        for name, leaf in named_parameters(getattr(found, part)).items()
    }
    outcome.details |= {
        "certificate": {
            **figures,
            **{name: getattr(found, name) for name in ("delta", "kind", "loss", "m", "choices")},
            "caveats": found.caveats(),
        },
        "terms": {
            "risk on the certified rows": figures["empirical_risk"],
            "complexity and confidence": figures["risk_bound"] - figures["empirical_risk"],
        },
        "statements": found.statements(),
        "general_statements": found.caveats(),
    }
    return outcome
