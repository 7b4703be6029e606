"""Batches from the loaderd daemon, as PyTorch, JAX, CuPy or NumPy arrays."""

from ._batch import Batch
from ._loader import Loader
from ._native import version as _version
from ._table import Pending, Table

__all__ = ["Batch", "Loader", "Pending", "Table"]
__version__ = _version()
