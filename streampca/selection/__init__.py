"""Rules for the number of modes to keep."""

from streampca.selection.rules import NEED_ALL_MODES, NEED_DATA, RULES, check_rule, select
from streampca.selection.truncation import MoreModesNeeded

__all__ = ["NEED_ALL_MODES", "NEED_DATA", "RULES", "MoreModesNeeded", "check_rule", "select"]
