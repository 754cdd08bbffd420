from .all_groups import GroupedClassifier as GroupedClassifier
from .all_groups import GroupedRegressor as GroupedRegressor
from .learning import learn_prior as learn_prior
from .loading import load as load
from .results.prior import CarriedPrior as CarriedPrior
from .scikit import Classifier as Classifier
from .scikit import Regressor as Regressor
