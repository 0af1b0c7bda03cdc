"""Moved."""

from streampca.stats.control import Limits, contributions, control_limits, log_density, precisions  # noqa: F401
