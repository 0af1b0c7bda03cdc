"""Moved."""

from streampca.models.result import FitResult  # noqa: F401
