"""Rows in groups: their evidence, its optimum, the uncertainty about that, and the prior for a new group."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
