"""MkDocs hooks that fill in the home page from the README, and the two references from the code."""

import inspect
import itertools
import json
import operator
import re
import types
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import griffe
from pydantic.fields import FieldInfo

import jgprior
from jgprior.runner.config import schema

ROOT = Path(__file__).parents[1]
_NAME = re.compile(r"([^\s(]+)(?:\((.*?)\))?", re.DOTALL)


class Promise(NamedTuple):
    arguments: str | None
    members: dict[str, str | None]
    """Of a class, or of what a function returns; each with any arguments."""


def promised() -> dict[str, Promise]:
    text = re.sub(r"(?m)^#.*", "", (ROOT / "tests" / "samples" / "public_names.txt").read_text("utf-8"))
    promises = {}
    for entry in re.split(r"\n(?=\S)", text.strip()):
        (name, arguments), *members = (match.groups() for match in _NAME.finditer(entry))
        promises[name] = Promise(arguments, dict(members))
    return promises


def resolve(name: str) -> Any:
    return operator.attrgetter(name.removeprefix("jg."))(jgprior)


def exported(module: Any) -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        item = getattr(module, name)
        if inspect.ismodule(item):
            yield from exported(item)
        else:
            yield f"{module.__name__.replace('jgprior', 'jg')}.{name}", item


class FencedDoctests(griffe.Extension):
    """Markdown would read `>>>` as a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^(>>> .*(?:\n.+)*)", r"```pycon\n\1\n```", obj.docstring.value)


def result_of(function: Any) -> Any:
    """The class that it returns; of several, the usual one."""
    kind = inspect.signature(function).return_annotation
    return kind.__args__[0] if isinstance(kind, types.UnionType) else kind


def _entry(item: Any, members: Iterable[str]) -> str:
    options = {"members": list(members) or False, "inherited_members": True, "show_if_no_docstring": True}
    return f"::: {item.__module__}.{item.__qualname__}\n    options: {json.dumps(options)}\n"


def api() -> Iterator[str]:
    promises = {name: promise for name, promise in promised().items() if name.startswith("jg.")}
    results = {}
    for module, names in itertools.groupby(promises, lambda name: name.rpartition(".")[0]):
        yield f"## `{module}`\n"
        for name in names:
            item, members = resolve(name), promises[name].members
            yield _entry(item, members if inspect.isclass(item) else ())
            if members and not inspect.isclass(item):
                results[result_of(item)] = members
    yield "## Results\n\nThe functions above return these. Read their fields; there is no need to import them.\n"
    yield from itertools.starmap(_entry, results.items())


def _sections(field: FieldInfo) -> list[Any]:
    options = typing.get_args(field.annotation) or (field.annotation,)
    return [each for each in options if inspect.isclass(each) and issubclass(each, schema.Section)]


def _rows(section: Any, prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        if _sections(field) and not field.description:
            continue
        choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
        choices = choices or (getattr(section, "built_in", ()) if name == "name" else ())
        listed = f" Values: {', '.join(f'`{each}`' for each in choices)}." if choices else ""
        hidden = field.is_required() or isinstance(field.default, schema.Section)
        default = "" if hidden else f"`{json.dumps(field.default)}`"
        yield f"| `{prefix}{name}` | {default} | {' '.join((field.description or '').split())}{listed} |"


def _tables(section: Any, title: str, prefix: str = "") -> Iterator[str]:
    yield f"\n## {title}\n\n{section.__doc__ or ''}\n\n| key | default | meaning |\n| --- | --- | --- |"
    yield from _rows(section, prefix)
    for name, field in section.model_fields.items():
        sections = _sections(field)
        for each in sections:
            title = f"`{prefix}{name}`"
            if len(sections) > 1:
                title += f": {', '.join(typing.get_args(each.model_fields['name'].annotation))}"
            yield from _tables(each, title, f"{prefix}{name}.")


def config_keys() -> Iterator[str]:
    yield "<style>td:first-child code {white-space: nowrap}</style>"
    yield from _tables(schema.Settings, "A trial")
    yield from _tables(schema.Study, "The study")


def readme() -> Iterator[str]:
    text = (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")
    yield re.sub(r"\[([^]]+)\]\((LICENSE|CITATION\.cff|CHANGELOG\.md)\)", r"\1", text)


def on_page_markdown(markdown: str, **_: Any) -> str:
    generators = {"api": api, "config_keys": config_keys, "readme": readme}
    return re.sub(r"<!-- generate (\w+) -->", lambda match: "\n".join(generators[match[1]]()), markdown)
