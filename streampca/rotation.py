"""Moved."""

from streampca.stats.rotation import rotation  # noqa: F401
