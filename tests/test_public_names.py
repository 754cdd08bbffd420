"""What a release has offered stays. To record new names, run this file as a script."""

import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest
import typer
from jgprior._moved import MOVED

import jgprior as jg
from jgprior import cli
from jgprior.learning.descent import make_learner
from jgprior.runner.config import schema

RELEASED = Path(__file__).parent / "samples" / "public_names.txt"
# These pass their `**options` on to another function.
FORWARDS = {
    "jgprior.learn_prior": make_learner,
    "jgprior.learning.optimal_prior": jg.learning.informative_prior,
    "jgprior.learning.iterate_prior": jg.learning.informative_prior,
}


def is_ours(item):
    return getattr(item, "__module__", "").startswith("jgprior")


def arguments(path, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    for index, parameter in enumerate(parameters):
        if parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{path}({parameter.name}=)"
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{path}({index}: {parameter.name})"


def members(path, kind):
    """Methods with their arguments, fields, and the attributes that an estimator's `fit` sets."""
    owners = list(filter(is_ours, kind.__mro__))
    names = {name for owner in owners for name in (*vars(owner), *inspect.get_annotations(owner))}
    if hasattr(kind, "get_params"):
        names |= {name for owner in owners for name in re.findall(r"self\.(\w+_)\b", inspect.getsource(owner))}
    for name in names:
        if not name.startswith("_") and not name.startswith("set_"):  # scikit-learn makes `set_fit_request`
            yield f"{path}.{name}"
            if inspect.isfunction(method := getattr(kind, name, None)) or inspect.ismethod(method):
                yield from arguments(f"{path}.{name}", method)


def python_names(module):
    for name in module.__all__:
        if inspect.ismodule(item := getattr(module, name)):
            yield from python_names(item)
            continue
        yield (path := f"{module.__name__}.{name}")
        if inspect.isclass(item):
            yield from arguments(path, item.__init__)
            yield from members(path, item)
            continue
        yield from arguments(path, item)
        if path in FORWARDS:
            yield from (name for name in arguments(path, FORWARDS[path]) if name.endswith("=)"))
        result = inspect.signature(item).return_annotation
        if inspect.isclass(result) and is_ours(result) and result.__name__ not in module.__all__:
            yield from members(f"{path}()", result)


def config_keys(section, prefix="config "):
    yield from (f"{prefix}name={name}" for name in getattr(section, "built_in", ()))
    for name, field in section.model_fields.items():
        yield prefix + name
        for option in typing.get_args(field.annotation) or [field.annotation]:
            if isinstance(option, str):
                yield f"{prefix}{name}={option}"
            elif inspect.isclass(option) and issubclass(option, schema.Section):
                yield from config_keys(option, f"{prefix}{name}.")


def offered():
    commands = typer.main.get_command(cli.app).commands.items()
    flags = [f"jgprior {name} {flag}" for name, command in commands for each in command.params for flag in each.opts]
    return {*python_names(jg), *config_keys(schema.Settings), *config_keys(schema.Study), *flags}


def test_nothing_released_is_gone():
    assert set(RELEASED.read_text("utf-8").splitlines()) - offered() == set()


def test_every_name_is_recorded():
    assert offered() - set(RELEASED.read_text("utf-8").splitlines()) == set()


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_a_module_that_moved_imports_from_its_old_path(old, new):
    with pytest.warns(DeprecationWarning, match=f"is now jgprior.{new}"):
        assert importlib.import_module(f"jgprior.{old}") is importlib.import_module(f"jgprior.{new}")


if __name__ == "__main__":
    names = offered() | set(RELEASED.read_text("utf-8").splitlines())
    RELEASED.write_text("".join(f"{name}\n" for name in sorted(names)), "utf-8")
