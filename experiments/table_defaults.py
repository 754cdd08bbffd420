"""The defaults of `jgprior fit` beside scikit-learn, on real tables cut to 50–500 rows.

The peers are LogisticRegressionCV scored by log-loss, and BayesianRidge, on the same encoded rows. Regression
losses are of the standardised target. Run: python -m experiments.table_defaults [FOLDER]; it resumes.
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.linear_model import BayesianRidge, LogisticRegressionCV

import jgprior as jg
from jgprior.cli.tables import table_defaults
from jgprior.runner import config
from jgprior.runner.execution import execute
from jgprior.runner.execution.folder import RunFolder

CLASSIFICATION = {
    "breast_cancer": (50, 300),
    "ionosphere": (50, 200),
    "sonar": (100,),
    "wine": (60,),
    "german_credit": (100, 500),
    "spambase": (100, 500),
    "mushroom": (50, 500),
    "adult": (50, 500),
}
REGRESSION = {
    "diabetes": (50, 300),
    "concrete": (50, 500),
    "energy": (100,),
    "yacht": (50,),
    "wine_quality_red": (100,),
}


def beside_peer(model: Any, thetas: Any, train: Any, test: Any) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore"):
        if train[1].dtype.kind == "f":
            peer = -stats.norm.logpdf(test[1], *BayesianRidge().fit(*train).predict(test[0], return_std=True))
        else:
            logits = LogisticRegressionCV(scoring="neg_log_loss").fit(*train).decision_function(test[0])
            # From the logits, because its probabilities can round to zero and make the loss infinite.
            logits = np.column_stack([0 * logits, logits]) if logits.ndim == 1 else logits
            peer = -special.log_softmax(logits, axis=1)[np.arange(len(test[1])), test[1]]
    return {"ours": float(jg.model_average_loss(model.loss, thetas, test)), "peer": float(peer.mean())}


def main(folder: Path, seeds: str = "0..7") -> pd.DataFrame:
    frames = []
    for name, tables in (("classification", CLASSIFICATION), ("regression", REGRESSION)):
        grids = [
            {
                "data": [table],
                "data.n": list(sizes),
                "data.test": [min(1000, len(jg.data.load(table)) - max(sizes))],
                "seed": seeds,
            }
            for table, sizes in tables.items()
        ]
        settings = {
            "name": name,
            **table_defaults(name == "classification", 0),
            "metrics": ["experiments.table_defaults:beside_peer"],
            "grid": grids,
        }
        execute(config.build(settings), RunFolder(folder / name))
        frames.append(jg.load_run(folder / name).results)
    results = pd.concat(frames).assign(difference=lambda frame: frame.ours - frame.peer)
    table = results.groupby(["data.name", "data.n"], sort=False).agg(
        ours=("ours", "mean"), peer=("peer", "mean"), paired_error=("difference", "sem")
    )
    return table.assign(ratio=table.ours / table.peer)


if __name__ == "__main__":
    table = main(Path(sys.argv[1] if sys.argv[1:] else "runs/table_defaults"))
    print(table.round(3).to_string())
    print(
        f"mean loss {table.ours.mean():.3f} against {table.peer.mean():.3f}; ratio: mean {table.ratio.mean():.3f}, "
        f"worst {table.ratio.max():.3f}"
    )
