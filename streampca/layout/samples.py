"""Moved."""

from streampca.layout.labels import UNNAMED, mapping_attrs, series_like  # noqa: F401
