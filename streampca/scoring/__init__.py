"""How unusual a sample is under a fitted eigensystem."""

from streampca.scoring.distances import contributions, log_density, precisions
from streampca.scoring.limits import Limits, control_limits

__all__ = ["Limits", "contributions", "control_limits", "log_density", "precisions"]
