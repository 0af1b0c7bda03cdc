"""Moved."""

from streampca.readers.zarr import open_store  # noqa: F401
