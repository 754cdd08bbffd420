"""python -m experiments.grouped [TABLE ...] [--seeds 5] [--out DIR]. It resumes, from a file for each result."""

import argparse
import functools
import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.grouped import ours
from experiments.grouped.experts import experts_for
from experiments.grouped.rivals import RIVALS
from experiments.grouped.tables import TABLES, split

MIXED = ["intercepts", "slopes", "correlated"]
OURS = ["linear", "flexible", "over time"]
"""The last is flexible too, with `time=`."""


def _kept(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def results_of(folder: Path, name: str, seed: int) -> Iterator[dict[str, Any]]:
    """The old groups are the same whichever rows the new ones show, so each prior is learned once."""
    table = TABLES[name]

    @functools.cache
    def prior(method: str) -> Any:
        time = table.time if method == "over time" else None
        return ours.learned(split(name, seed), table.n, seed, flexible=method != "linear", time=time)

    for seen in ["random"] + ["first"] * bool(table.time):
        rows = split(name, seed, forecast=seen == "first")
        rivals = RIVALS | experts_for(rows)

        def compute(method: str, rows: Any = rows, rivals: Any = rivals) -> dict[str, Any]:
            return {"loss": rivals[method](rows).mean()} if method in rivals else ours.scores(rows, prior(method))

        for method in [*rivals, *OURS[: 2 + bool(table.time)]]:
            figures = _kept(folder / f"{name}-{seed}-{seen}-{method}.json", functools.partial(compute, method))
            yield {"table": name, "seed": seed, "seen": seen, "method": method, **figures}


def beside_the_best(results: pd.DataFrame) -> pd.DataFrame:
    """Gains are paired by split. Each table's best rival is the one with the least mean test loss."""
    rows = {}
    for name, table in results.groupby("table", sort=False):
        losses = table.pivot(index="seed", columns="method", values="loss")
        means, own = losses.mean(), "over time" if "over time" in losses else "flexible"
        best, mixed = means.drop(OURS, errors="ignore").idxmin(), means[MIXED].idxmin()
        gain, linear_gain = losses[best] - losses[own], losses[mixed] - losses.linear
        rows[name] = {
            "best": best,
            "its loss": means[best],
            **means.reindex(OURS),
            "gain": gain.mean(),
            "±": gain.sem(),
            "over the expert": (losses[means.drop([*OURS, *RIVALS], errors="ignore").idxmin()] - losses[own]).mean(),
            "linear over mixed": linear_gain.mean(),
            "± ": linear_gain.sem(),
            **table[table.method == own][["coverage", "far_coverage"]].mean(),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def report(results: pd.DataFrame) -> None:
    has_time = results.table.map(lambda name: bool(TABLES[name].time))
    for (is_over_time, seen), part in results.groupby([has_time, "seen"], sort=False):
        table = beside_the_best(part)
        table = table if seen == "first" else table.drop(columns="far_coverage")
        title = f"{'Tables over time' if is_over_time else 'Other tables'}, from n {seen} rows"
        print(f"\n{title}\n{table.round(3).to_string()}")
        print(
            f"Mean gain {table.gain.mean():.3f}; over the expert's models alone, {table['over the expert'].mean():.3f}"
        )
    for method, part in results.query("seen == 'random' and method in @OURS").groupby("method"):
        print(
            f"\n{method}: 90% intervals hold {part.groupby('table').coverage.mean().mean():.1%}; conflict warnings "
            f"for {part.conflicts.sum() / part.groups.sum():.1%} of {part.groups.sum():.0f} groups; "
            f"{part.converged.sum()} of {len(part)} converged; a new group fits in {part.milliseconds.median():.0f} ms"
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Learned priors beside their rivals.")
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/grouped"))
    arguments = parser.parse_args(argv)
    if not shutil.which("Rscript"):
        parser.error("The strongest rivals need Rscript with mgcv on the PATH. conda-forge has it as r-mgcv.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    cases = itertools.product(arguments.tables, range(arguments.seeds))
    report(pd.DataFrame([result for name, seed in cases for result in results_of(arguments.out, name, seed)]))


if __name__ == "__main__":
    main()
