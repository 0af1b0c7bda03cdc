"""Moved."""

from streampca.models.storage import locked  # noqa: F401
