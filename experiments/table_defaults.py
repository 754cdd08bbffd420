"""The defaults of `jgprior fit` beside scikit-learn, on real tables cut to 50–500 rows.

The peers are LogisticRegressionCV scored by log-loss, and BayesianRidge, on the same encoded rows. Regression
losses are of the standardised target. Run: python -m experiments.table_defaults
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.linear_model import BayesianRidge, LogisticRegressionCV

import jgprior as jg
from jgprior.data.dataset import split_rows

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


def peer_loss(train: Any, test: Any) -> float:
    if train[1].dtype.kind == "f":
        return -stats.norm.logpdf(test[1], *BayesianRidge().fit(*train).predict(test[0], return_std=True)).mean()
    logits = LogisticRegressionCV(scoring="neg_log_loss").fit(*train).decision_function(test[0])
    # From the logits, because its probabilities can round to zero and make the loss infinite.
    logits = np.column_stack([0 * logits, logits]) if logits.ndim == 1 else logits
    return -special.log_softmax(logits, axis=1)[np.arange(len(test[1])), test[1]].mean()


def compare(name: str, n: int, most: int, seed: int) -> dict[str, Any]:
    data = jg.data.load(name)
    train, _, test = map(data.take, split_rows(len(data), seed, n=n, test=min(1000, len(data) - most)))
    kind = jg.estimators.Classifier if name in CLASSIFICATION else jg.estimators.Regressor
    model = kind(random_state=seed).fit(train.features, train.target)
    encoding = model.fitted_.encoding
    ours = model.losses(test.features, test.target).mean() - np.log(encoding.target.scale)
    return {"table": name, "n": n, "ours": ours, "peer": peer_loss(encoding.batch(train), encoding.batch(test))}


def main(num_seeds: int = 8) -> pd.DataFrame:
    cases = [(name, n, max(sizes)) for name, sizes in (CLASSIFICATION | REGRESSION).items() for n in sizes]
    with warnings.catch_warnings(action="ignore"):
        results = pd.DataFrame([compare(*case, seed) for case in cases for seed in range(num_seeds)])
    by_case = results.assign(difference=results.ours - results.peer).groupby(["table", "n"], sort=False)
    table = by_case.agg(ours=("ours", "mean"), peer=("peer", "mean"), paired_error=("difference", "sem"))
    return table.assign(ratio=table.ours / table.peer)


if __name__ == "__main__":
    table = main()
    print(table.round(3).to_string())
    print(
        f"mean loss {table.ours.mean():.3f} against {table.peer.mean():.3f}; ratio: mean {table.ratio.mean():.3f}, "
        f"worst {table.ratio.max():.3f}"
    )
