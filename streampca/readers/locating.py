"""Moved."""

from streampca.readers.filesystem import locate  # noqa: F401
