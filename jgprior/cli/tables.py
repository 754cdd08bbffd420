"""`fit` and `learn-prior`, which only build a config and run it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jgprior._files import write_whole
from jgprior.cli import studies
from jgprior.cli.request import Request
from jgprior.errors import InputError
from jgprior.runner.config import schema
from jgprior.runner.config.overrides import flattened
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.report.console import say

_FAST_KEYS = {"prior.allow_code", "prior.vague", "prior.tilt_weight", "prior.file", "grid.seed", "grid.lam"}
_STUDY_SECTIONS = ("model", "prior", "select", "inference", "temperature", "log_marginal", "metrics", "grid", "arms")


def table_defaults(is_classification: bool, cells: int) -> dict[str, Any]:
    from jgprior.estimators.fits.defaults import as_settings

    return as_settings(is_classification, cells)


def _samples_network(request: Request, settings: schema.Settings) -> bool:
    """Is it `model=mlp`, with no other method asked for?"""
    asked = {key.removeprefix("inference.") for key in request.keys if key.startswith("inference.")}
    is_named = "inference" in request.keys or "name" in asked
    suits = settings.inference.name == "mclmc" if is_named else asked <= schema.MCLMC.model_fields.keys()
    return settings.model.name == "mlp" and request.samples_networks and not settings.prior.file and suits


def _spelled_out(request: Request, settings: schema.Settings, data: Any, cells: int) -> dict[str, Any]:
    """The defaults as a study would state them, less those that a choice of the user's own contradicts."""
    from jgprior.estimators.fits.defaults import as_settings, network_args
    from jgprior.estimators.inputs.setting import likelihood_name
    from jgprior.models import likelihoods
    from jgprior.runner.recipes import prior_files

    name = likelihood_name(prior_files.likelihood_name(settings), data.role, data.target.dtype.kind != "f")
    family = likelihoods.named(
        name,
        None if data.target.dtype.kind == "f" else max(2, len(settings.data.levels or data.target.cat.categories)),
        data.role,
    )
    is_classification = family.has_classes and family.is_convex
    if settings.prior.file:
        is_network = prior_files.stored_model(settings).name in ("mlp", "cnn") and request.has_estimators
        contents: dict[str, Any] = {
            "inference": "vi"
            if is_network
            else "map"
            if is_classification and not request.has_estimators
            else "laplace"
        }
    elif _samples_network(request, settings):
        prior: dict[str, Any] = {"name": "layer_scales"} if settings.prior.name == "none" else {}
        prior |= {} if prior and not request.keys & {"prior", "prior.name"} else {"base_scale": 1.0}
        contents = {
            "model.args": network_args(family, len(data), settings.model.args),
            "prior": prior,
            "inference": "mclmc",
        }
    elif settings.model.name not in ("auto", "linear", "logistic", "softmax") or settings.model.args:
        contents = {"prior": "l2", "inference": "map"}
    else:
        contents = as_settings(is_classification, cells, family.parameters())
    if settings.prior.name != "none" or request.keys & {"prior", "prior.name", "prior.strength"}:
        contents.pop("select", None)
    elif "select" in contents:
        contents["select"] |= {"average": settings.inference.name == "map", "folds": max(2, min(5, len(data)))}
    contents = flattened(contents)
    asked = {key.removeprefix("inference.") for key in request.keys if key.startswith("inference.")} - {"name"}
    if not asked <= schema.METHODS[contents.get("inference.name", "map")].model_fields.keys():
        return {key: value for key, value in contents.items() if not key.startswith("inference.")}
    return contents


def fit(table: Path, out: Path, options: Mapping[str, Any], overrides: list[str]) -> int:
    folder = RunFolder(out)
    request = Request(table.stem or "table", [str(table)], options, overrides, folder.version)
    settings = request.config().trials[0].settings
    if settings.data.group:
        say(
            f"--group pools: one model serves every {settings.data.group!r}, whose rows only stay together when some "
            "are held out. For each group's own estimates and predictions, use --by.",
            "cyan",
        )
    from jgprior.estimators.inputs.setting import MAX_CELLS_IN_FLOAT64
    from jgprior.runner.recipes.sources import load_source

    data: Any = load_source(settings)
    if settings.task == "certify" and data.target.dtype.kind == "f" and settings.certify.loss in ("error", "log_loss"):
        raise InputError(
            f"--certify is for classification, but {settings.data.target!r} was read as numbers. If they are classes, "
            f"set data.types.{settings.data.target}=category."
        )
    cells = len(data) * sum(len(v.cat.categories) if v.dtype.kind != "f" else 1 for _, v in data.features.items())
    extra: dict[str, Any] = {"run": {"x64": False}} if cells > MAX_CELLS_IN_FLOAT64 else {}
    changed = {key.partition(".")[0] for key in request.keys - _FAST_KEYS}
    if _samples_network(request, settings) and not changed & (set(_STUDY_SECTIONS) - {"model", "inference"}):
        extra |= {"inference.name": "mclmc"} if "inference" in changed and not settings.data.pool else {}
        changed -= {"model", "inference"}
    is_study = settings.data.pool or changed & set(_STUDY_SECTIONS)
    if settings.task == "fit" and not settings.uses_estimators:
        extra |= (
            _spelled_out(request, settings, data, cells)
            if is_study or not request.has_estimators
            else {"prior.name": "auto"}
        )
    return studies.run(request.config(extra), folder)


def _is_model(path: str) -> bool:
    import zipfile

    return Path(path).is_dir() or (zipfile.is_zipfile(path) and "header.npy" in zipfile.ZipFile(path).namelist())


def _from_models(request: Request, out: Path) -> int:
    import json

    from jgprior.cli.models import open_fitted
    from jgprior.estimators.populations.sites import learn_from_sites
    from jgprior.runner.recipes.methods import make_spec
    from jgprior.runner.report.data.prior import prior_report
    from jgprior.runner.report.single import prior_page
    from jgprior.store.folder import to_json

    wrong = request.keys - {"learn.center_scale", "learn.spread_scale", "learn.vague", "learn.varying", "seed"}
    if wrong:
        raise InputError(
            "From fitted models, learn-prior takes only seed and learn.center_scale, spread_scale, varying and vague, "
            f"not {min(wrong)}."
        )
    if out.exists():
        raise InputError(f"{out} already exists, and is left as it is. Choose another --out.")
    options = {key: value for key, value in request.options.items() if not key.startswith("data.")}
    columns = {key.removeprefix("data."): value for key, value in request.options.items() if key not in options}
    options["data.target"] = "y"
    settings = dataclasses.replace(request, tables=["t.csv"], options=options).config().trials[0].settings
    sites = {path: open_fitted(Path(path)) for path in request.tables}
    if all(site.encoding.target.name == columns["target"] for site in sites.values()):
        del columns["target"]
    prior, warnings = learn_from_sites(list(sites.values()), make_spec(settings), columns)
    prior.save(out)
    page = out.with_name(f"{out.name}.run") / "report.html"
    write_whole(page, prior_page(json.loads(to_json(prior_report(prior, sites))), warnings, (), name=request.name))
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
    say(f"This is {prior.description}. It is worth about {prior.worth:.3g} rows.\nReport: {page}")
    return 0


def _from_tables(request: Request, out: Path, folder: RunFolder) -> int:
    if request.options["data.target"] is None:
        raise InputError("Learning from tables needs --target COL.")
    settings = request.config().trials[0].settings
    family_keys = {"model", "lam", "learn.method", *(f"learn.{key}" for key in schema.FAMILY_KEYS)}
    is_family = settings.learn.tilt_weight not in (None, 0, "search") or any(
        key in family_keys or key.rpartition(".")[0] in family_keys or key.startswith(("model.", "learn.family."))
        for key in request.keys
    )
    method = "descent" if "learn.num_steps" in request.keys else "auto"
    config = request.config(
        {}
        if (is_family and not settings.learn.uses_estimators) or not request.has_estimators
        else {"learn.method": method}
    )
    if len(config.trials) != 1:
        raise InputError("learn-prior writes one file, so it takes no grid. Use `jgprior run` with task: learn.")
    learned = folder.prior_path(config.trials[0].id)
    if out.exists() and not (out.is_file() and learned.is_file() and out.read_bytes() == learned.read_bytes()):
        raise InputError(f"{out} already exists, and is left as it is. Choose another --out.")
    status = studies.run(config, folder)
    if status == 0 and learned.is_file():
        write_whole(out, learned.read_bytes())
    return status


def learn_prior(arguments: list[str], out: Path, options: Mapping[str, Any]) -> int:
    overrides = [argument for argument in arguments if "=" in argument and not Path(argument).exists()]
    tables = [argument for argument in arguments if argument not in overrides]
    if not tables:
        raise InputError("Name at least one table to learn from.")
    kinds = set(map(_is_model, tables))
    if len(kinds) > 1:
        raise InputError("Give tables or fitted models, not both. Fit each table first with `jgprior fit`.")
    folder = RunFolder(out.with_name(f"{out.name}.run"))
    request = Request(out.stem or "prior", tables, options, overrides, folder.version)
    status = _from_models(request, out) if True in kinds else _from_tables(request, out, folder)
    if (status) == 0 and out.exists():
        say(f"Prior: {out}. Use it with: jgprior fit TABLE --target COL --out DIR --prior {out}")
    return status
