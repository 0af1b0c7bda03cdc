"""Moved."""

from streampca.model_file.records import Node, from_json, to_json  # noqa: F401
