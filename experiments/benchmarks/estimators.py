"""`Classifier.fit` in one process, beside `LogisticRegressionCV` on rows that are already encoded."""

import warnings

import numpy as np
from sklearn.linear_model import LogisticRegressionCV

import jgprior as jg
from experiments.benchmarks.common import interleaved, ratio, timed
from jgprior.estimators import Classifier


def refits(repeats: int) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 50))
    y = x[:, :5].sum(1) + rng.logistic(size=600) > 0
    fit = lambda model: model.fit(x[(rows := rng.permutation(600)[: rng.integers(450, 550)])], y[rows]).classes_
    fit(Classifier())
    with timed(cold=False) as timing:
        times = interleaved({"ours": lambda: fit(Classifier()), "peer": lambda: fit(LogisticRegressionCV())}, repeats)
    print(
        f"Refits on about 500 × 50: {1000 * np.median(times['ours']):.0f} ms, {ratio(times['peer'], times['ours'])} as "
        f"fast, with {timing.compiling:.1f} s compiling"
    )


def main(quick: bool = False) -> None:
    with warnings.catch_warnings(action="ignore"):
        refits(2 if quick else 30)
        data = jg.data.load("adult").take(slice(1000 if quick else None))
        rows = jg.data.Encoding.fit(data).batch(data, np.float64)
        with timed() as ours:
            Classifier().fit(data.features, data.target)
        with timed() as peer:
            LogisticRegressionCV().fit(*rows)
    print(f"Adult: {ours}; scikit-learn {peer}; {peer.seconds / ours.seconds:.2f}× as fast in all")
