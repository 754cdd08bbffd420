"""How a model's outputs become a distribution of the target. Each family is one file."""

from jgprior.errors import InputError, suggest
from jgprior.models.likelihoods.base import Likelihood
from jgprior.models.likelihoods.binomial import Binomial
from jgprior.models.likelihoods.classes import Classes
from jgprior.models.likelihoods.gamma import Gamma
from jgprior.models.likelihoods.lognormal import LogNormal
from jgprior.models.likelihoods.negative_binomial import NegativeBinomial
from jgprior.models.likelihoods.normal import KnownError, Normal
from jgprior.models.likelihoods.ordinal import Ordinal
from jgprior.models.likelihoods.poisson import Poisson
from jgprior.models.likelihoods.student_t import StudentT
from jgprior.models.likelihoods.weibull import Weibull

__all__ = [
    "Binomial",
    "Classes",
    "Gamma",
    "KnownError",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "StudentT",
    "Weibull",
]

Gaussian = Normal
FAMILIES: dict[str, type[Likelihood]] = {
    family.name: family
    for family in (Classes, Ordinal, Normal, StudentT, Poisson, NegativeBinomial, Binomial, Weibull, LogNormal, Gamma)
}


def family_named(name: str) -> type[Likelihood]:
    if not isinstance(name, str) or name not in FAMILIES:
        raise InputError(f"There is no likelihood {name!r}. {suggest(str(name), FAMILIES)}")
    return FAMILIES[name]


def named(name: str, num_classes: int | None = None, role: str | None = None) -> Likelihood:
    """The likelihood of a table, which may have one column in a `role`, such as `exposure`."""
    family = family_named(name)
    if role not in (None, family.role):
        takers = " or ".join(each.name for each in FAMILIES.values() if each.role == role)
        raise InputError(f"The likelihood {name} takes no `{role}` column. Use {takers}, or leave it out.")
    return family.of_table(num_classes, role is not None)
