"""Moved."""

from streampca.preprocess.missing import empty_columns, refuse_infinity  # noqa: F401
