"""Moved."""

from streampca.readers.times import STORED_AS  # noqa: F401
