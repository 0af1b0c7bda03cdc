"""Pictures of a fitted model. Each returns its Matplotlib figure, and those of one panel take `ax`."""

from streampca.errors import require

require("matplotlib", "plot")

from streampca.plot.maps import component, components  # noqa: E402
from streampca.plot.planes import biplot, correlation_circle, score_scatter  # noqa: E402
from streampca.plot.series import control_chart, score_series  # noqa: E402
from streampca.plot.sheet import summary  # noqa: E402
from streampca.plot.variance import scree  # noqa: E402

__all__ = [
    "biplot",
    "component",
    "components",
    "control_chart",
    "correlation_circle",
    "score_scatter",
    "score_series",
    "scree",
    "summary",
]
