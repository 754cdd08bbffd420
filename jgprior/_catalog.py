"""What the names in a config stand for. A built-in is an import path too; this module imports none of them."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jgprior.errors import InputError, suggest

MODELS = {
    "linear": "jgprior.models:LinearGaussian",
    "logistic": "jgprior.models:Logistic",
    "softmax": "jgprior.models:Softmax",
    "mlp": "jgprior.models:MLP",
    "cnn": "jgprior.models:CNN",
    "gaussian_mixture": "jgprior.models:GaussianMixture",
}
PRIORS_WITH_LABELS = {
    "cov_yx": "jgprior.runner.recipes.priors:cov_yx",
    "variance": "jgprior.runner.recipes.priors:variance",
    "jensen_gap": "jgprior.runner.recipes.priors:jensen_gap",
    "input_gradient": "jgprior.runner.recipes.priors:input_gradient",
}
PRIORS_WITH_REFERENCE = {
    "g_prior": "jgprior.runner.recipes.priors:g_prior",
    **PRIORS_WITH_LABELS,
}
PRIORS = {
    "none": "jgprior.runner.recipes.priors:none",
    "flat": "jgprior.priors:Flat",
    "l2": "jgprior.runner.recipes.priors:l2",
    "l1": "jgprior.runner.recipes.priors:l1",
    "multivariate_normal": "jgprior.runner.recipes.priors:multivariate_normal",
    "layer_scales": "jgprior.runner.recipes.priors:layer_scales",
    "shared_scale": "jgprior.runner.recipes.priors:shared_scale",
    **PRIORS_WITH_REFERENCE,
}
SIMULATORS = {
    "linear_simulator": "jgprior.runner.recipes.simulators:linear",
    "logistic_simulator": "jgprior.runner.recipes.simulators:logistic",
}
FAMILIES = {
    "diagonal": "jgprior.priors:DiagonalGaussian",
    "low_rank": "jgprior.priors:LowRankGaussian",
    "full": "jgprior.priors:FullGaussian",
    "layerwise": "jgprior.priors:LayerwiseGaussian",
    "mixture": "jgprior.priors:gaussian_mixture",
}


def is_import_path(name: str) -> bool:
    where, _, function = name.rpartition(":")
    return bool(where) and all(part.isidentifier() for part in function.split("."))


@functools.cache
def _module_from_file(path: str) -> Any:
    if not Path(path).is_file():
        raise InputError(f"{path} does not exist. Paths in a config are relative to the config's folder.")
    name = f"{Path(path).stem}_{hashlib.sha256(path.encode()).hexdigest()[:8]}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(path).parent))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    return module


def resolve(name: str, built_in: Mapping[str, str] | None = None) -> Callable[..., Any]:
    """The function behind a built-in name, `module:function` or `file.py:function`."""
    where, _, attributes = (built_in or {}).get(name, name).rpartition(":")
    try:
        target: Any = _module_from_file(where) if where.endswith(".py") else importlib.import_module(where)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"{name} could not be imported: {error}.") from error
    for attribute in attributes.split("."):
        if not hasattr(target, attribute):
            raise InputError(f"{where} has no {attribute!r}. {suggest(attribute, dir(target))}")
        target = getattr(target, attribute)
    return target


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def call(function: Callable[..., Any], args: Mapping[str, Any], **offered: Any) -> Any:
    """Call with a config's `args`, and with those of the `offered` values that the function names."""
    wanted, label = parameters(function), getattr(function, "__name__", "the function")
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        for name in args.keys() - wanted.keys():
            raise InputError(f"{label} takes no argument {name!r}. {suggest(name, wanted.keys() - offered.keys())}")
    arguments = {**{name: value for name, value in offered.items() if name in wanted}, **args}
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"{label}: {error}. Give it under `args`; the runner offers {', '.join(offered) or 'nothing'}."
        ) from None
    return function(**arguments)
