"""Priors that make Bayesian models generalize. Names load on first use, so importing this is cheap."""

import lazy_loader

__version__ = "0.1.0"

# The public names stand once, in __init__.pyi, where type checkers read them too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
