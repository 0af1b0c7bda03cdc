"""Moved."""

from streampca.manifest.scan import FeatureMoments as Expectation  # noqa: F401
