"""Gaussians and submodels as plain arrays, for prior files and saved models."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jgprior._core.trees import from_named, named_parameters
from jgprior._files import prefixed, under
from jgprior.errors import InputError
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.features import FeatureMap, FeatureNetwork, FeaturePredictor
from jgprior.models.process import Process
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.populations import DispersionSds, NoiseLevels, Population, Submodel

Arrays = Mapping[str, np.ndarray]
_GAUSSIAN_FIELDS = "log_weights", "means", "roots"


def gaussian_arrays(gaussians: Gaussians) -> dict[str, np.ndarray]:
    return {field: getattr(gaussians, field) for field in _GAUSSIAN_FIELDS}


def gaussians_from(arrays: Arrays, like: Any) -> Gaussians:
    log_weights, means, roots = (np.asarray(arrays[field], float) for field in _GAUSSIAN_FIELDS)
    count = len(log_weights)
    size = sum(np.size(leaf) for leaf in named_parameters(like).values())
    if (means.shape, roots.shape) != ((count, size), (count, size, size)):
        raise ValueError("its Gaussians do not have the shape of theta")
    return Gaussians(log_weights, means, roots, like)


def _fields(record: Any) -> dict[str, np.ndarray]:
    return {} if record is None else {name: array for name, array in record._asdict().items() if array is not None}


def submodel_arrays(submodel: Submodel) -> dict[str, np.ndarray]:
    mean, root, dispersion, levels, process = submodel.populations
    arrays = {"log_weights": submodel.log_weights, "mean_roots": submodel.mean_roots, "mean": mean, "root": root}
    arrays |= prefixed("dispersion/", dispersion) | prefixed("process/", _fields(process))
    if isinstance(levels, DispersionSds):
        arrays |= prefixed("dispersion_sds/", levels.sds)
    else:
        arrays |= prefixed("levels/", _fields(levels))
    if submodel.time_index is not None:
        arrays["time_index"] = np.asarray(submodel.time_index)
    if submodel.box_cox is not None:
        arrays |= {"power": submodel.box_cox.power} | prefixed("amounts/", _fields(submodel.box_cox.amounts))
    if isinstance(submodel.predictor, FeaturePredictor):
        arrays["projection"] = submodel.predictor.projection
        arrays |= prefixed("features/", named_parameters(submodel.predictor.feature_map))
    return arrays


def _network_name(submodel: Submodel) -> str | None:
    if not isinstance(submodel.predictor, FeaturePredictor):
        return None
    kind = type(submodel.predictor.feature_map.network)
    return "default" if kind is FeatureNetwork else kind.__name__


def pack(submodels: Sequence[Submodel]) -> tuple[list[str | None], dict[str, np.ndarray]]:
    """The name of each one's network, and their arrays. A curve is stored apart."""
    arrays = dict[str, np.ndarray]()
    for index, submodel in enumerate(submodels):
        arrays |= prefixed(f"{index}/", submodel_arrays(submodel))
    return list(map(_network_name, submodels)), arrays


def _feature_map(name: str, arrays: Arrays, network: Any) -> FeatureMap:
    if name == "default":
        num_inputs, width = arrays["network.first"].shape
        network = FeatureNetwork(num_inputs, width=width)
    elif network is None:
        raise InputError(
            f"It was learned with your own network, a {name}, which a file cannot hold. In Python, load it with "
            "`like=` such a network."
        )
    feature_map = from_named(arrays, FeatureMap(network, arrays["head"], arrays.get("amplitudes")))
    return jax.tree.map(lambda leaf: np.asarray(leaf) if eqx.is_inexact_array(leaf) else leaf, feature_map)


def _submodel(name: str | None, arrays: Arrays, network: Any) -> Submodel:
    noise, sds, process = (under(arrays, prefix) for prefix in ("levels/", "dispersion_sds/", "process/"))
    levels = NoiseLevels(**noise) if noise else DispersionSds(sds) if sds else None
    populations = Population(
        arrays["mean"], arrays["root"], under(arrays, "dispersion/"), levels, Process(**process) if process else None
    )
    submodel = Submodel(arrays["log_weights"], populations, arrays["mean_roots"])
    leaves = jax.tree.leaves((populations, submodel.mean_roots))
    is_whole = all(len(leaf) == submodel.num_components and np.isfinite(leaf).all() for leaf in leaves)
    if not is_whole or populations.root.shape[:-1] != populations.mean.shape:
        raise ValueError("its populations are not whole")
    if process:
        submodel = submodel._replace(time_index=int(arrays["time_index"]))
    if "power" in arrays:
        submodel = submodel._replace(box_cox=BoxCox(arrays["power"], Amounts(**under(arrays, "amounts/"))))
    if name is not None:
        feature_map = _feature_map(name, under(arrays, "features/"), network)
        submodel = submodel._replace(predictor=FeaturePredictor(feature_map, arrays["projection"]))
    return submodel


def unpack(names: Sequence[str | None], arrays: Arrays, network: Any) -> tuple[Submodel, ...]:
    """`network` is one like the user's own, if the submodels have such."""
    return tuple(_submodel(name, under(arrays, f"{index}/"), network) for index, name in enumerate(names))
