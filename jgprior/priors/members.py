"""Members as plain arrays, for prior files and saved models."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jgprior._core.trees import from_named, named_parameters
from jgprior.errors import InputError
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.process import Process
from jgprior.priors.features import FeatureNetwork, Member, Warp
from jgprior.priors.gaussians import Gaussians

_FIELDS = ("log_weights", "means", "roots")


def under(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def gaussian_arrays(gaussians: Gaussians) -> dict[str, Any]:
    return {field: getattr(gaussians, field) for field in _FIELDS}


def gaussians_from(arrays: Mapping[str, Any], like: Any) -> Gaussians:
    log_weights, means, roots = (np.asarray(arrays[field], float) for field in _FIELDS)
    found = Gaussians(log_weights, means, roots, like)
    count, size = len(found.log_weights), sum(np.size(leaf) for leaf in named_parameters(like).values())
    if (found.means.shape, found.roots.shape) != ((count, size), (count, size, size)):
        raise ValueError("its Gaussians do not have the shape of theta")
    return found


def process_arrays(process: Process | None) -> dict[str, Any]:
    return {f"process/{name}": a for name, a in (process._asdict() if process else {}).items() if a is not None}


def process_from(arrays: Mapping[str, Any]) -> Process | None:
    return Process(**own) if (own := under(arrays, "process/")) else None


def _box_cox_from(arrays: Mapping[str, Any]) -> BoxCox | None:
    return BoxCox(arrays["power"], Amounts(**under(arrays, "amounts/"))) if "power" in arrays else None


def pack(members: Sequence[Member]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A description of each member, and their arrays."""
    described, arrays = [], dict[str, Any]()
    for index, member in enumerate(members):
        own, network = gaussian_arrays(member.gaussians), member.warp and member.warp.network
        if member.warp is not None:
            own |= {
                "projection": member.projection,
                **{f"warp/{k}": a for k, a in named_parameters(member.warp).items()},
            }
        own |= process_arrays(member.process)
        if member.box_cox is not None:
            own |= {f"amounts/{name}": a for name, a in member.box_cox.amounts._asdict().items()}
            own["power"] = member.box_cox.power
        kind = None if network is None else "default" if type(network) is FeatureNetwork else type(network).__name__
        described.append({"network": kind, "shapes": {name: np.shape(a) for name, a in member.gaussians.like.items()}})
        arrays |= {f"{index}/{name}": array for name, array in own.items()}
    return described, arrays


def unpack(described: Sequence[Mapping[str, Any]], arrays: Mapping[str, Any], network: Any) -> tuple[Member, ...]:
    """`network` is one like the user's own, if the members have such."""
    members = []
    for index, each in enumerate(described):
        own, warp = under(arrays, f"{index}/"), None
        if each["network"] is not None:
            stored = under(own, "warp/")
            if each["network"] != "default" and network is None:
                raise InputError(
                    f"It was learned with your own network, a {each['network']}, which a file cannot hold. In Python, "
                    "load it with `like=` such a network."
                )
            inputs, width = stored["network.first"].shape if each["network"] == "default" else (0, 0)
            blank = Warp(
                FeatureNetwork(inputs, width=width) if width else network, stored["head"], stored.get("amplitudes")
            )
            warp = jax.tree.map(
                lambda leaf: np.asarray(leaf) if eqx.is_inexact_array(leaf) else leaf, from_named(stored, blank)
            )
        like = {name: np.broadcast_to(0.0, shape) for name, shape in each["shapes"].items()}
        members.append(
            Member(gaussians_from(own, like), warp, own.get("projection"), process_from(own), _box_cox_from(own))
        )
    return tuple(members)
