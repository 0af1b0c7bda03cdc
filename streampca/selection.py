"""Moved."""

from streampca.stats.selection import NEED_ALL_MODES, NEED_DATA, MoreModesNeeded, check_rule, select  # noqa: F401
