"""The command line: arguments in, runner called, errors out. Exit status: 0 done, 2 bad input, 1 a run failed."""

import atexit
import functools
import gc
import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from jgprior import _defaults as defaults
from jgprior.errors import FitError, InputError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000

app = typer.Typer(
    help="Priors that make Bayesian models generalize.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Config keys to change.")]
_column = lambda text: typer.Option(metavar="COL", help=text)
Likelihood = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="normal, student_t, lognormal, gamma, poisson, negative_binomial, binomial, weibull or ordinal.",
    ),
]
Exposure = Annotated[str | None, _column("Each count's exposure.")]
Trials = Annotated[str | None, _column("The binomial's trials.")]
Event = Annotated[str | None, _column("1 if a time's event was seen, 0 if it is censored.")]
Stderr = Annotated[str | None, _column("Each estimate's known standard error.")]
Weight = Annotated[str | None, _column("How many times each row counts.")]
Flexible = Annotated[bool, typer.Option("--flexible", help="Learn curves and features too.")]
Time = Annotated[
    str | None, _column("The time along which each group has a Gaussian process: numbers, dates or durations.")
]
TimeOrigin = Annotated[
    str | None, typer.Option(metavar="calendar|first", help="`first` counts the time from each group's first row.")
]
Varying = Annotated[
    str | None, typer.Option(metavar="COL,COL", help="The slopes that differ between groups; '' for none.")
]
Curve = Annotated[str | None, typer.Option(metavar="FILE.py:FUNCTION", help="A mean of your own, in JAX.")]
Start = Annotated[str | None, typer.Option(metavar="NAME=VALUE,...", help="Of each of the curve's parameters.")]
Covariate = Annotated[
    list[str] | None, typer.Option(metavar="PARAMETER=COL", help="A group's own column, which moves that parameter.")
]
AllowCode = Annotated[bool, typer.Option("--allow-code", help="Import the model or the curve that was saved, if any.")]
Layout = Annotated[list[str] | None, typer.Argument(metavar="[data.read.KEY=VALUE]...", help="The table's layout.")]
Saved = Annotated[Path, typer.Argument(metavar="DIR|FILE", help="A run folder, a saved model or a prior file.")]
Trial = Annotated[str | None, typer.Option(metavar="ID", help="Which trial, if the run has several.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]


@app.command()
def run(
    config: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as quickstart.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. The default is runs/NAME.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the config and list its trials.")] = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run part I of N, counting from 0.")] = None,
    accept_code: Annotated[
        bool, typer.Option("--accept-code", help="Resume after a harmless edit to your code.")
    ] = False,
) -> None:
    """Run a config's trials. The same command again resumes."""
    from jgprior.cli import studies as commands
    from jgprior.runner.config import building as configs
    from jgprior.runner.execution.folder import RunFolder

    part = commands.parse_shard(shard)
    # An earlier folder's config may hold `${` as plain text, so with --out it is read only by that folder's rules.
    load = functools.cache(lambda version: configs.load(config, overrides or (), version))
    folder = RunFolder(out or Path("runs", load(configs.FORMAT_VERSION).study.name))
    loaded = load(folder.version)
    if dry_run:
        commands.dry_run(loaded, folder, accepts_code=accept_code)
    else:
        if accept_code:
            folder.accept_code(loaded)
        raise typer.Exit(commands.run(loaded, folder, part))


def _columns(target: str | None, group: str | None, likelihood: str | None, *roles: str | None) -> dict[str, Any]:
    keys = "data.exposure", "data.trials", "data.event", "data.stderr", "data.weight"
    return {"data.target": target, "data.group": group, "likelihood": likelihood, **dict(zip(keys, roles, strict=True))}


def _pairs(flag: str, form: str, entries: list[str]) -> list[tuple[str, str]]:
    pairs = [(name.strip(), value.strip()) for name, _, value in (entry.partition("=") for entry in entries)]
    if not all(name and value for name, value in pairs):
        raise InputError(f"{flag} must be of the form {form}, but got {','.join(entries)!r}.")
    return pairs


def _curve(curve: str | None, start: str | None, covariate: list[str] | None) -> dict[str, Any]:
    starts = _pairs("--start", "NAME=VALUE,NAME=VALUE", start.split(",") if start else [])
    if len(dict(starts)) < len(starts):
        raise InputError("--start names a parameter twice. Keep one.")
    links = _pairs("--covariate", "PARAMETER=COL", covariate or [])
    covariates = {name: [column for parameter, column in links if parameter == name] for name, _ in links}
    return {"learn.curve": curve, "learn.start": dict(starts) or None, "learn.covariates": covariates or None}


def _learning(varying: str | None, flexible: bool, time: str | None, time_origin: str | None) -> dict[str, Any]:
    slopes = None if varying in (None, "auto") else [name.strip() for name in str(varying).split(",") if name.strip()]
    return {
        "learn.flexible": flexible or None,
        "learn.varying": slopes,
        "learn.time": time,
        "learn.time_origin": time_origin,
    }


@app.command()
def fit(
    table: Annotated[Path, typer.Argument(help="CSV, TSV, Parquet, Excel or .npz.")],
    target: Annotated[str, _column("The column to predict.")],
    out: Annotated[Path, typer.Option(help="The run folder.")],
    overrides: Overrides = None,
    prior: Annotated[
        str | None, typer.Option(metavar="FILE", help="A file from learn-prior, or `wide`; with --by, `ml`.")
    ] = None,
    certify: Annotated[
        bool, typer.Option("--certify", help="Train a classifier with a certificate of its error.")
    ] = False,
    group: Annotated[
        str | None,
        _column("Names each row's subject, whose rows then count as one unit. It pools the groups; see --by."),
    ] = None,
    by: Annotated[
        list[str] | None, _column("Fit each of this column's groups. Repeat it for crossed factors; A/B nests B in A.")
    ] = None,
    varying: Varying = None,
    flexible: Flexible = False,
    time: Time = None,
    time_origin: TimeOrigin = None,
    curve: Curve = None,
    start: Start = None,
    covariate: Covariate = None,
    allow_code: AllowCode = False,
    likelihood: Likelihood = None,
    exposure: Exposure = None,
    trials: Trials = None,
    event: Event = None,
    stderr: Stderr = None,
    weight: Weight = None,
) -> None:
    """Fit a model to your own table, and write a report."""
    from jgprior.cli import tables

    options = _columns(target, group, likelihood, exposure, trials, event, stderr, weight)
    options["prior.name" if prior in ("wide", "ml") and not Path(prior).exists() else "prior.file"] = prior
    if (
        not by
        and (flexible or varying is not None or time)
        and not any(each.startswith("data.by=") for each in overrides or ())
    ):
        raise InputError(
            "--varying, --flexible and --time are for a model of all groups. Name their column with --by COL."
        )
    options |= {"data.by": by or None, "prior.allow_code": allow_code or None}
    options |= _learning(varying, flexible, time, time_origin) | _curve(curve, start, covariate)
    raise typer.Exit(tables.fit(table, out, options | {"task": "certify" if certify else "fit"}, overrides or []))


@app.command()
def predict(
    folder: Saved,
    table: Annotated[Path, typer.Argument(help="Columns are matched by name; extra ones are ignored.")],
    overrides: Layout = None,
    trial: Trial = None,
    allow_code: AllowCode = False,
    curve: Curve = None,
    interval: Annotated[float | None, typer.Option(metavar="MASS", help="Add a central interval, such as 0.9.")] = None,
    survival: Annotated[
        list[float] | None, typer.Option(metavar="TIME", help="Add the chance of surviving to this time.")
    ] = None,
    randomised: Annotated[
        bool, typer.Option("--randomised", help="The predictor that a PAC-Bayes certificate covers.")
    ] = False,
    seed: Annotated[int | None, typer.Option(min=0, help="For --randomised, which otherwise draws afresh.")] = None,
) -> None:
    """Write predictions as CSV on standard output, one row per row of the table."""
    from jgprior.cli import models

    models.predict(
        folder,
        table,
        overrides or [],
        trial,
        models.Code(allow_code, curve),
        interval=interval,
        survival=survival or [],
        randomised=randomised,
        seed=seed,
    )


@app.command()
def summary(
    folder: Saved,
    mass: Annotated[float, typer.Option(help="Of the intervals.")] = defaults.MASS,
    trial: Trial = None,
    of: Annotated[
        str | None,
        typer.Option(
            metavar="WHAT",
            help="For a model of all groups: population (the default), spread, correlations, groups or new-group. "
            "For a prior: new-group (the default) or population. For any: profile, the curve along each input.",
        ),
    ] = None,
    allow_code: AllowCode = False,
    curve: Curve = None,
) -> None:
    """Show a model's or a prior's coefficients in the columns' own units; as CSV when piped."""
    from jgprior.cli import models

    models.summary(folder, mass, trial, of, models.Code(allow_code, curve))


@app.command()
def update(
    folder: Annotated[Path, typer.Argument(metavar="DIR|FILE", help="From `fit --by`, or a saved grouped model.")],
    table: Annotated[Path, typer.Argument(help="More rows, of old groups or new.")],
    out: Annotated[Path, typer.Option(help="A new place, or the same one.")],
    overrides: Layout = None,
    trial: Trial = None,
    weight: Weight = None,
    again: Annotated[bool, typer.Option("--again", help="Add rows that the model has had already.")] = False,
    allow_code: AllowCode = False,
    curve: Curve = None,
) -> None:
    """Give a model of all groups more rows, without learning its population again."""
    from jgprior.cli import models, updating

    updating.update(
        folder,
        table,
        out,
        overrides or [],
        code=models.Code(allow_code, curve),
        trial=trial,
        weight=weight,
        again=again,
    )


@app.command()
def learn_prior(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="TABLE... [KEY=VALUE]...", help="One table; or a table, or a fitted model, for each group."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The prior file. Its run folder is OUT.run.")],
    target: Annotated[str | None, _column("The column to predict.")] = None,
    group: Annotated[str | None, _column("The column that names each row's group.")] = None,
    flexible: Flexible = False,
    varying: Varying = None,
    time: Time = None,
    time_origin: TimeOrigin = None,
    curve: Curve = None,
    start: Start = None,
    covariate: Covariate = None,
    likelihood: Likelihood = None,
    exposure: Exposure = None,
    trials: Trials = None,
    event: Event = None,
    stderr: Stderr = None,
    weight: Weight = None,
) -> None:
    """Learn a prior file from earlier data, for `fit --prior`."""
    from jgprior.cli import tables

    options = _columns(target, group, likelihood, exposure, trials, event, stderr, weight)
    raise typer.Exit(
        tables.learn_prior(
            arguments,
            out,
            options
            | {"task": "learn", **_learning(varying, flexible, time, time_origin), **_curve(curve, start, covariate)},
        )
    )


@app.command()
def design(
    prior: Annotated[Path, typer.Argument(help="A prior file for the control arm.")],
    sizes: Annotated[str, typer.Option(metavar="CONTROL,TREATED", help="In subjects, or in units of exposure.")],
    threshold: Annotated[
        float, typer.Option(help="The probability of benefit that success needs.")
    ] = defaults.Trial.threshold,
    margin: Annotated[float, typer.Option(help="By how much the treated arm must be better.")] = defaults.Trial.margin,
    better: Annotated[str, typer.Option(metavar="higher|lower", help="Which way is better.")] = defaults.Trial.better,
    sigma: Annotated[float | None, typer.Option(help="One subject's sd, for a normal outcome.")] = None,
    effect: Annotated[
        float | None,
        typer.Option(help="The true treated value less the control's. By default, one that gives 80% power."),
    ] = None,
    at: Annotated[
        list[str] | None, typer.Option(metavar="COL=VALUE", help="For each of the prior's covariates.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The page with the figures.")] = Path("design.html"),
) -> None:
    """Draw a two-arm trial's type I error and power, with and without a prior; as CSV when piped."""
    from jgprior.cli import designing

    values = dict(_pairs("--at", "COL=VALUE", at or []))
    designing.design(
        prior, sizes, effect, out, threshold=threshold, margin=margin, better=better, sigma=sigma, at=values
    )


@app.command()
def init(name: Annotated[str, typer.Argument(help="A shipped config, such as quickstart.")]) -> None:
    """Copy a shipped config here, to edit."""
    from jgprior.cli import studies as commands

    commands.init(name)


@app.command()
def status(folder: Folder) -> None:
    """List a run's trials: done, failed or pending; under SLURM, also queued, running or stopped."""
    from jgprior.cli import studies as commands

    commands.status(commands.RunFolder(folder))


@app.command()
def report(folder: Folder) -> None:
    """Merge a run's trials, and write report.html, figures/ (PDF, SVG) and tables/ (Markdown, LaTeX)."""
    from jgprior.cli import studies as commands

    commands.report(commands.RunFolder(folder), exports=True)


@app.command()
def check(
    cpu: Annotated[bool, typer.Option("--cpu", help="Check the CPU's float32, with no accelerator.")] = False,
) -> None:
    """Check this machine's accelerator against float64 on its CPU, and time both."""
    from jgprior.cli import checking

    raise typer.Exit(checking.check(cpu))


def main(arguments: list[str] | None = None) -> None:
    from jgprior.runner.execution.stopping import Interrupted

    # Imports and tracing make millions of objects and little garbage; at exit there is no need to look for any.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # A config may name a module in the working directory, as `python -m` would find it.
    sys.path.append(str(Path.cwd()))
    for stream in (sys.stdout, sys.stderr):  # a locale may have no π
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="jgprior")
    except (InputError, FitError, OSError, Interrupted) as error:
        from jgprior.runner.report.console import say

        if isinstance(error, Interrupted):
            say(str(error), "yellow")
            sys.exit(128 + error.number)
        say(f"Error: {error}", "red")
        is_path_fault = isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError | IsADirectoryError)
        sys.exit(2 if isinstance(error, InputError) or is_path_fault else 1)
