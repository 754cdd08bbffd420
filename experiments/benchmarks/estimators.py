"""`Classifier.fit` in one process, beside `LogisticRegressionCV` on rows that are already encoded."""

from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import LogisticRegressionCV

import jgprior as jg
from experiments.benchmarks.common import Row, interleaved, timed
from jgprior.estimators import Classifier


def refits(repeats: int) -> Row:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 50))
    y = x[:, :5].sum(1) + rng.logistic(size=600) > 0
    fit = lambda model: model.fit(x[(rows := rng.permutation(600)[: rng.integers(450, 550)])], y[rows]).classes_
    fit(Classifier())
    times = interleaved({"ours": lambda: fit(Classifier()), "peer": lambda: fit(LogisticRegressionCV())}, repeats)
    return Row("refitting a `Classifier` on about 500 × 50", times["ours"], "scikit-learn", times["peer"])


def measure(quick: bool) -> Iterator[Row]:
    yield refits(2 if quick else 30)
    data = jg.data.load("adult").take(slice(1000 if quick else None))
    rows = jg.data.Encoding.fit(data).batch(data, np.float64)
    with timed() as ours:
        Classifier().fit(data.features, data.target)
    with timed() as peer:
        LogisticRegressionCV().fit(*rows)
    yield Row("fitting Adult", ours, "scikit-learn", peer)
