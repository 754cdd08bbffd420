from .carried import CarriedPrior as CarriedPrior
from .learning import learn_prior as learn_prior
from .scikit import Classifier as Classifier
from .scikit import Regressor as Regressor
from .scikit import load as load
