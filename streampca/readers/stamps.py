"""Moved."""

from streampca.readers.variables import stored_chunks  # noqa: F401, I001
from streampca.readers.variables import StoredChunks  # noqa: F401
