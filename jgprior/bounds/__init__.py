"""R, the PAC-Bayes bounds, and the kl inverse. Every bound says what `kind` of claim it is."""

from jgprior.bounds.deviations import deviation_bound, prior_deviation_bound
from jgprior.bounds.kl import catoni, gaussian_kl, holdout_bound, kl_inverse, pac_bayes_kl
from jgprior.bounds.overfitting import overfitting_term
from jgprior.bounds.posteriors import expectation_bound, high_probability_bound, variational_bound

__all__ = [
    "catoni",
    "deviation_bound",
    "expectation_bound",
    "gaussian_kl",
    "high_probability_bound",
    "holdout_bound",
    "kl_inverse",
    "overfitting_term",
    "pac_bayes_kl",
    "prior_deviation_bound",
    "variational_bound",
]
