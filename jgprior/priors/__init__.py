"""Priors: `log_prob(theta)`, and `sample(key, num_samples)` where that is possible."""

from jgprior.models.features import FeatureNetwork
from jgprior.priors.base import Flat, Prior
from jgprior.priors.covariance import cov_yx, cov_yx_matrix, g_prior
from jgprior.priors.families import (
    DiagonalGaussian,
    FullGaussian,
    LayerwiseGaussian,
    LowRankGaussian,
    gaussian_mixture,
)
from jgprior.priors.features import FeaturePrior
from jgprior.priors.files import describe, load, save
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.independent import Laplace, Normal
from jgprior.priors.last_layer import LastLayer
from jgprior.priors.layer_scales import LayerScales
from jgprior.priors.mixture import Discrete, Mixture
from jgprior.priors.multivariate import MultivariateNormal
from jgprior.priors.tilted import L1, Tilted

__all__ = [
    "L1",
    "DiagonalGaussian",
    "Discrete",
    "FeatureNetwork",
    "FeaturePrior",
    "Flat",
    "FullGaussian",
    "Gaussians",
    "Laplace",
    "LastLayer",
    "LayerScales",
    "LayerwiseGaussian",
    "LowRankGaussian",
    "Mixture",
    "MultivariateNormal",
    "Normal",
    "Prior",
    "Tilted",
    "cov_yx",
    "cov_yx_matrix",
    "describe",
    "g_prior",
    "gaussian_mixture",
    "load",
    "save",
]
