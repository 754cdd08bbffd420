"""A fitted model as a header and arrays, and whatever has been saved as the object that it was."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jgprior import _catalog as catalog
from jgprior import _migrations
from jgprior._core.gaussian import Gaussian
from jgprior._core.precision import in_float64
from jgprior._core.trees import from_named
from jgprior._files import prefixed, under
from jgprior.data.encoding import Encoding
from jgprior.data.factors import Factor
from jgprior.errors import InputError
from jgprior.estimators.inputs.setting import likelihood_of
from jgprior.estimators.records import About, Grouping
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.results.stored_curves import WITHOUT_CODE, curve_of
from jgprior.grouped.posterior.conditioning import GroupPosterior
from jgprior.grouped.posterior.history import History
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.posterior.linked import LinkedGroups
from jgprior.grouped.posterior.sampling import Sampled
from jgprior.grouped.posterior.states import States
from jgprior.inference.linear import Site
from jgprior.models.layout import linear_like
from jgprior.models.table import Table
from jgprior.priors import population_arrays
from jgprior.priors.files import Archive
from jgprior.priors.populations import Submodel
from jgprior.store.models import FORMAT_VERSION, StoredModel, read_model

Arrays = dict[str, np.ndarray]
PathLike = str | os.PathLike[str]
_ROW_FIELDS = Table._fields[:5]
_WITHHELD = (
    "Some groups were kept apart though their labels differ only by case, spaces or a full stop. A saved model holds "
    "no labels; the fit's own warnings name them."
)


def shareable(fitted: Fitted) -> Fitted:
    """Without what was noted about its table's labels and cells. A model that holds its rows stays as it is."""
    if fitted.factors or (fitted.groups is not None and fitted.groups.history.num_rows):
        return fitted
    about, private = fitted.about, {*fitted.about.notes, *(fitted.about.private or ())}
    warnings = dict.fromkeys(_WITHHELD if line in private else line for line in fitted.warnings)
    advice = tuple(line for line in about.advice if line not in private)
    return fitted.but(about=about.but(notes=(), advice=advice, private=()), warnings=tuple(warnings))


def _groups_as_stored(posterior: GroupPosterior, *, with_states: bool) -> tuple[dict[str, Any], Arrays]:
    """A model of all groups keeps its rows, from which the states follow."""
    networks, arrays = population_arrays.pack(posterior.submodels)
    header: dict[str, Any] = {"networks": networks}
    arrays, history = prefixed("submodels/", arrays), posterior.history
    later = Table.joined(history.first.take(slice(0)), *history.later)
    for name, rows in {"first/": history.first, "later/": later}.items():
        arrays |= prefixed(name, {field: getattr(rows, field) for field in _ROW_FIELDS})
    if isinstance(posterior, IndependentGroups):
        header |= {"lam": posterior.lam, "tilt": posterior.tilt, "sampled": {}}
        for group, sampled in posterior.sampled.items():
            networks, of_group = population_arrays.pack(sampled.submodels)
            header["sampled"][str(group)] = {"networks": networks, "problems": sampled.problems}
            arrays |= prefixed(f"sampled/{group}/", of_group)
        for index, states in enumerate(posterior.states if with_states else ()):
            arrays |= prefixed(f"states/{index}/", states.take([0])._asdict())
    return header, arrays


def stored(fitted: Fitted, carried: CarriedPrior | None = None) -> StoredModel:
    """`carried` is the prior that one group was fitted under."""
    header = {
        "format_version": FORMAT_VERSION,
        "encoding": fitted.encoding.to_json(),
        "model": fitted.described,
        "likelihood": fitted.likelihood_name,
        "has_thetas": fitted.thetas is not None,
        "about": fitted.about.to_json(),
        "warnings": fitted.warnings,
    }
    prior = fitted.prior or carried
    arrays = prefixed("theta/", fitted.thetas or {}) | prefixed("carried/", prior.packed() if prior else {})
    arrays |= prefixed("mode/", fitted.mode or {})
    if fitted.gaussians is not None:
        arrays |= prefixed("gaussians/", population_arrays.gaussian_arrays(fitted.gaussians))
    if fitted.groups is not None:
        header["groups"], of_groups = _groups_as_stored(fitted.groups, with_states=not fitted.factors)
        arrays |= prefixed("groups/", of_groups)
    if fitted.grouping is not None:
        header |= {"grouping": fitted.grouping.to_json(), "factors": [factor.to_json() for factor in fitted.factors]}
    if fitted.reach is not None:
        arrays["rows/reach"] = fitted.reach
    if fitted.site is not None:
        arrays |= prefixed("site/", fitted.site._asdict())
    if fitted.randomised is not None:
        arrays |= prefixed("randomised/", {"centre": fitted.randomised.centre, "root": fitted.randomised.root})
    return StoredModel(header, arrays)


def _groups_from(header: Mapping[str, Any], arrays: Arrays, fitted: Fitted, network: Any) -> GroupPosterior:
    def submodels(networks: Sequence[str | None], prefix: str) -> tuple[Submodel, ...]:
        unpacked = population_arrays.unpack(networks, under(arrays, prefix), network)
        return unpacked if fitted.curve is None else tuple(each._replace(predictor=fitted.curve) for each in unpacked)

    likelihood, whole = fitted.likelihood, submodels(header["networks"], "submodels/")
    history = History.of(Table(**under(arrays, "first/"))).extended(Table(**under(arrays, "later/")))
    rows = history.rows
    counts = [len(np.bincount(codes)) for codes in rows.codes.T]
    is_whole = not fitted.factors or counts == [len(factor.labels) for factor in fitted.factors]
    if not is_whole or rows.x.shape[1] != fitted.encoding.num_features:
        raise ValueError("its rows do not fit its groups and columns")
    if fitted.grouping is not None and fitted.grouping.blocks:
        return LinkedGroups(likelihood, (whole[0],), history, fitted.grouping.blocks)
    known = None
    if not fitted.factors:
        states = [States(**leaves) for index in range(len(whole)) if (leaves := under(arrays, f"states/{index}/"))]
        known = IndependentGroups.of_states(likelihood, whole, history, states).known
    sampled = {
        int(group): Sampled(submodels(each["networks"], f"sampled/{group}/"), tuple(each["problems"]))
        for group, each in header["sampled"].items()
    }
    return IndependentGroups(likelihood, whole, history, header["lam"], header["tilt"], sampled, known)


def _from_stored(
    header: Mapping[str, Any], arrays: Arrays, encoding: Encoding, source: object, like: Any, allow_code: bool
) -> Fitted:
    about = About.model_validate(header["about"])
    curve = None
    if about.curve is not None:
        curve = curve_of(about.curve, encoding, likelihood_of(header["likelihood"], encoding), source, like, allow_code)
    site, randomised, gaussians = (under(arrays, prefix) for prefix in ("site/", "randomised/", "gaussians/"))
    fitted = Fitted(
        encoding,
        header["likelihood"],
        header["model"],
        curve,
        about,
        tuple(header["warnings"]),
        thetas=under(arrays, "theta/") if header["has_thetas"] else None,
        mode=under(arrays, "mode/") or None,
        site=Site(**site) if site else None,
        randomised=Gaussian(**randomised) if randomised else None,
        reach=arrays.get("rows/reach"),
        factors=tuple(map(Factor.from_json, header.get("factors", ()))),
    )
    if "grouping" in header:
        prior = CarriedPrior.load(Archive(under(arrays, "carried/"), f"in {source}"), like, allow_code=allow_code)
        fitted = fitted.but(grouping=Grouping.model_validate(header["grouping"]), prior=prior)
    if gaussians:
        theta = linear_like(fitted.likelihood, fitted.model.num_features)
        fitted = fitted.but(gaussians=population_arrays.gaussians_from(gaussians, theta))
    if "groups" in header:
        network = None if like is WITHOUT_CODE else like
        fitted = fitted.but(groups=_groups_from(header["groups"], under(arrays, "groups/"), fitted, network))
    if fitted.thetas is not None and not (fitted.is_linear and fitted.described["name"] == "auto"):
        with in_float64():
            from_named(fitted.thetas, fitted.over_theta.like, 1)  # checks the shapes
    if fitted.has_only_thetas and not fitted.thetas:
        raise ValueError("it has no parameters")
    return fitted


def opened_with_prior(
    path: PathLike, *, like: Any = None, trial: str | None = None, allow_code: bool = False
) -> tuple[Fitted | CarriedPrior, Archive | None]:
    """As `opened`, and the file of any carried prior that a model holds."""
    model = read_model(path, trial)
    if model is None:
        return CarriedPrior.load(path, like, allow_code=allow_code), None
    try:
        name = model.header["model"]["name"]
        if catalog.is_import_path(name) and not allow_code:
            raise InputError(
                f"The model of {path} is the code {name}. If you trust it, add --allow-code (allow_code=True)."
            )
        encoding = Encoding.from_json(model.header["encoding"])
        header, arrays = _migrations.saved_model(*model, encoding.num_features)
        fitted = _from_stored(header, arrays, encoding, path, like, allow_code)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Fit the model again, into another place.") from None
    carried = under(model.arrays, "carried/")
    return fitted, Archive(carried, f"in {path}") if carried else None


def opened(
    path: PathLike, *, like: Any = None, trial: str | None = None, allow_code: bool = False
) -> Fitted | CarriedPrior:
    """A saved model, a trial of a run folder, or a prior file."""
    return opened_with_prior(path, like=like, trial=trial, allow_code=allow_code)[0]


def fitted_of(given: Any) -> Fitted:
    """Of a fitted estimator, or of the path of one."""
    fitted = opened(given) if isinstance(given, str | os.PathLike) else getattr(given, "fitted_", given)
    if not isinstance(fitted, Fitted):
        raise InputError(f"With no y, X must list fitted estimators or their paths, not a {type(fitted).__name__}.")
    return fitted
