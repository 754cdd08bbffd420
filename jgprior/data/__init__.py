"""Named data sets, users' tables, feature encoding and splits. Nothing here uses JAX."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
