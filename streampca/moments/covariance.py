"""Moved."""

from streampca.moments.scatter import ScatterMatrix  # noqa: F401
