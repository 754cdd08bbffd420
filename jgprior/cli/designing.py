"""`design`."""

import sys
import warnings
from pathlib import Path
from typing import Any

from jgprior._files import write_whole
from jgprior.cli import models
from jgprior.decisions.borrowing import compare
from jgprior.decisions.trial import TwoArmTrial
from jgprior.errors import InputError
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.runner.report.console import say, show_table
from jgprior.runner.report.design import design_page, overview, rule_in_words


def design(path: Path, sizes: str, effect: float | None, out: Path, **options: Any) -> None:
    try:
        control, treated = map(float, sizes.split(","))
    except ValueError:
        raise InputError(f"--sizes must be two numbers, such as 6,24, but got {sizes!r:.60}.") from None
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out is a page, so its name must end in .html, but it is {out}.")
    prior = models.open_saved(path)
    if not isinstance(prior, CarriedPrior):
        raise InputError(f"{path} is a fitted model. Give a file from `jgprior learn-prior`.")
    with warnings.catch_warnings(record=True, action="always") as raised:
        trial = TwoArmTrial(prior, (control, treated), **options)
        comparison = compare(trial, effect)
    for message in dict.fromkeys(str(each.message) for each in raised or ()):
        say(f"Warning: {message}", "yellow")
    write_whole(out, design_page(trial, comparison))
    say(f"Its effective size (ELIR) is {prior.effective_size(trial.sigma, at=trial.at):.3g}.")
    say(rule_in_words(trial, comparison.effect))
    rows = overview(comparison)
    show_table(list(rows[0]), [list(row.values()) for row in rows], stderr=True)
    say(f"The figures are in {out}.")
    if not sys.stdout.isatty():
        models.write(comparison.curves)
