"""Moved."""

from streampca.models.transforms.projection import Project, Reconstruct, result_dtype  # noqa: F401
