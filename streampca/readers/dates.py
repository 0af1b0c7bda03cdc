"""Moved."""

from streampca.readers.times import as_array  # noqa: F401, I001
from streampca.readers.times import later  # noqa: F401
