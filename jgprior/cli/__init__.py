"""The command line: arguments in, runner called, errors out. Exit status: 0 done, 2 bad input, 1 a run failed."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from jgprior.errors import FitError, InputError

app = typer.Typer(
    help="Priors that make Bayesian models generalize.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Config keys to change.")]
Target = Annotated[str, typer.Option(metavar="COL", help="The column to predict.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]


@app.command()
def run(
    config: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as quickstart.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. The default is runs/NAME.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the config and list its trials.")] = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run part I of N, counting from 0.")] = None,
) -> None:
    """Run a config's trials. The same command again resumes."""
    from jgprior.cli import studies as commands
    from jgprior.runner.config import building as configs
    from jgprior.runner.execution.folder import RunFolder

    loaded, part = configs.load(config, overrides or ()), commands.parse_shard(shard)
    folder = RunFolder(out or Path("runs", loaded.study.name))
    if dry_run:
        commands.dry_run(loaded, folder)
    else:
        raise typer.Exit(commands.run(loaded, folder, part))


@app.command()
def fit(
    table: Annotated[Path, typer.Argument(help="CSV, TSV, Parquet, Excel or .npz.")],
    target: Target,
    out: Annotated[Path, typer.Option(help="The run folder.")],
    overrides: Overrides = None,
    prior: Annotated[Path | None, typer.Option(help="A file from learn-prior.")] = None,
    certify: Annotated[
        bool, typer.Option("--certify", help="Train a classifier with a certificate of its error.")
    ] = False,
) -> None:
    """Fit a model to your own table, and write a report."""
    from jgprior.cli import tables as shorthands

    raise typer.Exit(shorthands.fit(table, target, out, prior, certify, overrides or []))


@app.command()
def predict(
    folder: Folder,
    table: Annotated[Path, typer.Argument(help="Columns are matched by name; extra ones are ignored.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[data.read.KEY=VALUE]...", help="The table's layout.")
    ] = None,
    trial: Annotated[str | None, typer.Option(metavar="ID", help="Which trial, if the run has several.")] = None,
    allow_code: Annotated[
        bool, typer.Option("--allow-code", help="Import the run's own model, if it has one.")
    ] = False,
) -> None:
    """Write predictions as CSV on standard output, one row per row of the table."""
    from jgprior.cli import tables as shorthands

    shorthands.predict(folder, table, overrides or [], trial, allow_code)


@app.command()
def learn_prior(
    arguments: Annotated[
        list[str], typer.Argument(metavar="TABLE... [KEY=VALUE]...", help="One pool, or one table per task.")
    ],
    target: Target,
    out: Annotated[Path, typer.Option(help="The prior file. Its run folder is OUT.run.")],
    group: Annotated[str | None, typer.Option(metavar="COL", help="The column that names each row's task.")] = None,
) -> None:
    """Learn a prior file from earlier data, for `fit --prior`."""
    from jgprior.cli import tables as shorthands

    raise typer.Exit(shorthands.learn_prior(arguments, target, group, out))


@app.command()
def init(name: Annotated[str, typer.Argument(help="A shipped config, such as quickstart.")]) -> None:
    """Copy a shipped config here, to edit."""
    from jgprior.cli import studies as commands

    commands.init(name)


@app.command()
def status(folder: Folder) -> None:
    """List a run's trials: done, failed or pending."""
    from jgprior.cli import studies as commands

    commands.status(commands.RunFolder(folder))


@app.command()
def report(folder: Folder) -> None:
    """Merge a run's trials, and write report.html, figures/ (PDF, SVG) and tables/ (Markdown, LaTeX)."""
    from jgprior.cli import studies as commands

    commands.report(commands.RunFolder(folder), exports=True)


def main(arguments: list[str] | None = None) -> None:
    from jgprior.runner.execution.stopping import Interrupted

    # A config may name a module in the working directory, as `python -m` would find it.
    sys.path.append(str(Path.cwd()))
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
