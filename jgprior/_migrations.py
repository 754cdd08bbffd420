"""What earlier releases stored, as today's formats. No other module knows how those differed.

A saved model or a prior file is a JSON header and arrays, and each function here returns both in today's form. A run
folder is not rewritten: it resumes under the rules that it began with.

| format | version | brought |
| --- | --- | --- |
| run folder | 2 | the estimators' defaults, and a prior file's λ in the config |
| | 3 | dates as numbers |
| | 4 | missing inputs filled from the others; how the table was read, in the model |
| prior file | 2 | λ and the tilt's weight in the header; mixtures of Gaussians, which may have networks |
| | 3, 4 | curves; then dates, time and warps |
| | 5 | populations in place of those Gaussians |
| saved model | 2, 3, 4 | all groups; curves; then dates, time and warps |
| | 5 | one layout for one group and for all, under populations |

JAX is loaded only where Gaussians have to be converted.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jgprior._files import prefixed, under

if TYPE_CHECKING:
    from jgprior.models.likelihoods import Likelihood
    from jgprior.priors.gaussians import Gaussians
    from jgprior.priors.populations import Population, Submodel

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]
Networks = list[str | None]

_POPULATIONS = 5
"""The version of priors and of models that brought them."""
_PRIOR_KINDS = {
    "the default prior, which shrinks the coefficients as far as the rows suggest": "default",
    "a wide normal prior": "wide",
}
_QUOTING = re.compile(r"These groups are kept apart|Column .* outside the training")
_KEYWORDS = "varying", "flexible", "start", "covariates", "center_scale", "spread_scale", "warp"


class FolderRules(NamedTuple):
    """What a run folder's version says of its trials."""

    has_estimators: bool
    """Without them the commands spell out a prior and a method, λ = 1 means unset, and a grid costs a bound nothing."""
    has_dates: bool
    imputes: bool
    samples_networks: bool
    has_references: bool
    quickstart: str
    """The shipped config that has the trials of its quickstart."""


def folder_rules(version: int) -> FolderRules:
    is_recent = version > 3
    return FolderRules(
        version > 1, version > 2, is_recent, is_recent, is_recent, "quickstart" if version > 2 else "clinics"
    )


def trial_of_folder(details: Header, manifest: Mapping[str, Any]) -> Header:
    """The header of a trial's model. Before version 4, only the config said how its table was read."""
    if manifest["format_version"] > 3:
        return details
    data = manifest["config"].get("data", {})
    read = data.get("read", {})
    missing = None if read.get("missing") is None else list(map(str, read["missing"]))
    reading = {"missing": missing, "has_header": read.get("header_row") != 0, "weight": data.get("weight")}
    return details | {"encoding": {"reading": reading} | details["encoding"]}


def _likelihood(name: str | None, shapes: Mapping[str, Sequence[int]]) -> "Likelihood":
    """One whose θ has these shapes, and whose noise is normal if that of `name` is."""
    from jgprior.models import likelihoods

    if "log_gaps" in shapes:
        return likelihoods.named("ordinal", shapes["log_gaps"][0] + 2)
    if "log_scale" in shapes:
        return likelihoods.named("normal" if name in (None, "auto") else name)
    return likelihoods.named("classes", shapes["bias"][0] if shapes["bias"] else 2)


def _gaussians(shapes: Mapping[str, Sequence[int]], arrays: Arrays) -> "Gaussians":
    from jgprior.priors.population_arrays import gaussians_from

    return gaussians_from(arrays, {name: np.broadcast_to(0.0, shape) for name, shape in shapes.items()})


def _population(likelihood: "Likelihood", grid: "Gaussians", *, is_curve: bool) -> "Population":
    """Of Gaussians that differ only in their level of noise, and in how the coefficients' sds follow that."""
    from jgprior.models.layout import dispersion_by_name, has_noise, layout_of
    from jgprior.priors.population_gaussians import level_mean, levels_of_variance
    from jgprior.priors.populations import NoiseLevels, Population, principal_root

    layout, weights, centre = layout_of(likelihood), grid.weights, grid.mean
    indices, noise = layout.coefficient_indices(len(centre)).ravel(), layout.outputs
    roots = grid.roots[:, indices]
    levels = NoiseLevels(grid.sds[noise]) if has_noise(likelihood) else None
    if levels is not None and likelihood.is_normal:
        offsets = grid.means[:, noise] - centre[noise]
        log_sds = np.log(np.linalg.norm(roots[:, 0], axis=-1))
        tie = weights * offsets @ (log_sds - weights @ log_sds) / (weights @ offsets**2 + 1e-12)
        levels = levels_of_variance(levels.spread**2, tie)
        centre[noise] -= level_mean(levels.freedom)
        roots = roots * np.exp(-tie * (offsets + level_mean(levels.freedom)))[:, None, None]
    covariance = np.tensordot(roots * weights[:, None, None], roots, ((0, 2), (0, 2)))
    mean = centre[indices].reshape(-1, *likelihood.output_shape)
    root = principal_root(covariance, len(indices)).reshape(*mean.shape, -1)
    dispersion = dispersion_by_name(likelihood, centre[layout.dispersion_slice])
    return Population(mean, root, dispersion, None if is_curve else levels)


def _guessed(likelihood: "Likelihood", gaussians: "Gaussians", *, is_curve: bool) -> "Submodel":
    """As a model of all groups read a prior: each grid of Gaussians with one mean and a rising ln σ is a population."""
    from jgprior.models.layout import has_noise, layout_of
    from jgprior.priors.populations import Submodel, stacked

    layout, changes = layout_of(likelihood), np.diff(gaussians.means, axis=0)
    starts_anew = np.ones(len(changes), bool)
    if has_noise(likelihood):
        indices = layout.coefficient_indices(changes.shape[1]).ravel()
        starts_anew = changes[:, indices].any(1) | (changes[:, layout.outputs] <= 0)
    grids = np.split(np.arange(len(gaussians.means)), np.flatnonzero(starts_anew) + 1)
    log_weights = np.array([np.logaddexp.reduce(gaussians.log_weights[grid]) for grid in grids])
    populations = [_population(likelihood, gaussians.take(grid), is_curve=is_curve) for grid in grids]
    return Submodel.of_prior(log_weights, stacked(populations))


def _direct(likelihood: "Likelihood", gaussians: "Gaussians", *, is_curve: bool) -> "Submodel":
    from jgprior.priors.population_gaussians import submodel_of

    return submodel_of(likelihood, gaussians, is_linear=not is_curve)


def _with_the_rest(submodel: "Submodel", member: Arrays) -> Arrays:
    """Its arrays, with the network, the process and the warp of the member that it came from."""
    from jgprior.priors.population_arrays import submodel_arrays

    arrays = submodel_arrays(submodel) | prefixed("features/", under(member, "warp/"))
    arrays |= {name: array for name, array in member.items() if name.startswith(("projection", "power", "amounts/"))}
    return arrays | _process(member, submodel.num_components)


def _process(arrays: Arrays, count: int) -> Arrays:
    if "process/clock" not in arrays:
        return {}
    process = {
        name: np.broadcast_to(arrays[f"process/{name}"], (count, 2)) for name in ("log_amplitudes", "log_lengths")
    }
    return prefixed("process/", process) | {"time_index": np.asarray(round(arrays["process/clock"].ravel()[0]) - 1)}


def _packed(submodels: Sequence[Arrays]) -> Arrays:
    return {f"{index}/{name}": array for index, each in enumerate(submodels) for name, array in each.items()}


def _as_populations(header: Header, arrays: Arrays, convert: Callable[..., "Submodel"]) -> tuple[Networks, Arrays]:
    """The networks' names and the submodels' arrays, from a prior's Gaussians."""
    source, base = header["source"], header["base"]
    described = base.get("members", [{"network": None, "shapes": header["shapes"]}])
    networks, submodels = [], []
    for index, each in enumerate(described):
        member = under(arrays, f"{index}/") if "members" in base else arrays
        likelihood = _likelihood(source.get("likelihood"), each["shapes"])
        pieces = [_gaussians(each["shapes"], member)]
        ends_vague = source.get("vague") and index == len(described) - 1
        if ends_vague and len(pieces[0].means) > 1:  # a vague component is now a submodel of its own
            pieces = [pieces[0].take(slice(-1)), pieces[0].take([-1])]
        for piece in pieces:
            networks.append(each["network"])
            submodels.append(_with_the_rest(convert(likelihood, piece, is_curve="curve" in source), member))
    return networks, _packed(submodels)


def prior_header(header: Header) -> Header:
    if header["format_version"] > 1:
        return header
    source = dict(header.get("source") or {})  # `learn-prior` kept these among its notes
    learned = source if "tilt_weight" in source else {}
    facts = {"lam": learned.get("lam", 1.0), "tilt_weight": learned.get("tilt_weight", 0.0)}
    return header | facts | {"checksums": [*header["checksums"], *source.pop("checksums", ())], "source": source}


def prior_base(header: Header, arrays: Arrays, *, for_tables: bool) -> tuple[Header, Arrays]:
    """`arrays` are the base's. Gaussians alone are a density as they stand, so they are converted only `for_tables`."""
    kind = header["base"]["kind"]
    is_flattened = kind == "gaussians" and header["format_version"] < _POPULATIONS and "method" in header["source"]
    if not (kind == "flexible" or (for_tables and is_flattened)):
        return header["base"], arrays
    networks, arrays = _as_populations(header, arrays, _direct)
    return {"kind": "populations", "networks": networks}, arrays


def _about(header: Header) -> Header:
    about = dict(header.get("about", {}))
    about["input_variances"] = about.pop("doubts", about.get("input_variances", {}))
    quoting = [line for line in (*header["warnings"], *about.get("advice", ())) if _QUOTING.match(line)]
    return {"prior_kind": _PRIOR_KINDS.get(about.get("prior", "")), "private": quoting} | about


def _certified(arrays: Arrays) -> Arrays:
    """A run folder of version 1 kept a certificate's posterior as a family, leaf by leaf."""
    flat = lambda prefix: np.concatenate([np.ravel(leaf) for leaf in under(arrays, prefix).values()])
    return {"centre": flat("loc."), "root": np.linalg.inv(arrays["root"]) if "root" in arrays else flat("scale.")}


def _of_all_groups(header: Header, arrays: Arrays) -> tuple[Networks, Arrays]:
    learned = under(arrays, "part/")
    if learned:
        kept = {name: array for name, array in learned.items() if not name.startswith(("own/", "process/", "doubts"))}
        renamed = prefixed("dispersion/", under(learned, "own/")) | {"mean_roots": learned["doubts"]}
        return [None], _packed([kept | renamed | _process(learned, len(learned["log_weights"]))])
    prior = prior_header(json.loads(arrays["carried/header"].tobytes()))
    if prior["base"]["kind"] in ("gaussians", "flexible"):
        return _as_populations(prior, under(arrays, "carried/base/"), _guessed)
    # Its own members are then the prior's Gaussians.
    as_prior = prior | {"base": {"members": header["members"]}, "source": {"likelihood": header["likelihood"]}}
    return _as_populations(as_prior, under(arrays, "member/"), _guessed)


def _of_one_group(header: Header, arrays: Arrays) -> tuple[Networks, Arrays]:
    """Its members, or a curve's draws, are the posterior already."""
    from jgprior.priors.population_gaussians import point_masses

    submodels, is_curve = [], "curve" in header["about"]
    for index, each in enumerate(header["members"]):
        member, likelihood = under(arrays, f"member/{index}/"), _likelihood(header["likelihood"], each["shapes"])
        submodel = _direct(likelihood, _gaussians(each["shapes"], member), is_curve=is_curve)
        if header["has_thetas"]:
            thetas = under(arrays, "theta/")
            draws = np.hstack([thetas[name].reshape(len(thetas[name]), -1) for name in sorted(thetas)])
            submodel = point_masses(likelihood, draws)
        submodels.append(_with_the_rest(submodel, member))
    return [each["network"] for each in header["members"]], _packed(submodels)


def _rows_of_one_group(header: Header, series: Arrays, num_features: int) -> Arrays:
    no_rows: Arrays = {"x": np.zeros((0, num_features)), "codes": np.zeros((0, 1), int)}
    no_rows |= dict.fromkeys(("y", "column", "weights"), np.zeros(0))
    if not series:
        return prefixed("first/", no_rows) | prefixed("later/", no_rows)
    rows = {name: series[name] for name in ("x", "y", "column", "weights")} | {
        "codes": np.zeros((len(series["y"]), 1), int)
    }
    widening = np.exp(series["log_noise"])
    is_normal = header["likelihood"] in ("auto", "normal")
    rows |= {"column": rows["column"] * widening} if is_normal else {"weights": rows["weights"] / widening**2}
    return prefixed("first/", no_rows) | prefixed("later/", rows)


def saved_model(header: Header, arrays: Arrays, num_features: int) -> tuple[Header, Arrays]:
    """`num_features` is that of its encoding, which no version changed."""
    if "has_thetas" in header:
        return header, arrays
    is_version_1 = "about" not in header
    defaults = {"likelihood": "auto", "members": [], "has_thetas": header.get("by_thetas", True)}
    header, arrays = defaults | header | {"about": _about(header)}, dict(arrays)
    if is_version_1 and under(arrays, "posterior/"):
        arrays |= prefixed("randomised/", _certified(under(arrays, "posterior/")))
    first = under(arrays, "member/0/")
    is_plain = len(header["members"]) == 1 and first.keys() == {"log_weights", "means", "roots"}
    if is_plain:
        arrays |= prefixed("gaussians/", first)
    if "grouping" in header:
        grouping = dict(header["grouping"])
        keywords = {name: grouping.pop(name) for name in _KEYWORDS if name in grouping}
        header["grouping"] = grouping | {"keywords": keywords}
        networks, submodels = _of_all_groups(header, arrays)
        rows = {name: array for name, array in arrays.items() if name.startswith(("first/", "later/"))}
    elif header["members"] and (not is_plain or "curve" in header["about"]):
        networks, submodels = _of_one_group(header, arrays)
        rows, header["has_thetas"] = _rows_of_one_group(header, under(arrays, "series/"), num_features), False
    else:
        return header, arrays
    header["groups"] = {"networks": networks, "lam": 1.0, "tilt": 0.0, "sampled": {}}
    return header, arrays | prefixed("groups/", prefixed("submodels/", submodels) | rows)
