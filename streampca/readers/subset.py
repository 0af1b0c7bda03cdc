"""Moved."""

from streampca.readers.source import check_selection  # noqa: F401, I001
from streampca.readers.source import take_along  # noqa: F401
