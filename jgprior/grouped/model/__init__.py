"""The model: its rows, how they are observed, and its population's parameters with their hyperprior.

Predictors and populations are defined with `models` and `priors`, because a prior's file holds them.
"""

from jgprior.models.predictors import Predictor as Predictor
from jgprior.models.process import Process as Process
from jgprior.priors.populations import NoiseLevels as NoiseLevels
from jgprior.priors.populations import Population as Population
