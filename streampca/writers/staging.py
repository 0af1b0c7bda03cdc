"""Moved."""

from streampca.writers.target import stage  # noqa: F401
