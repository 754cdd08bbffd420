"""`load`: whatever was saved, as the estimator or the prior that it was."""

import contextlib
from typing import Any

from jgprior.errors import InputError
from jgprior.estimators.all_groups import GroupedClassifier, GroupedRegressor
from jgprior.estimators.inputs.frames import labels_of
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.groups import all_groups
from jgprior.estimators.results.io import opened_with_prior
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.scikit import Classifier, PathLike, Regressor


def load(path: PathLike, *, like: Any = None, trial: str | None = None, allow_code: bool = False) -> Any:
    """The estimator in a saved model or a `jgprior fit` folder, or the prior in a prior file.

    An estimator keeps its prior, likelihood, `levels` and `lam`, so that it can be fitted again.

    Args:
        like: The curve that it was learned with; or a network like a flexible prior's, if that was your own.
        trial: Which one, if the folder has several.
        allow_code: Import the folder's own model, or the curve that it names. Nothing else ever runs code.
    """
    fitted, prior_file = opened_with_prior(path, like=like, trial=trial, allow_code=allow_code)
    if isinstance(fitted, CarriedPrior):
        return fitted
    if fitted.factors:
        return _grouped_like(fitted)._adopt(fitted)
    carried = None
    with contextlib.suppress(InputError):  # the prior may need a network of the user's own that the model does not
        carried = CarriedPrior.load(prior_file, like, allow_code=allow_code) if prior_file else None
    estimator, about = (Regressor if fitted.encoding.classes is None else Classifier)(**_keywords(fitted)), fitted.about
    estimator.set_params(
        prior=carried or ("wide" if about.prior_kind == "wide" else None),
        lam=None if about.lam == (carried.lam if carried else 1) else about.lam,
    )
    if fitted.described["name"] == "mlp" and about.prior_kind == "default":
        estimator.set_params(model=fitted.described)
    estimator._carried = carried
    if estimator.prior is None and about.prior_kind != "default":
        estimator._lost_prior = about.prior or "a prior"
    return estimator._adopt(fitted)


def _keywords(fitted: Fitted) -> dict[str, Any]:
    """Those that say what the target is."""
    encoding, name, about = fitted.encoding, fitted.likelihood_name, fitted.about
    if encoding.classes is not None:
        levels = None if about.levels is None else labels_of(about.levels, about.classes or {}).tolist()
        return {"likelihood": "auto" if name == "classes" else name, "levels": levels}
    return {"likelihood": name} | ({encoding.role: encoding.extra.name} if encoding.role and encoding.extra else {})


def _grouped_like(fit: Fitted) -> GroupedClassifier | GroupedRegressor:
    _, grouping, prior = all_groups(fit)
    is_held = grouping.prior == "held"
    keywords = {
        "prior": prior if is_held else grouping.prior,
        "time": None if is_held else fit.about.time,
        "time_origin": "first" if fit.encoding.relative and not is_held else "calendar",
        "curve": fit.curve.function if fit.curve and grouping.keywords.get("start") else None,
        **grouping.keywords,
        **_keywords(fit),
    }
    by = grouping.by[0] if len(grouping.by) == 1 else list(grouping.by)
    if fit.encoding.classes is None:
        return GroupedRegressor(by, **keywords)
    keywords.pop("warp", None)
    return GroupedClassifier(by, **keywords)
