from .learning import learn_prior as learn_prior
from .results.carried import CarriedPrior as CarriedPrior
from .scikit import Classifier as Classifier
from .scikit import Regressor as Regressor
from .scikit import load as load
