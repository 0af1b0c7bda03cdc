"""Moved."""

from streampca.stats.uncertainty import anderson, bootstrap, north, separated, shrink, vector_errors  # noqa: F401
