"""Moved."""

from streampca.manifest.recording import manifest_after  # noqa: F401
