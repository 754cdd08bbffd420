"""Statistics of per-example losses, and regularizers of θ built from them."""

from jgprior.regularizers.ensembles import diversity
from jgprior.regularizers.penalties import InputGradient, JensenGap, LossVariance, Regularizer
from jgprior.regularizers.rates import inverse_rate, rate_function
from jgprior.regularizers.running import RunningGap, RunningVariance
from jgprior.regularizers.samples import map_samples
from jgprior.regularizers.statistics import jensen_gap, loss_variance
from jgprior.regularizers.tuning import LearnedWeights

__all__ = [
    "InputGradient",
    "JensenGap",
    "LearnedWeights",
    "LossVariance",
    "Regularizer",
    "RunningGap",
    "RunningVariance",
    "diversity",
    "inverse_rate",
    "jensen_gap",
    "loss_variance",
    "map_samples",
    "rate_function",
]
