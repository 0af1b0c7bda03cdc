"""Moved."""

from streampca.linalg.blas import COLUMNS_AT_ONCE, matmul_in_place  # noqa: F401, I001
from streampca.linalg.eigen import EPSILON, orthonormalize  # noqa: F401
from streampca.linalg.eigen import FLOAT32_EPSILON as SINGLE_EPSILON  # noqa: F401
from streampca.linalg.eigen import singular_decomposition, symmetric_decomposition  # noqa: F401
