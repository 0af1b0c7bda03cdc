"""The options that shape a stream's state, and so cannot change between batches."""

from __future__ import annotations

from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.layout import Layout, feature_weights
from streampca.layout.labels import to_coordinates
from streampca.models.options import checked_span
from streampca.readers import Field, Source
from streampca.typing import Array

_FIXED = (
    "center",
    "standardize",
    "weights",
    "climatology",
    "detrend",
    "missing",
    "ddof",
    "half_life",
    "window",
)


def plain_options(model: object) -> dict[str, Any]:
    """As a model file holds them."""
    plain = {}
    for name in _FIXED:
        value = getattr(model, name)
        if name in ("half_life", "window"):
            value = checked_span(name, value)
        elif name == "weights" and not isinstance(value, str | None):
            value = "an array"
        plain[name] = value
    return plain


def option_changed(name: str) -> InputError:
    return InputError(
        f"`{name}` was changed after the model's first samples, to which it cannot apply: "
        "set it back, or `fit` afresh"
    )


def same_weights(given: Any, layout: Layout, known: Array | None) -> bool:
    """Whether `given` comes to the multipliers `known`, however it is shaped or ordered."""
    fields = tuple(
        Field(grid.name, grid.dims, np.broadcast_to(0.0, grid.shape), grid.shape) for grid in layout.grids
    )
    labels = to_coordinates(layout.labels).to_dataset() if layout.labelled else None
    features = Source(fields, (), labels, layout.kind)
    try:
        found = feature_weights(given, features)
    except InputError:
        return False
    assert found is not None and known is not None
    return np.allclose(found, known, rtol=1e-12, atol=0, equal_nan=True)
