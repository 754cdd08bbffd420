"""python -m experiments.grouped [TABLE ...] [--seeds 5] [--out DIR]. It resumes, from a file for each result."""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.grouped.ours import learned
from experiments.grouped.rivals import RIVALS
from experiments.grouped.tables import TABLES, split

MIXED = ["intercepts", "slopes", "correlated"]
OURS = ["linear", "flexible"]


def result(folder: Path, name: str, seed: int, seen: str, method: str) -> dict[str, Any]:
    if not (path := folder / f"{name}-{seed}-{seen}-{method}.json").exists():
        rows, began = split(name, seed, forecast=seen == "first"), time.perf_counter()
        if method in RIVALS:
            found = {"loss": float(RIVALS[method](rows).mean()), "seconds": time.perf_counter() - began}
        else:
            found = learned(rows, TABLES[name].n, seed, flexible=method == "flexible")
        path.write_text(json.dumps(found))
    return {"table": name, "seed": seed, "seen": seen, "method": method, **json.loads(path.read_text())}


def beside_the_best(results: pd.DataFrame) -> pd.DataFrame:
    """Gains are paired by split. Each table's best rival is the one with the least mean test loss."""
    rows = {}
    for name, table in results.groupby("table", sort=False):
        losses = table.pivot(index="seed", columns="method", values="loss")
        best, mixed = (losses[list(names)].mean().idxmin() for names in (RIVALS, MIXED))
        gain, linear_gain = losses[best] - losses.flexible, losses[mixed] - losses.linear
        rows[name] = {
            **losses[[*RIVALS, *OURS]].mean(),
            "best": best,
            "gain": gain.mean(),
            "±": gain.sem(),
            "linear over mixed": linear_gain.mean(),
            "± ": linear_gain.sem(),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def report(results: pd.DataFrame) -> None:
    for seen, part in results.groupby("seen", sort=False):
        table = beside_the_best(part)
        print(f"\nFrom n {seen} rows\n{table.round(3).to_string()}\nMean gain {table.gain.mean():.3f}")
    for method, part in results.query("seen == 'random' and method in @OURS").groupby("method"):
        print(
            f"\n{method}: 90% intervals hold {part.groupby('table').coverage.mean().mean():.1%}; conflict warnings "
            f"for {part.conflicts.sum() / part.groups.sum():.1%} of {part.groups.sum():.0f} groups; "
            f"{part.converged.sum()} of {len(part)} converged; a new group fits in {part.milliseconds.median():.0f} ms"
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Learned priors beside six rivals.")
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/grouped"))
    arguments = parser.parse_args(argv)
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = [
        result(arguments.out, name, seed, seen, method)
        for name, seed in itertools.product(arguments.tables, range(arguments.seeds))
        for seen in ["random"] + ["first"] * bool(TABLES[name].time)
        for method in [*RIVALS, *OURS]
    ]
    report(pd.DataFrame(results))


if __name__ == "__main__":
    main()
