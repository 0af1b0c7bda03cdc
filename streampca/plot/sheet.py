"""A model on one sheet."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from streampca.plot.maps import Patterns
from streampca.plot.planes import score_scatter
from streampca.plot.series import score_series
from streampca.plot.style import new_figure, read_scores
from streampca.plot.variance import scree

if TYPE_CHECKING:
    from streampca.models import PCA


def summary(model: PCA, scores: Any = None) -> Figure:
    """The leading patterns and the scree plot, with the series and scatter of `scores` if given."""
    k = model.n_components_
    scores = None if scores is None else read_scores(scores, range(1, min(k, 3) + 1))
    patterns = Patterns(model, range(1, min(k, 4) + 1))
    heights = [patterns.height, 3.2] + ([] if scores is None else [2.4])
    figure = new_figure(10, sum(heights) + 0.4)
    kind = f", {model.derivation_}" if model.derivation_ else ""
    figure.suptitle(
        f"{model.n_samples_seen_:,.0f} samples of {model.eigensystem_.n_features:,} features: "
        f"{model.explained_variance_ratio_.sum():.1%} of the variance in {k} mode{'s' * (k > 1)}{kind}"
    )
    parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    patterns.draw(parts[0])
    if scores is not None and k > 1:
        left, right = parts[1].subplots(1, 2, width_ratios=[3, 2])
        scree(model, ax=left)
        score_scatter(model, scores, ax=right)
    else:
        scree(model, ax=parts[1].add_subplot())
    if scores is not None:
        score_series(scores, ax=parts[2].add_subplot())
    return figure
