"""Moved."""

from streampca.readers.cf import VALID_TIME_NAMES  # noqa: F401, I001
from streampca.readers.cf import differing_units  # noqa: F401
from streampca.readers.cf import has_time_units  # noqa: F401
from streampca.readers.cf import holds_dates  # noqa: F401
from streampca.readers.cf import is_axis  # noqa: F401
from streampca.readers.cf import is_identifier  # noqa: F401
from streampca.readers.cf import is_level  # noqa: F401
from streampca.readers.cf import is_position  # noqa: F401
from streampca.readers.cf import is_rotated_latitude  # noqa: F401
from streampca.readers.cf import is_time  # noqa: F401
from streampca.readers.cf import marked_as_axis  # noqa: F401
from streampca.readers.cf import named_as_time  # noqa: F401
from streampca.readers.cf import tells_dates  # noqa: F401
from streampca.readers.cf import time_dim  # noqa: F401
