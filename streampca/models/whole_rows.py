"""Moved."""

from streampca.models.transforms.rows import WholeRows, WholeRowScores, refuse_iterator  # noqa: F401
