"""Moved."""

from streampca.readers.lazy import RECYCLED_BYTES  # noqa: F401, I001
from streampca.readers.lazy import reusing_buffers  # noqa: F401
