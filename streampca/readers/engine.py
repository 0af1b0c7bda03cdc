"""Moved."""

from streampca.readers.backend import StreampcaBackend  # noqa: F401
