"""Plots of a fitted model, drawn with Matplotlib.

Each function returns its figure, and those that need only one Axes take `ax`. Modes are counted from 1.
"""

from streampca.errors import require

require("matplotlib", "plot")

from streampca.plot.coupled import coupled  # noqa: E402
from streampca.plot.overview import scree, summary  # noqa: E402
from streampca.plot.patterns import component, components, regression  # noqa: E402
from streampca.plot.scores import biplot, control_chart, correlation_circle, score_scatter, score_series  # noqa: E402

__all__ = [
    "biplot",
    "component",
    "components",
    "control_chart",
    "correlation_circle",
    "coupled",
    "regression",
    "score_scatter",
    "score_series",
    "scree",
    "summary",
]
