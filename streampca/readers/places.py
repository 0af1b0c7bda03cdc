"""Moved."""

from streampca.readers.cf import all_distinct  # noqa: F401, I001
from streampca.readers.cf import differing_parameter  # noqa: F401
from streampca.readers.cf import equal_values  # noqa: F401
from streampca.readers.cf import is_grid_mapping  # noqa: F401
from streampca.readers.cf import is_map  # noqa: F401
from streampca.readers.cf import may_identify  # noqa: F401
from streampca.readers.cf import unrepeated  # noqa: F401
