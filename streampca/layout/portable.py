"""Moved."""

from streampca.layout.storage import as_nullable as typed  # noqa: F401
from streampca.layout.storage import as_text, is_text, legal_attrs, legal_names, legal_values  # noqa: F401
from streampca.layout.storage import to_json_types as plain  # noqa: F401
