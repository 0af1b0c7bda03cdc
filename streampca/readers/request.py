"""Moved."""

from streampca.readers.source import AbsentChunks  # noqa: F401, I001
from streampca.readers.source import NoSuchVariable  # noqa: F401
from streampca.readers.source import SeveralVariables  # noqa: F401
