"""How unusual a sample is under a fitted eigensystem."""

from streampca.scoring.distances import contributions, distances, log_likelihood, noise_variance
from streampca.scoring.limits import Limits, control_limits

__all__ = ["Limits", "contributions", "control_limits", "distances", "log_likelihood", "noise_variance"]
