"""Moved."""

from streampca.models.transforms.distances import Contributions, Distances  # noqa: F401
