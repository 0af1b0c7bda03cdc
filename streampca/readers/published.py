"""Moved."""

from streampca.readers.xarray_objects import comes_from_open  # noqa: F401, I001
from streampca.readers.xarray_objects import to_dataset  # noqa: F401
