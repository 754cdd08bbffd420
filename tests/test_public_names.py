"""What a release has offered stays. To record new names, run this file as a script."""

import inspect
import typing
from pathlib import Path

import typer

import jgprior as jg
from jgprior import cli
from jgprior.runner.config import schema

RELEASED = Path(__file__).parent / "samples" / "public_names.txt"


def python_names(module):
    for name in module.__all__:
        if inspect.ismodule(item := getattr(module, name)):
            yield from python_names(item)
            continue
        yield (path := f"{module.__name__}.{name}")
        function = item.__init__ if inspect.isclass(item) else item
        for index, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind is parameter.KEYWORD_ONLY:
                yield f"{path}({parameter.name}=)"
            elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.name != "self":
                yield f"{path}({index - inspect.isclass(item)}: {parameter.name})"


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


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{name}\n" for name in sorted(offered())), "utf-8")
