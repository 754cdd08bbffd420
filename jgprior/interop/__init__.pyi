from .arviz_export import to_arviz as to_arviz
from .numpyro_models import NumPyroModel as NumPyroModel
from .numpyro_priors import as_distribution as as_distribution
from .numpyro_priors import sample_sites as sample_sites
from .numpyro_priors import with_jensen_gap as with_jensen_gap
