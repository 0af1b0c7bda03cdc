"""Moved."""

from streampca.models.transforms.rows import Anomalies, SamplePasses  # noqa: F401
