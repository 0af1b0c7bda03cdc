"""Moved."""

from streampca.readers import locate_dataset as locate_whole  # noqa: F401
