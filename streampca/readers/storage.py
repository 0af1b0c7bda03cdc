"""Moved."""

from streampca.readers.filesystem import File  # noqa: F401, I001
from streampca.readers.filesystem import describe  # noqa: F401
from streampca.readers.filesystem import wrap_io_errors  # noqa: F401
