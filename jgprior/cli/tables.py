"""`fit`, `learn-prior` and `predict`. The first two only build a config and run it."""

import sys
from pathlib import Path
from typing import Any

from jgprior._files import write_whole
from jgprior.cli import studies as commands
from jgprior.errors import InputError
from jgprior.runner.config import building as configs
from jgprior.runner.config.overrides import flattened
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.report.console import say

_MAX_CELLS_FOR_NUTS = 100_000
_MAX_CELLS_IN_FLOAT64 = 5_000_000


def table_defaults(is_classification: bool, cells: int) -> dict[str, Any]:
    """The prior and inference that did best on small real tables; see experiments/table_defaults.py."""
    if is_classification:
        return {
            "prior": {"name": "l2", "base_scale": 30, "spare": ["bias"]},
            "select": {"strength": [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 1000], "average": True},
        }
    sampler = {"name": "nuts", "num_chains": 2, "num_warmup": 250, "num_samples": 1000, "target_accept": 0.9}
    return {
        "prior": {"name": "shared_scale", "spare": ["bias", "log_scale"]},
        "inference": sampler if cells <= _MAX_CELLS_FOR_NUTS else "laplace",
    }


def _table_config(
    name: str, tables: list[str], target: str, extra: dict[str, Any], overrides: list[str]
) -> configs.Config:
    first, *others = (str(Path(table).absolute()) for table in tables)
    data = {"name": first, "files": others, "target": target, "test": 0, **extra.get("data", {})}
    return configs.assemble({"name": name, **extra, "data": data}, overrides, Path.cwd())


def fit(table: Path, target: str, out: Path, prior: Path | None, certify: bool, overrides: list[str]) -> int:
    extra: dict[str, Any] = {"task": "certify" if certify else "fit", **({"prior.file": str(prior)} if prior else {})}
    build = lambda: _table_config(table.stem or "table", [str(table)], target, extra, overrides)
    settings = build().trials[0].settings
    from jgprior.runner.recipes.sources import load_source

    data: Any = load_source(settings)
    is_classification = data.target.dtype.kind != "f"
    if certify and not is_classification:
        raise InputError(
            f"--certify is for classification, but {target!r} was read as numbers. If they are classes, set "
            f"data.types.{target}=category."
        )
    cells = len(data) * sum(len(v.cat.categories) if v.dtype.kind != "f" else 1 for _, v in data.features.items())
    if cells > _MAX_CELLS_IN_FLOAT64:
        extra["run"] = {"x64": False}
    if prior and not certify:
        extra["inference"] = "map" if is_classification else "laplace"
    elif not certify:
        defaults = table_defaults(is_classification, cells)
        given = {override.partition("=")[0] for override in overrides}
        # A choice of the user's own switches off the defaults that it would contradict.
        if settings.model.name not in ("auto", "linear", "logistic", "softmax") or settings.model.args:
            defaults = {"prior": "l2", "inference": "map"}
        if settings.prior.name != "none" or given & {"prior", "prior.name", "prior.strength"}:
            defaults.pop("select", None)
        elif "select" in defaults:
            defaults["select"] |= {"average": settings.inference.name == "map", "folds": max(2, min(5, len(data)))}
        extra |= flattened(defaults)
    return commands.run(build(), RunFolder(out))


def learn_prior(arguments: list[str], target: str, group: str | None, out: Path) -> int:
    overrides = [argument for argument in arguments if "=" in argument and not Path(argument).exists()]
    if not (tables := [argument for argument in arguments if argument not in overrides]):
        raise InputError("Name at least one table to learn from.")
    config = _table_config(out.stem or "prior", tables, target, {"task": "learn", "data": {"group": group}}, overrides)
    folder = RunFolder(out.with_name(f"{out.name}.run"))
    if len(config.trials) != 1:
        raise InputError("learn-prior writes one file, so it takes no grid. Use `jgprior run` with task: learn.")
    learned = folder.prior_path(config.trials[0].id)
    if out.exists() and not (out.is_file() and learned.is_file() and out.read_bytes() == learned.read_bytes()):
        raise InputError(f"{out} already exists, and is left as it is. Choose another --out.")
    if (status := commands.run(config, folder)) == 0 and learned.is_file():
        write_whole(out, learned.read_bytes())
        say(f"Prior: {out}. Use it with: jgprior fit TABLE --target COL --out DIR --prior {out}")
    return status


def predict(folder: Path, table: Path, overrides: list[str], trial: str | None, allow_code: bool) -> None:
    from jgprior.data.cells import Layout
    from jgprior.runner.predicting import predict_table
    from jgprior.runner.report.results import load_run, to_csv

    if wrong := [override for override in overrides if not override.startswith("data.read.")]:
        raise InputError(f"predict takes only data.read.KEY=VALUE, not {wrong[0]!r}.")
    run = load_run(folder)
    # The new file may be laid out differently, but its codes for a missing value mean the same.
    trained = run.config.trials[0].settings.data.read
    carried = {"missing": trained.missing, "header_row": 0 if trained.header_row == 0 else None}
    read = (
        _table_config("table", [str(table)], "unused", {"data": {"read": carried}}, overrides)
        .trials[0]
        .settings.data.read
    )
    predictions, notes = predict_table(run, table, Layout(**read.model_dump()), trial, allow_code)
    for note in notes:
        say(f"Warning: {note}", "yellow")
    sys.stdout.flush()
    sys.stdout.buffer.write(to_csv(predictions, index=False).encode())
