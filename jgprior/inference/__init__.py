"""The generalized posterior, and ways to fit it, score it and predict from it."""

from jgprior.inference.annealing import Annealing
from jgprior.inference.ensemble import fit_ensemble
from jgprior.inference.laplace import fit_laplace
from jgprior.inference.map import fit_map
from jgprior.inference.marginal import log_marginal, select_by_marginal
from jgprior.inference.nuts import sample_nuts
from jgprior.inference.posterior import Posterior
from jgprior.inference.prediction import evaluate, model_average_loss, predict
from jgprior.inference.selection import cross_validate
from jgprior.inference.sgmcmc import sample_sgmcmc
from jgprior.inference.vi import fit_vi

__all__ = [
    "Annealing",
    "Posterior",
    "cross_validate",
    "evaluate",
    "fit_ensemble",
    "fit_laplace",
    "fit_map",
    "fit_vi",
    "log_marginal",
    "model_average_loss",
    "predict",
    "sample_nuts",
    "sample_sgmcmc",
    "select_by_marginal",
]
