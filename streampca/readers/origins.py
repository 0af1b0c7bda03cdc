"""Moved."""

from streampca.readers.provenance import is_mapped  # noqa: F401
