"""Chooses how host memory is copied: in C, or with numpy if kvd was built without a compiler."""

__all__ = ["COPIER", "copy", "put"]

try:
    from ._copy import copy, put

    COPIER = "native"
except ImportError:
    from .numpy_copy import copy, put

    COPIER = "numpy"
