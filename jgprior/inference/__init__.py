"""The generalized posterior, and ways to fit it, score it and predict from it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
