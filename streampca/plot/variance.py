"""The scree plot."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from streampca.errors import InputError
from streampca.models.options import checked_count
from streampca.plot.style import BLUE, GREY, ORANGE, panel

if TYPE_CHECKING:
    from streampca.models import PCA

_RULES = ("kaiser", "elbow", "broken_stick", "parallel", "bic")


def scree(
    model: PCA,
    *,
    modes: int | None = None,
    rules: Sequence[str] | None = None,
    n_effective: float | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Each mode's share of the variance, the cumulative share, North's errors and the rules' choices.

    Args:
        modes: how many to show. The default is a few more than were kept, and at most 30.
        rules: the default is those of five common rules that this model can answer.
        n_effective: the number of independent samples, for the error bars.
    """
    modes = None if modes is None else checked_count("modes", modes)
    kept = model.n_components_
    system = model.eigensystem_
    total = system.total_variance or 1
    share = system.values[: modes or min(30, max(10, kept + 5))] / total
    choices = _choices(model, rules)
    figure, ax = panel(ax)
    numbers = np.arange(1, len(share) + 1)
    colours = [BLUE if number <= kept else "#b5cde3" for number in numbers]
    ax.bar(numbers, share, color=colours, width=0.75, label="kept mode")
    if not model.derivation_:
        error = model.uncertainty("north", n_effective=n_effective)["standard_error"].values[: len(share)]
        error = error / total
        ax.errorbar(
            numbers[:kept], share[:kept], error, fmt="none", color="black", lw=1, label="standard error"
        )
    ax.plot(numbers, np.cumsum(share), ".-", color=ORANGE, lw=1.2, label="cumulative")
    for count in choices:
        ax.axvline(count + 0.5, color=GREY, lw=0.8, ls=":")
    if choices:
        lines = [f"{', '.join(names).replace('_', ' ')}: {count}" for count, names in sorted(choices.items())]
        ax.plot([], [], color=GREY, lw=0.8, ls=":", label="\n".join(lines))
    ax.set(xlabel="mode", ylabel="share of variance", xlim=(0.4, len(share) + 0.6), ylim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(fontsize="small", loc="center right", edgecolor="none", framealpha=0.9)
    return figure


def _choices(model: PCA, rules: Sequence[str] | None) -> dict[int, list[str]]:
    choices: dict[int, list[str]] = {}
    for rule in _RULES if rules is None else rules:
        with suppress(*([InputError] if rules is None else [])):
            choices.setdefault(model.select(rule), []).append(rule)
    return choices
