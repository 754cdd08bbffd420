"""The prior file: one .npz archive of plain arrays, with a JSON header. It holds no rows and no code."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior import _migrations
from jgprior._core.batches import checksum, count_rows
from jgprior._core.trees import (
    flatten,
    flatten_samples,
    from_named,
    named_parameters,
    parameter_axis,
    ravel,
    take_sample,
    unflatten_samples,
)
from jgprior._core.types import Batch, LossFn, Penalty, Theta
from jgprior._files import read_arrays, under, write_arrays
from jgprior.errors import FitWarning, InputError
from jgprior.models.layers import Layer
from jgprior.models.simulators import SimulatedGap, gap_under
from jgprior.priors import population_arrays
from jgprior.priors.base import Flat, Prior
from jgprior.priors.families import DiagonalGaussian, FullGaussian, LayerwiseGaussian, LowRankGaussian
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.independent import Laplace, Normal
from jgprior.priors.last_layer import LastLayer
from jgprior.priors.mixture import Discrete, Mixture
from jgprior.priors.multivariate import MultivariateNormal
from jgprior.priors.population_gaussians import linear_gaussians
from jgprior.priors.populations import PopulationPosterior
from jgprior.priors.tilted import L1, Tilted, tilts, untilted
from jgprior.regularizers import JensenGap, LossVariance

FORMAT, FORMAT_VERSION = "jgprior prior", 2
TABLE_VERSION = 5
"""Of a prior for a table, with its encoding."""
_READABLE = (1, 2, 3, 4, 5)
_PRIVACY = "It holds no rows, but a flexible prior that was fitted to few rows may reveal something about them."
_MAX_DEPTH = 20
PathLike = str | os.PathLike[str]


class Archive(NamedTuple):
    """The arrays of a prior file that lies within another file. It serves wherever a path does."""

    arrays: Mapping[str, Any]
    name: str

    def __str__(self) -> str:
        return self.name


# The stored name of each family, how to make a blank one, and its arrays beside `loc`.
_FAMILIES: dict[str, tuple[type, Any, tuple[str, ...]]] = {
    "multivariate_normal": (MultivariateNormal, lambda loc, a: MultivariateNormal(loc, root=a["root"]), ("root",)),
    "diagonal_gaussian": (DiagonalGaussian, lambda loc, a: DiagonalGaussian(loc), ("log_scale",)),
    "layerwise_gaussian": (LayerwiseGaussian, lambda loc, a: LayerwiseGaussian(loc), ("log_scale",)),
    "full_gaussian": (FullGaussian, lambda loc, a: FullGaussian(loc), ("log_scale", "mixing")),
    "low_rank_gaussian": (
        LowRankGaussian,
        lambda loc, a: LowRankGaussian(loc, rank=a["factor"].shape[1], key=jax.random.key(0)),
        ("log_scale", "factor"),
    ),
}
_OF_LAST_LAYER = "mean", "mixing", "log_scale"
_INDEPENDENT: dict[str, type] = {"normal": Normal, "laplace": Laplace}
_REGULARIZERS: dict[type, str] = {
    JensenGap: "jensen_gap",
    SimulatedGap: "jensen_gap",
    LossVariance: "variance",
    L1: "l1",
}


def _regularizer_name(regularizer: Any) -> str:
    """One across groups, or of a negative λ, is not rebuilt from a reference alone."""
    is_usual = not getattr(regularizer, "is_across_groups", False) and getattr(regularizer, "lam", 1.0) >= 0
    return _REGULARIZERS.get(type(regularizer), "custom") if is_usual else "custom"


def _learned_part(prior: Any) -> Any:
    """A NumPyro model's prior also holds that model's rows, which a file must not."""
    is_trainable = getattr(prior, "is_trainable", None)
    return eqx.filter(prior, is_trainable) if hasattr(prior, "given") and any(jax.tree.leaves(is_trainable)) else prior


def _encode(prior: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A description of an untilted prior, and its arrays. θ is stored flat."""
    kind = type(prior)
    for name, family in _INDEPENDENT.items():
        if kind is family:
            return {"kind": name}, dict(zip(("loc", "scale"), prior.flat_parameters(), strict=True))
    for name, (family, _, fields) in _FAMILIES.items():
        if kind is family:
            return {"kind": name}, {"loc": flatten(prior.loc), **{field: getattr(prior, field) for field in fields}}
    if kind is LastLayer:
        description = {"kind": "last_layer", "layer": prior.layer, "unit": prior.unit, "same": prior.same_classes}
        return description, {"body": flatten(prior.body), **{name: getattr(prior, name) for name in _OF_LAST_LAYER}}
    if kind is Gaussians:
        return {"kind": "gaussians"}, population_arrays.gaussian_arrays(prior)
    if kind is PopulationPosterior:
        networks, arrays = population_arrays.pack(prior.submodels)
        return {"kind": "populations", "networks": networks} | ({"privacy": _PRIVACY} if any(networks) else {}), arrays
    if kind is Flat:
        return {"kind": "flat"}, {}
    if kind is Discrete:
        return {"kind": "discrete"}, {"atoms": flatten_samples(prior.atoms), "logits": prior.logits}
    if kind is not Mixture:
        return {"kind": "custom", "name": kind.__name__}, named_parameters(_learned_part(prior))
    if not isinstance(prior.components, tuple):
        arrays = prior.over_components(lambda component: _encode(component)[1])
        description = {"kind": "stacked_mixture", "component": _encode(take_sample(prior.components, 0))[0]}
        return description, {"logits": prior.logits, **{f"each/{name}": array for name, array in arrays.items()}}
    components = [_encode(component) for component in prior.components]
    arrays = {f"{index}/{name}": array for index, (_, each) in enumerate(components) for name, array in each.items()}
    return {"kind": "mixture", "components": [description for description, _ in components]}, {
        "logits": prior.logits,
        **arrays,
    }


def _decode(description: Mapping[str, Any], arrays: Mapping[str, Any], theta: Theta, like: Any, depth: int = 0) -> Any:
    kind = description["kind"]
    with_logits = lambda prior: eqx.tree_at(lambda each: each.logits, prior, arrays["logits"])
    if depth > _MAX_DEPTH:
        raise InputError(f"The prior nests deeper than the limit of {_MAX_DEPTH} levels.")
    if kind == "flat":
        return Flat()
    if kind == "populations":
        return PopulationPosterior(population_arrays.unpack(description["networks"], arrays, like))
    if kind == "gaussians" and theta is not None:
        return population_arrays.gaussians_from(arrays, theta)
    arrays = {name: jnp.asarray(array) for name, array in arrays.items()}
    if kind == "custom":
        if not isinstance(like, Prior):
            raise InputError(f"The file holds a {description['name']}, which is your own family. Pass one as `like=`.")
        learned = _learned_part(like)
        if learned is not like:  # a file may hold the rest too
            arrays = {name: array for name, array in arrays.items() if name in named_parameters(learned)}
        return eqx.combine(from_named(arrays, learned), like) if learned is not like else from_named(arrays, like)
    if kind == "mixture":
        components = [
            _decode(each, under(arrays, f"{i}/"), theta, like, depth + 1)
            for i, each in enumerate(description["components"])
        ]
        return with_logits(Mixture(components))
    if kind == "stacked_mixture":
        one = lambda each: _decode(description["component"], each, theta, like, depth + 1)
        return with_logits(Mixture(eqx.filter_vmap(one, out_axes=parameter_axis)(under(arrays, "each/"))))
    if theta is None:
        raise InputError(
            "This prior is over a module, which a file cannot hold. Pass `like=`, such as model.init(key)."
        )
    if kind == "discrete":
        return with_logits(Discrete(unflatten_samples(arrays["atoms"], theta)))
    unravel = ravel(theta)[1]
    if kind == "last_layer":
        family = LastLayer(unravel(arrays["body"]), same_classes=description["same"])
        family = family.restarted(Layer(*description["layer"]), description["unit"])
        learned = lambda each: [getattr(each, name) for name in _OF_LAST_LAYER]
        return eqx.tree_at(learned, family, [arrays[name] for name in _OF_LAST_LAYER])
    if kind in _INDEPENDENT:
        return _INDEPENDENT[kind](unravel(arrays["loc"]), unravel(arrays["scale"]))
    _, unfitted, fields = _FAMILIES[kind]
    return eqx.tree_at(
        lambda each: [getattr(each, f) for f in fields],
        unfitted(unravel(arrays["loc"]), arrays),
        [arrays[f] for f in fields],
    )


def _skeleton(theta: Theta) -> Any:
    """θ's structure as JSON, if it is made of arrays, dicts, lists and tuples alone."""
    if eqx.is_inexact_array(theta):
        return {"shape": list(theta.shape)}
    if type(theta) is dict and all(isinstance(key, str) for key in theta):
        return {"dict": {key: _skeleton(value) for key, value in theta.items()}}
    if type(theta) in (list, tuple):
        return {type(theta).__name__: [_skeleton(item) for item in theta]}
    raise TypeError


def _zeros(skeleton: Mapping[str, Any], dtype: Any) -> Theta:
    ((kind, content),) = skeleton.items()
    if kind == "dict":
        return {key: _zeros(value, dtype) for key, value in content.items()}
    return (
        np.broadcast_to(np.zeros((), dtype), content)
        if kind == "shape"
        else {"list": list, "tuple": tuple}[kind](_zeros(each, dtype) for each in content)
    )


def _theta_of(prior: Any) -> Theta:
    if isinstance(prior, PopulationPosterior):
        return linear_gaussians(prior.submodels[:1]).like if prior.is_plain else None
    if isinstance(prior, Gaussians):
        return prior.like
    return take_sample(prior.sample(jax.random.key(0), 1), 0) if hasattr(prior, "sample") else None


def save(
    path: PathLike,
    prior: Any,
    *,
    data: Iterable[Batch] = (),
    encoding: Any = None,
    source: Mapping[str, Any] | None = None,
    checksums: Iterable[str] = (),
    lam: float = 1.0,
    tilt_weight: float = 0.0,
) -> None:
    """Write a prior to one file, whole or not at all.

    Args:
        data: The batches that it was learned from. Only checksums are stored; `certify` refuses those rows.
        encoding: Any JSON that says how features are to be encoded.
        source: Any JSON that says where it came from.
        checksums: Of more such rows, already worked out.
        lam, tilt_weight: The λ of a posterior under it, and the w of a tilt exp(−w·n·J) under that posterior's rows.
    """
    facts = {"encoding": encoding, "source": source or {}, "lam": float(lam), "tilt_weight": float(tilt_weight)}
    write_arrays(Path(path), packed(prior, checksums=[*map(checksum, data), *checksums], **facts))


def packed(prior: Any, **facts: Any) -> dict[str, Any]:
    """All the arrays of a file. The `facts` are the header's keys that do not come from the prior itself."""
    description, arrays = _encode(untilted(prior))
    theta = _theta_of(untilted(prior))
    try:
        skeleton = _skeleton(theta)
    except TypeError:
        skeleton = None
    header = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "base": description,
        "theta": skeleton,
        "shapes": None if theta is None else {name: leaf.shape for name, leaf in named_parameters(theta).items()},
        "tilts": [
            {
                "regularizer": _regularizer_name(tilt.regularizer),
                "lam": float(getattr(tilt.regularizer, "lam", 1.0)),
                "strength": float(tilt.strength),
                "spare": tilt.spare,
            }
            for tilt in reversed(tilts(prior))
        ],
        **facts,
    }
    return {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)} | {
        f"base/{name}": np.asarray(array) for name, array in arrays.items()
    }


def _not_a_prior(path: object, kind: str) -> InputError:
    return InputError(
        f"{path} is {kind}, not a prior file. To make a prior from fitted models, give two or more to "
        "`jgprior learn-prior` or learn_prior. To predict with one, use `jgprior predict` or estimators.load."
    )


def _read(path: PathLike | Archive) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(path, Archive) and Path(path).is_dir():
        raise _not_a_prior(path, "a folder, as of a fitted model")
    arrays = dict(path.arrays) if isinstance(path, Archive) else read_arrays(Path(path))
    try:
        header = json.loads(arrays.pop("header").tobytes())
        is_model = header.get("format") == "jgprior model"
        version = header["format_version"]
        header = header if is_model else _migrations.prior_header(header)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a prior file. Make one with priors.save or `jgprior learn-prior`.") from None
    if is_model:
        raise _not_a_prior(path, "a saved model")
    if version not in _READABLE:
        raise InputError(
            f"{path} has format version {version}, but this release reads up to {TABLE_VERSION}. Upgrade jgprior."
        )
    missing = [key for key in ("base", "theta", "tilts", "checksums", "encoding", "source", "lam") if key not in header]
    if missing:
        raise InputError(f"{path} is damaged: its header has no {missing[0]!r}. Save or learn the prior again.")
    return header, {name.removeprefix("base/"): array for name, array in arrays.items()}


def describe(path: PathLike | Archive) -> dict[str, Any]:
    """A prior file's header: `lam`, `tilt_weight`, `tilts`, `shapes`, `checksums`, `encoding` and `source`."""
    return _read(path)[0]


def load_populations(path: PathLike | Archive, network: Any) -> PopulationPosterior | None:
    """None if the file holds another kind of prior. `network` is one like the user's own, if it has such."""
    header, stored = _read(path)
    try:
        description, arrays = _migrations.prior_base(header, stored, for_tables=True)
        return _decode(description, arrays, None, network) if description["kind"] == "populations" else None
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Save or learn the prior again.") from None


def load(
    path: PathLike | Archive,
    *,
    like: Any = None,
    loss_fn: LossFn | None = None,
    reference: Any = None,
    regularizer: Penalty | None = None,
    base_only: bool = False,
) -> Any:
    """The prior that `save` wrote.

    Where a table's prior has a network, a process in time or a warp, it has no density, and is for the estimators.
    A file from `learn-prior` may also hold a λ and a tilt weight. What cannot be applied here is named in a
    warning; `Posterior.from_prior_file` and the estimators apply both.

    Args:
        like: A θ, if it holds a module; or an instance of the family or the feature network, if that is
            your own.
        loss_fn: With `reference`, rebuilds a Jensen-gap or variance tilt.
        regularizer: Rebuilds any other tilt.
        base_only: Leave the tilts out, and say nothing of λ.
    """
    header, stored = _read(path)
    try:
        theta = _theta_of(like) if isinstance(like, Prior | LastLayer) else like
        if theta is None and header["theta"] is not None:
            theta = _zeros(header["theta"], jnp.result_type(*stored.values()))
        elif theta is not None and header["shapes"] is not None:
            from_named({name: np.broadcast_to(0, shape) for name, shape in header["shapes"].items()}, theta)
        if any(np.isnan(array).any() for array in stored.values()):
            raise ValueError("it holds NaN")
        description, arrays = _migrations.prior_base(header, stored, for_tables=False)
        prior = _decode(description, arrays, theta, like)
        if isinstance(prior, PopulationPosterior) and prior.is_plain:
            prior = linear_gaussians(prior.submodels)
        for tilt in [] if base_only else header["tilts"]:
            prior = Tilted(
                prior, _regularizer(tilt, loss_fn, reference, regularizer), tilt["strength"], spare=tilt["spare"]
            )
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Save or learn the prior again.") from None
    lam, weight = header["lam"], header["tilt_weight"]
    if weight and not base_only and loss_fn is not None and reference is not None and isinstance(prior, Prior):
        prior, weight = Tilted(prior, gap_under(reference, loss_fn, lam), weight * count_rows(reference)), 0
    if (weight or lam != 1) and not base_only:
        warnings.warn(
            f"{path} was learned for λ = {lam:g} and a tilt of weight {header['tilt_weight']:g}, and this prior alone "
            "does not give that posterior. Use Posterior.from_prior_file, or pass base_only=True.",
            FitWarning,
            stacklevel=2,
        )
    return prior


def _regularizer(tilt: Mapping[str, Any], loss_fn: LossFn | None, reference: Any, given: Penalty | None) -> Penalty:
    kind = tilt["regularizer"]
    if kind == "l1":
        return L1()
    if kind == "custom" and given is not None:
        return given
    if kind != "custom" and loss_fn is not None and reference is not None:
        return gap_under(reference, loss_fn, tilt["lam"]) if kind == "jensen_gap" else LossVariance(loss_fn, reference)
    needed = "`regularizer=`" if kind == "custom" else "`loss_fn=` and `reference=`"
    raise InputError(
        f"This prior has a {kind} tilt, and a file holds no rows or code. Pass {needed}, or base_only=True."
    )
