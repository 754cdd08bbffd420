"""python -m experiments.studies [NAME ...] [--quick] [--out DIR]"""

import argparse
import importlib
from pathlib import Path

import matplotlib
import pandas as pd

from jgprior.runner.report.figures import STYLE

NAMES = (
    "taylor",
    "input_gradients",
    "overfitting",
    "regularizers",
    "across_groups",
    "regression",
    "sampled_images",
    "cold_posterior",
    "transfer",
    "weak_source",
    "new_tasks",
    "omniglot",
    "gradient_search",
    "wrong_models",
    "noisy_labels",
    "text",
    "narrowing",
    "few_groups",
    "all_groups",
    "average_effects",
    "counts_and_ratings",
    "next_try",
    "design",
    "certificate_coverage",
)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Run studies. Each writes NAME.csv and NAME.svg, and prints a table.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; the default is all")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that they run")
    parser.add_argument("--redraw", action="store_true", help="read NAME.csv instead of running")
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no study {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or NAMES:
        study, table = importlib.import_module(f"experiments.studies.{name}"), arguments.out / f"{name}.csv"
        if not arguments.redraw:
            pd.DataFrame(study.run(arguments.quick)).to_csv(table, index=False)
        results = pd.read_csv(table)
        with matplotlib.rc_context({**STYLE, "svg.fonttype": "none", "text.parse_math": True}):
            study.draw(results).savefig(table.with_suffix(".svg"), metadata={"Date": None})
        print(f"\n{name}\n{study.summarise(results).to_string()}", flush=True)


if __name__ == "__main__":
    main()
