"""The promise to users is `public_names.txt`, which is edited by hand. All that it lists must go on working."""

import inspect
import re
import typing

import pytest
import typer

import jgprior as jg
from docs.generate import exported, promised, resolve, result_of
from jgprior import cli
from jgprior.learning.descent import make_learner
from jgprior.runner.config import schema

PROMISED = promised()
# These pass their `**options` on to another function.
FORWARDS = {
    jg.learn_prior: make_learner,
    jg.learning.optimal_prior: jg.learning.informative_prior,
    jg.learning.iterate_prior: jg.learning.informative_prior,
}


def arguments(function):
    """The positional ones in order, and the keyword-only ones."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    return positional, keywords + (arguments(FORWARDS[function])[1] if function in FORWARDS else [])


def assert_takes(function, listed):
    positional, keywords = (re.findall(r"\w+", half) for half in listed.partition("*")[::2])
    given_positional, given_keywords = arguments(function)
    assert given_positional[: len(positional)] == positional
    assert set(keywords) <= {*given_positional, *given_keywords}


def constructor(kind):
    return kind.__new__ if issubclass(kind, tuple) else kind.__init__


def has_member(kind, name):
    """A method, a field, or an attribute that an estimator's `fit` sets."""
    owners = [owner for owner in kind.__mro__ if owner.__module__.startswith("jgprior")]
    if hasattr(kind, name) or any(name in inspect.get_annotations(owner) for owner in owners):
        return True
    return any(re.search(rf"self\.{name}\b", inspect.getsource(owner)) for owner in owners)


def config_keys(section, prefix=""):
    yield from (f"{prefix}name={name}" for name in getattr(section, "built_in", ()))
    for name, field in section.model_fields.items():
        yield prefix + name
        for option in typing.get_args(field.annotation) or [field.annotation]:
            if isinstance(option, str):
                yield f"{prefix}{name}={option}"
            elif inspect.isclass(option) and issubclass(option, schema.Section):
                yield from config_keys(option, f"{prefix}{name}.")


def test_every_exported_name_is_listed():
    listed = [resolve(name) for name in PROMISED if name.startswith("jg.")]
    assert [name for name, item in exported(jg) if item not in listed] == []


@pytest.mark.parametrize("name", [name for name in PROMISED if name.startswith("jg.")])
def test_a_name_keeps_its_arguments_and_members(name):
    item, (listed, members) = resolve(name), PROMISED[name]
    if listed is not None:
        assert_takes(constructor(item) if inspect.isclass(item) else item, listed)
    kind = item if inspect.isclass(item) else result_of(item)
    for member, listed in members.items():
        assert has_member(kind, member), member
        if listed is not None:
            assert_takes(getattr(kind, member), listed)


def test_commands_keep_their_flags():
    commands = typer.main.get_command(cli.app).commands
    for name in filter(lambda name: name.startswith("jgprior:"), PROMISED):
        flags = {flag for each in commands[name.removeprefix("jgprior:")].params for flag in each.opts}
        assert set(PROMISED[name].members) <= flags


def test_configs_keep_their_keys():
    assert set(PROMISED["config"].members) <= {*config_keys(schema.Settings), *config_keys(schema.Study)}
