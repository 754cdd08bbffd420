"""NumPyro models in and out, and export to ArviZ."""

from jgprior.interop.arviz_export import to_arviz
from jgprior.interop.numpyro_models import NumPyroModel
from jgprior.interop.numpyro_priors import as_distribution, with_jensen_gap

__all__ = ["NumPyroModel", "as_distribution", "to_arviz", "with_jensen_gap"]
