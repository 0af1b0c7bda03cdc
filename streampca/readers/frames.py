"""Moved."""

from streampca.readers.tables import COLUMN_TYPE  # noqa: F401, I001
from streampca.readers.tables import exact_values  # noqa: F401
