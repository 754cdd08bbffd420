"""Built-in models, and simulators whose true loss is known."""

from jgprior.models import likelihoods
from jgprior.models.base import Model as Model
from jgprior.models.density import GaussianMixture
from jgprior.models.linear import Linear, LinearGaussian, Logistic, Softmax
from jgprior.models.networks import CNN, MLP
from jgprior.models.references import perturbed_reference, teacher_reference
from jgprior.models.simulators import FiniteSimulator, LinearGaussianSimulator, Simulator, logistic_simulator
from jgprior.models.wrapped import wrap

__all__ = [
    "CNN",
    "MLP",
    "FiniteSimulator",
    "GaussianMixture",
    "Linear",
    "LinearGaussian",
    "LinearGaussianSimulator",
    "Logistic",
    "Simulator",
    "Softmax",
    "likelihoods",
    "logistic_simulator",
    "perturbed_reference",
    "teacher_reference",
    "wrap",
]
