"""The scikit-learn estimators. They only turn X and y into a table, and hand it to the code that the commands use."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from jgprior import _defaults
from jgprior._core.checks import check_counts
from jgprior.data.dataset import Dataset
from jgprior.data.frames import to_pandas
from jgprior.errors import InputError
from jgprior.estimators.diagnostics import advice
from jgprior.estimators.fits import assessment, blas
from jgprior.estimators.fits.fitting import fit_table
from jgprior.estimators.inputs.frames import announce, labelled, labels_of, new_data, seed_of, training_data
from jgprior.estimators.inputs.setting import ROLES, check_rows, fit_encoding, likelihood_name
from jgprior.estimators.records import About
from jgprior.estimators.results import draws, io, profiles
from jgprior.estimators.results.cautions import cautions
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import FROM_ARRAYS, CarriedPrior, is_from_arrays
from jgprior.models import likelihoods
from jgprior.store.models import write_model

PathLike = str | os.PathLike[str]


class _Estimator(BaseEstimator):
    prior: Any
    likelihood: str
    random_state: Any
    lam: float | None
    vague: float
    method: Any
    model: Any
    fitted_: Fitted
    _carried: CarriedPrior | None = None
    """What the fit was under, with any vague component."""
    _lost_prior: str | None = None
    """In words: the prior of a loaded model whose file does not hold it."""
    _named_prior = "wide"
    """The one text that is no file's path."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _table(self, X: Any, y: Any, has_classes: bool, **keywords: Any) -> tuple[Dataset, About, str, Any]:
        """The rows, what is noted about them, the likelihood, and the prior."""
        prior, roles = self.prior, {role: getattr(self, role, None) for role in ROLES}
        if prior is None and self._lost_prior:
            warning = (
                f"The loaded model was fitted under {self._lost_prior}, which its file does not hold, so this fit is "
                "under the default prior. To use another, call set_params(prior=...)."
            )
            announce([warning], [])
        is_file = isinstance(prior, str | os.PathLike) and prior != self._named_prior
        if not (is_file or prior is None or isinstance(prior, CarriedPrior | str)):
            raise InputError(
                f"`prior` must be None, {self._named_prior!r}, what learn_prior returns, or a prior file's path, not a "
                f"{type(prior).__name__}."
            )
        carried = CarriedPrior.unloaded(prior) if is_file else prior if isinstance(prior, CarriedPrior) else None
        known = carried.encoding if carried else None
        role = next((role for role, name in roles.items() if name is not None), None)
        name = self.likelihood if known else likelihood_name(self.likelihood, role, has_classes)
        if has_classes != (known.classes is not None if known else likelihoods.family_named(name).has_classes):
            raise InputError(
                f"That {'prior' if known else 'likelihood'} is for a {'Regressor' if has_classes else 'Classifier'}. "
                "Use one."
            )
        names = carried.record.input_names if carried and known else None
        if known and names is None:  # only one column can be told by its position
            names = tuple(known.by_name) if len(known.by_name) == 1 else ()
        data, naming = training_data(X, y, name, roles, known=known, names=self._array_names(X, names), **keywords)
        if is_file:
            is_raw = known is None and is_from_arrays(prior)
            data = dataclasses.replace(data, notes=(*data.notes, *([FROM_ARRAYS] if is_raw else [])))
            prior = CarriedPrior.load(
                prior, getattr(self, "curve", None), known or fit_encoding(data, name, is_raw=is_raw)
            )
        if carried and naming.classes is not None:
            naming = naming.but(classes={**(carried.record.classes or {}), **naming.classes})
        return data, About(from_frame=to_pandas(X) is not None).named_as(naming), name, prior

    def _array_names(self, X: Any, of_prior: Sequence[str] | None) -> Sequence[str] | None:
        """What to call the columns of X if it is an array."""
        return of_prior

    def _fit(self, data: Dataset, about: About, name: str, prior: Any, levels: Sequence[str] = ()) -> Self:
        with blas.for_table(data.features.size):
            options: Any = {"lam": self.lam, "vague": self.vague, "method": self.method, "levels": levels}
            fit = fit_table(data, name, prior, seed=seed_of(self.random_state), model=self.model, **options)
            notes = [*data.notes, *fit.notes]
            if fit.prior is None and self.likelihood == "auto" and not data.role:
                notes += advice.on_target(data)
            if fit.prior is None and len(data) >= advice.LEAST_ROWS:
                notes += assessment.notes_on_residuals(assessment.cross_validated(fit))
        announce(advice.on_unused({"vague": self.vague and not fit.prior}, advice.NO_PRIOR), [])
        self._carried = fit.prior
        return self._adopt_fit(fit.fitted, about, notes)

    def _adopt_fit(self, fitted: Fitted, of_table: About, notes: Sequence[str]) -> Self:
        about = fitted.about.named_as(of_table).but(from_frame=of_table.from_frame, advice=tuple(notes))
        return self._adopt(fitted.but(about=about), speak=True)

    def _adopt(self, fitted: Fitted, *, speak: bool = False) -> Self:
        self.fitted_, self.warnings_, self.notes_ = fitted, list(fitted.warnings), list(fitted.about.advice)
        names = self._names or list(fitted.encoding.by_name)
        self.n_features_in_ = len(names)
        self.__dict__.pop("feature_names_in_", None)
        if fitted.about.from_frame:
            self.feature_names_in_ = np.array(names, object)
        if speak:
            announce(self.warnings_, self.notes_)
        return self

    @property
    def _names(self) -> list[str]:
        return list(self.fitted_.about.input_names or ())

    def _rows(self, X: Any, y: Any = None) -> Dataset:
        check_is_fitted(self)
        data = new_data(X, self.fitted_.encoding, self._names, type(self).__name__, y, self.fitted_.label_columns)
        surprises, far = cautions(self.fitted_, data)
        announce([*(f"The fit was flagged: {line}" for line in self.fitted_.warnings), *far], surprises)
        return data

    def losses(self, X: Any, y: Any) -> np.ndarray:
        """−ln of each row's predictive density or probability, in the target's own units."""
        data = self._rows(X, y)
        if self.fitted_.encoding.classes is None:
            check_rows(data, self.fitted_.likelihood)
        return self.fitted_.losses(data)

    def summary(self, mass: float = _defaults.MASS) -> pd.DataFrame:
        """The coefficients in the columns' own units, on the link scale, with central intervals and any ratios."""
        check_is_fitted(self)
        return self.fitted_.summary(mass)

    def sample(self, num: int, random_state: Any = None) -> pd.DataFrame:
        """`num` joint draws of the terms of `summary`, which are its columns. Without `random_state` they are fresh."""
        check_is_fitted(self)
        return draws.coefficients(self.fitted_, num, random_state)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = None, noise: bool = False) -> np.ndarray:
        """Draws that are joint over the rows and their groups, as [rows, n_samples].

        Args:
            random_state: Without one, the draws are fresh each time.
            noise: Whether to draw targets, or only each row's expected target. For two classes that is the second's
                probability; for more it is all of theirs, as [rows, classes, n_samples] in the order of `classes_`.
        """
        data = self._rows(X)
        return self._as_given(draws.targets(self.fitted_, data, n_samples, random_state, noise=noise))

    def _as_given(self, drawn: np.ndarray) -> np.ndarray:
        return drawn

    def profile(self, mass: float = _defaults.MASS) -> pd.DataFrame:
        """The curve along each numeric input, as in `CarriedPrior.profile`. A grouped model gives a new group's."""
        check_is_fitted(self)
        return profiles.profile(self.fitted_.of_one_group, mass)

    @property
    def likelihood_parameters_(self) -> dict[str, float]:
        """The noise, dispersion or shape, at the posterior's centre; and those of any process in time or warp."""
        check_is_fitted(self)
        return self.fitted_.parameters

    def save(self, path: PathLike) -> None:
        """As one file of plain arrays, with any carried prior. `load` and `jgprior predict` open it.

        It holds no labels of groups. It holds rows only over time, or under a curve that reads a group's history.
        """
        check_is_fitted(self)
        write_model(path, io.stored(io.shareable(self.fitted_), self._carried))

    def to_arviz(
        self, X: Any = None, y: Any = None, num_draws: int = _defaults.NUM_AVERAGED, random_state: Any = None
    ) -> Any:
        """Draws of the terms of `summary`, as two chains. With the training rows, also what `loo` needs.

        They are drawn afresh unless `random_state` is given. A sampler's own draws come in random order, so that two
        fits can be compared draw by draw; its convergence was checked by the fit, and cannot be from these.
        """
        from jgprior.interop.arviz_export import from_groups

        check_is_fitted(self)
        check_counts(num_draws=num_draws)
        fitted, thetas = self.fitted_, self.fitted_.draws(num_draws, random_state)
        by_chain = lambda values: np.asarray(values)[: len(thetas) // 2 * 2].reshape(
            2, len(thetas) // 2, *np.shape(values)[1:]
        )
        terms = fitted.terms.values(thetas)
        groups = {"posterior": {str(name): by_chain(values) for name, values in terms.items()}}
        if y is not None:
            if not all(submodel.is_plain or fitted.curve for submodel in fitted.submodels) or fitted.about.time:
                raise InputError(
                    "Under a flexible prior or one over time, the coefficients' draws are not the whole model, so they "
                    "have no log-likelihood. Leave out X and y."
                )
            data, encoding = self._rows(X, y), fitted.encoding
            losses = draws.losses_at(fitted, thetas, fitted.encoded(data), encoding.labels(data.target))
            groups["log_likelihood"] = {"y": by_chain(-losses.T - np.log(encoding.target.scale))}
        return from_groups(groups)


def class_labels(y: Any) -> np.ndarray:
    series = to_pandas(y)
    values = np.asarray(y if series is None else series)
    is_numbers = values.dtype.kind in "fc" and values.size and np.isfinite(values).all()
    if is_numbers and type_of_target(values).startswith("continuous"):
        raise InputError(
            "Unknown label type: continuous. For numbers use Regressor; for classes, make y categorical or text."
        )
    return values


def levels_for(y: np.ndarray, levels: Any) -> tuple[Any, list[str]]:
    """As y spells them, and any note. Meta-estimators replace each label by its position among the sorted ones."""
    labels = labelled(levels)
    if not labels or y.dtype.kind not in "iu" or not y.size or {str(label) for label in np.unique(y)} <= set(labels):
        return levels, []
    if y.min() < 0 or y.max() != len(labels) - 1:  # a level may be absent, which moves the positions
        return levels, []
    ordered = np.array(list(labels.values()))
    return np.argsort(np.argsort(ordered)), [
        f"y has numbers in place of the levels. As from a meta-estimator, 0 to {len(labels) - 1} are read as the "
        f"sorted labels, {np.sort(ordered).tolist()}. If they follow the levels' own order, leave `levels` out."
    ]


class Classifier(ClassifierMixin, _Estimator):
    """Logistic, softmax or ordinal regression on a table, with a prior that can come from earlier groups.

    X is a pandas or Polars frame, with text, categories and missing values, or an array. After `fit`,
    `.warnings_` and `.notes_` list what was also raised as `FitWarning` and `FitNote`.

    Args:
        prior: None for the default, `"wide"`, what `learn_prior` returns, or the path of a prior file.
        likelihood: `"auto"` or `"ordinal"`.
        levels: The classes, from the lowest. Without it, ordinal ones follow an ordered categorical, or else numeric
            order. `.levels_` has that order, whereas `.classes_` and the columns of `predict_proba` are sorted.
        lam: λ, the power of the likelihood. The default is the prior's own, or 1.
        vague: The weight of a wide component to add to a carried prior.
        model: `"mlp"` samples a small Bayesian network, which has predictions and no coefficients. To set
            its arguments, give `{"name": "mlp", "args": {"width": 32}}`.
        method: Any `Method`, such as `jg.inference.NUTS()`, in place of the fast solver.
        certify: `"pac_bayes"` or `"hold_out"`: train for a certificate of the error rate, kept as `.certificate_`.
        delta: The chance that the certificate may fail.

    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> Classifier().fit(X[:400], y[:400]).score(X[400:], y[400:]) > 0.95
    True
    """

    def __init__(
        self,
        prior: Any = None,
        likelihood: str = "auto",
        random_state: Any = 0,
        *,
        lam: float | None = None,
        vague: float = 0.0,
        method: Any = None,
        certify: str | None = None,
        delta: float = _defaults.DELTA,
        levels: Any = None,
        model: Any = "auto",
    ) -> None:
        self.levels, self.model = levels, model
        self.prior, self.likelihood, self.random_state = prior, likelihood, random_state
        self.lam, self.vague, self.method, self.certify, self.delta = lam, vague, method, certify, delta

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """`groups`, labels or a column's name, keeps a subject's rows in one fold and makes it a certificate's unit."""
        values, plan = class_labels(y), None
        if self.certify and self.model != "auto":
            raise InputError("`certify` is for the linear model. For a network's certificate, use jg.certify.")
        if self.certify:
            from jgprior.estimators.fits.certifying import Plan, certify_table

            method = "pac_bayes" if self.certify is True else self.certify
            plan = Plan.of(
                method, seed_of(self.random_state), delta=self.delta, has_prior=self.prior not in (None, "wide")
            )
        levels, notes = levels_for(values, self.levels)
        data, about, name, prior = self._table(
            X, y, True, weights=sample_weight, groups=groups, judges=plan and plan.judges, levels=levels
        )
        data, listed = dataclasses.replace(data, notes=(*data.notes, *notes)), tuple(labelled(levels))
        announce(self._on_unused(prior, listed), [])
        self.__dict__.pop("certificate_", None)
        if plan is None:
            return self._fit(data, about, name, prior, listed)
        fitted, self.certificate_, _ = certify_table(data, plan, name, prior, levels=listed)
        self._carried = prior if isinstance(prior, CarriedPrior) else None
        return self._adopt_fit(fitted, about, data.notes)

    def _on_unused(self, prior: Any, levels: tuple[str, ...]) -> list[str]:
        known = prior.template.encoding.classes if isinstance(prior, CarriedPrior) else None
        warnings = advice.on_unused({"levels": levels and known and levels != known}, f"the prior's are {known}")
        if not self.certify:
            return warnings + advice.on_unused({"delta": self.delta != _defaults.DELTA}, "`certify` is not set")
        given = {"lam": self.lam is not None, "vague": self.vague, "method": self.method is not None}
        return warnings + advice.on_unused(given, "a certified model is trained in its own way")

    def _adopt(self, fitted: Fitted, *, speak: bool = False) -> Self:
        self.levels_ = labels_of(fitted.encoding.classes or (), fitted.about.classes or {})
        self._order = np.argsort(self.levels_)
        self.classes_ = self.levels_[self._order]
        super()._adopt(fitted, speak=speak)
        is_ordered = fitted.likelihood_name != "auto" and fitted.likelihood.is_ordered
        if is_ordered and (self.classes_ != self.levels_).any():
            self.notes_.append(
                f"The levels' order is {self.levels_.tolist()} (levels_), but classes_ and the columns of "
                f"predict_proba are sorted, as scikit-learn needs: {self.classes_.tolist()}. Inside a meta-estimator, "
                "give `levels`."
            )
            announce([], self.notes_[-1:])
        return self

    def _as_given(self, drawn: np.ndarray) -> np.ndarray:
        if drawn.ndim == 2:
            return self.levels_[drawn]
        return drawn[:, self._order[1] if len(self._order) == 2 else self._order]

    def predict_proba(self, X: Any) -> np.ndarray:
        """With a column for each of `classes_`."""
        data = self._rows(X)
        return self.fitted_.probabilities(data)[:, self._order]

    def predict(self, X: Any) -> np.ndarray:
        chosen = self.predict_proba(X).argmax(1)
        return self.classes_[chosen]

    def predict_randomised(self, X: Any, random_state: int | None = None) -> np.ndarray:
        """The predictor that a PAC-Bayes certificate covers: fresh parameters for every row."""
        data = self._rows(X)
        return self.classes_[self.fitted_.randomised_probabilities(data, random_state)[:, self._order].argmax(1)]

    def predict_interval(self, X: Any, mass: float = _defaults.MASS) -> np.ndarray:
        """For ordered classes: the lowest and highest level of a central interval, as [n, 2]."""
        data = self._rows(X)
        return self.levels_[self.fitted_.interval(data, mass)]


class Regressor(RegressorMixin, _Estimator):
    """A generalized linear model of a table, with a prior that can come from earlier groups.

    The other arguments are those of `Classifier`. The last four each name a column of X that is no input.

    Args:
        likelihood: normal, student_t, lognormal, gamma, poisson, negative_binomial, binomial or weibull. `"auto"` is
            the prior's, else the first that takes the column that is named, else normal.
        exposure: For counts.
        trials: For the binomial, whose target is the count of events.
        event: For the Weibull: 1 or True if the event was seen, else the time is censored.
        stderr: For normal estimates with known errors.

    >>> import pandas as pd
    >>> wards = pd.DataFrame({"years": [100.0, 300.0] * 5, "falls": [20, 60] * 5})
    >>> model = Regressor(exposure="years", prior="wide").fit(wards[["years"]], wards.falls)
    >>> model.predict(pd.DataFrame({"years": [50.0]})).round().tolist()
    [10.0]
    """

    def __init__(
        self,
        prior: Any = None,
        likelihood: str = "auto",
        random_state: Any = 0,
        exposure: Any = None,
        trials: Any = None,
        event: Any = None,
        stderr: Any = None,
        *,
        lam: float | None = None,
        vague: float = 0.0,
        method: Any = None,
        model: Any = "auto",
    ) -> None:
        self.prior, self.likelihood, self.random_state = prior, likelihood, random_state
        self.exposure, self.trials, self.event, self.stderr = exposure, trials, event, stderr
        self.lam, self.vague, self.method, self.model = lam, vague, method, model

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """A row of weight k counts as k rows. With a carried prior, X may have no rows."""
        return self._fit(*self._table(X, y, False, weights=sample_weight, groups=groups))

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean; with `return_std`, its standard deviation too, noise included."""
        data = self._rows(X)
        return self.fitted_.mean_and_sd(data) if return_std else self.fitted_.mean(data)

    def predict_interval(self, X: Any, mass: float = _defaults.MASS) -> np.ndarray:
        """A central interval from the predictive distribution's own quantiles, as [n, 2]."""
        data = self._rows(X)
        return self.fitted_.interval(data, mass)

    def predict_survival(self, X: Any, time: Any) -> np.ndarray:
        """For the Weibull: the probability of surviving beyond `time`, which is one number or one for each row."""
        data = self._rows(X)
        return self.fitted_.survival(data, time)
