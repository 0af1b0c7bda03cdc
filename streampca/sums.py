"""Moved."""

from streampca.stats.sums import GroupSums  # noqa: F401
