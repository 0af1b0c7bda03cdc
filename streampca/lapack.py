"""Moved."""

from streampca.linalg.blas import NARROW, blas_threads, subtract_product, thin_product  # noqa: F401
from streampca.linalg.eigen import svd  # noqa: F401
