"""Moved."""

from streampca.manifest.scan import fingerprint_vector as projection  # noqa: F401
from streampca.manifest.scan import row_fingerprints as project  # noqa: F401
from streampca.manifest.scan import value_type  # noqa: F401
