"""MkDocs hooks that fill in the home page from the README, and the two references from the code."""

import inspect
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from pydantic.fields import FieldInfo

import jgprior
from jgprior.certificates.certificate import Certificate
from jgprior.certificates.hold_out import HoldOutCertificate
from jgprior.certificates.statements import Statement
from jgprior.grouped.fitting.arrays import Fit
from jgprior.inference import annealing, chains, ensemble, laplace, marginal, nuts, prediction, selection, vi
from jgprior.inference.map import MAPFit
from jgprior.learning.learned import LearnedPrior
from jgprior.learning.transfer import FineTuned
from jgprior.regularizers import running
from jgprior.runner.config import schema
from jgprior.runner.report import results

RESULTS = (
    *(MAPFit, ensemble.EnsembleFit, laplace.GaussianFit, laplace.LaplaceFit, vi.VIFit),
    *(chains.Samples, chains.Diagnostics, nuts.NUTSDiagnostics, marginal.LogMarginal, annealing.AnnealingRun),
    *(selection.CrossValidation, prediction.Prediction, prediction.Evaluation, running.Monitor),
    *(jgprior.bounds.kinds.Bound, Statement, Certificate, HoldOutCertificate, LearnedPrior, FineTuned, results.Run),
    Fit,
)


class FencedDoctests(griffe.Extension):
    """Markdown would read `>>>` as a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^(>>> .*(?:\n.+)*)", r"```pycon\n\1\n```", obj.docstring.value)


class ListedFields(griffe.Extension):
    """A field with no docstring would be left out."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        owners = {each.__name__ for each in (*RESULTS, annealing.Annealing)}
        if attr.parent and attr.parent.name in owners and attr.annotation and not attr.docstring:
            attr.docstring = griffe.Docstring("", parent=attr)


_INHERITED = {
    "regularizers": "[auxiliary, minibatch, reference, init, __call__, update]",
    "estimators.scikit": "[losses, summary, sample, sample_y, profile, likelihood_parameters_, save, to_arviz]",
}


def _entry(item: Any) -> str:
    members = next((names for part, names in _INHERITED.items() if part in item.__module__), "false")
    return f"::: {item.__module__}.{item.__qualname__}\n    options: {{inherited_members: {members}}}\n"


def api() -> Iterator[str]:
    members = lambda module: [getattr(module, name) for name in module.__all__]
    for module in (jgprior, *filter(inspect.ismodule, members(jgprior))):
        yield f"## `{module.__name__.replace('jgprior', 'jg')}`\n"
        for item in members(module):
            if not inspect.ismodule(item):
                yield _entry(item)
    yield "## Results\n\nThe functions above return these. Read their fields; there is no need to import them.\n"
    yield from map(_entry, RESULTS)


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
        for each in (found := _sections(field)):
            names = typing.get_args(each.model_fields["name"].annotation) if len(found) > 1 else ()
            yield from _tables(each, f"`{prefix}{name}`" + f": {', '.join(names)}" * bool(names), f"{prefix}{name}.")


def config_keys() -> Iterator[str]:
    yield "<style>td:first-child code {white-space: nowrap}</style>"
    yield from _tables(schema.Settings, "A trial")
    yield from _tables(schema.Study, "The study")


def readme() -> Iterator[str]:
    text = (Path(__file__).parents[1] / "README.md").read_text("utf-8").replace("](docs/", "](")
    yield re.sub(r"\[([^]]+)\]\((LICENSE|CITATION\.cff|CHANGELOG\.md)\)", r"\1", text)


def on_page_markdown(markdown: str, **_: Any) -> str:
    generators = {"api": api, "config_keys": config_keys, "readme": readme}
    return re.sub(r"<!-- generate (\w+) -->", lambda found: "\n".join(generators[found[1]]()), markdown)
