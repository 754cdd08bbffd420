"""A table's certificate. The column types, the classes and the encoding come from rows that are not certified."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jgprior import _defaults
from jgprior._core.keys import key_for
from jgprior._core.precision import in_float64
from jgprior._core.trees import map_parameters, named_parameters, ravel
from jgprior._core.types import Batch, Key, Theta
from jgprior.certificates.certifier import Certifier
from jgprior.certificates.hold_out import HoldOutCertificate
from jgprior.certificates.risks import Risk
from jgprior.certificates.units import repeated_share, seen_error, split_for_certificate
from jgprior.data import meanings
from jgprior.data.dataset import Dataset, columns_of, split_rows
from jgprior.errors import InputError, suggest
from jgprior.estimators.fits.fitting import described, fit_table
from jgprior.estimators.inputs.checksums import checksums
from jgprior.estimators.inputs.setting import fit_encoding, with_ordered_classes
from jgprior.estimators.records import Certified
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.spec import Option, check_options
from jgprior.inference import Posterior, fit_map

METHODS = ("pac_bayes", "hold_out")


class Split(NamedTuple):
    fitting: np.ndarray
    """The rows that the prior, or under hold-out the model, is fitted to."""
    certified: np.ndarray
    test: np.ndarray


@dataclasses.dataclass(frozen=True)
class Plan:
    certifier: Certifier
    method: str
    seed: int
    has_prior: bool
    prior_fraction: float = _defaults.Certify.prior_fraction
    test_fraction: float = _defaults.Certify.test_fraction
    loss: Any = "error"
    floor: float = _defaults.Certify.floor
    reuse_rows: bool = False
    independent: bool = False
    n: int | None = None
    test: float = 0

    @classmethod
    def of(cls, method: str, seed: int, *, delta: float, has_prior: bool) -> "Plan":
        if method not in METHODS:
            raise InputError(f"There is no way to certify called {method!r}. {suggest(str(method), METHODS)}")
        return cls(Certifier(delta), method, seed, has_prior)

    def cut(self, key: Key, count: int, groups: Any = None) -> tuple[Any, Any]:
        if self.reuse_rows or (self.has_prior and self.method == "pac_bayes"):
            return np.arange(count), np.arange(count)
        return split_for_certificate(
            key, count, self.prior_fraction if self.method == "pac_bayes" else 1 - self.test_fraction, groups
        )

    def split(self, count: int, groups: Any) -> Split:
        train, _, test = split_rows(count, self.seed, n=self.n, test=self.test, groups=groups)
        with in_float64():
            fitting, certified = map(
                np.asarray, self.cut(key_for(self.seed, "split"), len(train), None if groups is None else groups[train])
            )
        return Split(train[fitting], train[certified], test)

    def judges(self, count: int, groups: Any) -> np.ndarray:
        return np.sort(self.split(count, groups).fitting)

    def held_out(self, risks: Any, risk: Risk, labels: Any, groups: Any) -> HoldOutCertificate:
        options = {"delta": self.certifier.delta, "choices": self.certifier.choices, "saw_data": self.reuse_rows}
        return HoldOutCertificate.of(risks, risk, labels, groups, **options)  # type: ignore[arg-type]

    def run(
        self, key: Key, risk: Risk, init: Theta, fitting: Batch, rows: Batch, groups: Any, prior: Any
    ) -> tuple[Any, Any]:
        """The certificate, and the θ that plain `predict` is to average over."""
        key, draw_key = jax.random.split(key)
        if self.method == "hold_out":
            if prior is None:
                theta = ravel(init)[1](self.certifier.learn_prior(key, risk.model, init, fitting).centre)
            else:
                theta = fit_map(Posterior(risk.model.loss, prior, fitting), init).theta
            certificate: Any = self.held_out(risk(theta, rows), risk, rows[-1], groups)
            return dataclasses.replace(certificate, repeated_share=repeated_share(rows, fitting)), map_parameters(
                lambda leaf: leaf[None], theta
            )
        if prior is None:
            certificate = self.certifier.certify_rows(key, risk, init, fitting, rows, groups, same=self.reuse_rows)
        else:
            certificate = self.certifier.certify_outside(key, risk, init, prior, rows, groups)
        return certificate, certificate.draws(draw_key)


def _subject_column(data: Dataset) -> str | None:
    """A column that repeats, and is named like an identifier or fixes several other columns as a subject would."""
    arrays = data.arrays | ({} if data.ignored is None else columns_of(data.ignored))
    codes = {name: pd.factorize(values)[0] for name, values in arrays.items()}
    counts = {name: int(each.max(initial=-1)) + 1 for name, each in codes.items()}
    repeating = [name for name, each in codes.items() if 1 < counts[name] < (each >= 0).sum()]
    named = [name for name in repeating if meanings.names_subjects(name)]
    if named:
        return named[0]
    measured = [name for name, values in arrays.items() if isinstance(values, np.ndarray) and counts[name] >= 10]
    for name in [name for name in repeating if name not in measured and 10 <= counts[name] <= len(data) / 2][:50]:
        some = np.unique(codes[name], return_index=True, return_inverse=True)
        fixed = [other for other in measured if (codes[other][some[1]][some[2]] == codes[other]).all()]
        if len(fixed) >= 2:
            return name
    return None


def check_independent(data: Dataset, plan: Plan) -> None:
    if data.weights is not None:
        raise InputError("A certificate needs independent rows, which weights do not describe. Leave the weights out.")
    if data.is_table and data.groups is None and not plan.independent and (name := _subject_column(data)):
        raise InputError(
            f"The column {name!r} looks like an identifier, and repeats. Rows of one subject are not independent, so a "
            f"certificate by rows could be false. Name the group: --group {name} (in Python, groups={name!r}). If it "
            "does not name subjects, rename it or set certify.independent=true."
        )


def check_new(data: Dataset, prior: CarriedPrior) -> None:
    known = data.take(prior.encoding.target.codes(data.target) >= 0) if prior.encoding else data
    if len(known) and set(prior.checksums) & set(checksums(known, prior.encoding)):
        raise seen_error("The prior")


def certificate_json(certificate: Any) -> dict[str, Any]:
    figures = "risk_bound", "empirical_risk", "kl", "holdout_bound", "plain_bound", "majority_error"
    facts = "delta", "kind", "loss", "m", "choices", "method", "predictor", "units", "repeated_share"
    numbers = {name: float(value) for name in figures if (value := getattr(certificate, name, None)) is not None}
    return (
        numbers
        | {name: getattr(certificate, name) for name in facts}
        | {"caveats": certificate.caveats(), "statements": certificate.statements()}
    )


def unfitted_for(
    data: Dataset, plan: Plan, likelihood: str, prior: CarriedPrior | None, model: Mapping[str, Any] | None, levels: Any
) -> tuple[Fitted, Dataset, Split]:
    """A model with nothing fitted but its encoding; the rows that fitted that; and the split."""
    check_independent(data, plan)
    split = plan.split(len(data), data.groups)
    fitting = dataclasses.replace(data.take(split.fitting), declared=False)
    if prior is not None:
        check_new(data, prior)
        unfitted = prior.template
    else:
        if fitting.target.dtype.kind != "f":
            kept = fitting.target if fitting.target.cat.ordered else fitting.target.cat.remove_unused_categories()
            fitting = with_ordered_classes(dataclasses.replace(fitting, target=kept), likelihood, levels)
            if len(fitting.target.cat.categories) < 2:
                raise InputError(
                    f"The {len(fitting)} rows that are set aside for fitting hold one class, and the classes may not "
                    "come from the certified rows. List them, as in data.levels=[no,yes], or use more rows."
                )
        unfitted = Fitted(fit_encoding(fitting, likelihood), likelihood)
    return dataclasses.replace(unfitted, described=dict(model)) if model else unfitted, fitting, split


def batch_of(data: Dataset, unfitted: Fitted) -> Batch:
    """A class that the model does not know becomes −1, on which it always errs."""
    encoding, dtype = unfitted.encoding, jax.dtypes.canonicalize_dtype(np.float64)
    return encoding.rows(data, dtype), encoding.labels(
        data.target, dtype
    ) if encoding.classes is None else encoding.target.codes(data.target)


def certify_table(
    data: Dataset,
    plan: Plan,
    likelihood: str = "auto",
    prior: Any = None,
    model: Mapping[str, Any] | None = None,
    levels: Any = (),
) -> tuple[Fitted, Any, Split]:
    """`model` names one other than the linear default."""
    carried = prior if isinstance(prior, CarriedPrior) else None
    check_options(carried.options if carried else (), [Option.HOLD_OUT])
    unfitted, fitting, split = unfitted_for(data, plan, likelihood, carried, model, levels)
    certified = data.take(split.certified)
    with in_float64():
        init, rows, known = (
            unfitted.model.init(key_for(plan.seed, "init")),
            batch_of(certified, unfitted),
            batch_of(fitting, unfitted),
        )
        risk = Risk.of(unfitted.model, plan.loss, plan.floor, init, rows)
        floor = plan.floor if risk.name == "log_loss" else None
        if plan.method == "hold_out" and unfitted.described["name"] == "auto" and risk.custom is None:
            usable = fitting if carried is None else fitting.take(known[1] >= 0)
            fitted = fit_table(usable, likelihood, prior, levels=levels, seed=plan.seed).fitted
            certificate: Any = plan.held_out(
                risk.of_probabilities(fitted.probabilities(certified), rows[1]), risk, rows[1], certified.groups
            )
            certificate = dataclasses.replace(certificate, repeated_share=repeated_share(rows, known))
            fitted = dataclasses.replace(fitted, site=None)
        else:
            check_options(carried.options if carried else (), [Option.PAC_BAYES])
            error = carried.record.held_out_error if carried else None
            if risk.name == "error" and error is not None:
                plan = dataclasses.replace(
                    plan, certifier=dataclasses.replace(plan.certifier, expected_risk=np.asarray(error))
                )
            certificate, thetas = plan.run(
                key_for(plan.seed, "fit"), risk, init, known, rows, certified.groups, carried and carried.density
            )
            randomised = certificate.posterior.flat_gaussian(init) if plan.method == "pac_bayes" else None
            fitted = dataclasses.replace(
                unfitted, thetas=jax.device_get(named_parameters(thetas)), randomised=jax.device_get(randomised)
            )
            words = carried.description if carried else f"a prior fitted to {len(fitting):,} of the rows"
            known_encoding = carried.encoding if carried else None
            fitted = described(
                fitted, data, words, "training on its certificate", with_variances=False, known=known_encoding
            )
        certificate = certificate.reported()
    about = fitted.about.but(floor=floor, certificate=Certified.model_validate(certificate_json(certificate)))
    return dataclasses.replace(fitted, about=about), certificate, split
