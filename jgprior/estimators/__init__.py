"""Frame in, fitted model out: scikit-learn estimators, and priors learned from earlier groups."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
