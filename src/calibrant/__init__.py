"""Calibrant: whether a classifier's probabilities can be trusted, how far off they are, and how to fix them.

Each public name is imported on first use, which keeps `import calibrant` and `calibrant --help` instant.
`__init__.pyi` lists the names, for type checkers and for this module.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
