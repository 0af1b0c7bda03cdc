"""A model as a notebook shows it."""

from __future__ import annotations

from html import escape

from streampca.models.model import Model

_MODES = 10
_NAMES = 12


def as_html(model: Model, derivation: str) -> str:
    heading = f"<pre>{escape(repr(model))}</pre>"
    if model._result is None:
        return heading
    layout = model._fitted.layout
    columns = layout.feature_names()
    names = [f"{grid.name} {dict(grid.sizes)}" for grid in layout.grids] if columns is None else list(columns)
    listed = ", ".join(names[:_NAMES]) + (f" and {len(names) - _NAMES} more" if len(names) > _NAMES else "")
    facts = "; ".join(filter(None, [listed if layout.labelled else "", derivation]))
    ratios = model.explained_variance_ratio_[:_MODES]
    rows = "".join(
        f"<tr><td>{index + 1}</td><td>{variance:.6g}</td><td>{ratio:.2%}</td><td>{total:.2%}</td>"
        f'<td><div style="width:{200 * ratio:.0f}px;height:0.8em;background:#2166ac"></div></td></tr>'
        for index, (variance, ratio, total) in enumerate(
            zip(model.explained_variance_[:_MODES], ratios, ratios.cumsum(), strict=True)
        )
    )
    header = "".join(f"<th>{name}</th>" for name in ("mode", "variance", "share", "cumulative", ""))
    return f"<div>{heading}<p>{escape(facts)}</p><table><tr>{header}</tr>{rows}</table></div>"
