"""Which samples a writer has announced, but not yet filled."""

from __future__ import annotations

from math import prod

import numpy as np

from streampca.eigensystem import Array
from streampca.graph import Resources
from streampca.models.fitted import Fitted
from streampca.models.record import View
from streampca.models.tails import covering
from streampca.solvers.scanning import Boxes, scan


def _expected(fitted: Fitted | None, order: Array | None, fills: Array | None) -> Array | None:
    """The source's columns in which a written sample differs from an unwritten one."""
    if fitted is None:
        return None
    mean, variance = map(fitted.spread, (fitted.preprocessor.mean, fitted.eigensystem.feature_variance))
    if order is not None:
        mean, variance = mean[order], variance[order]
    expected: Array = ~np.isnan(mean)
    telling = expected if fills is None else expected & ((mean != fills) | (variance > 0))
    return telling if telling.any() else expected


def _fills(view: View) -> Array | None:
    source = view.source
    fills = np.array([each.unwritten for each in source.fields])
    if not view.stores and np.isnan(fills).all():
        return None
    if view.stores and source.options.get("absent_chunks") != "fill":
        for chunks in list(view.stores.values())[-1]:
            fills[chunks.field] = chunks.fill
    return np.repeat(fills, [prod(source.feature_sizes(each).values()) for each in source.fields])


def look(
    view: View, wanted: Array, order: Array | None, previous: Fitted | None, resources: Resources
) -> tuple[Array, Array]:
    """For every sample, whether it must wait, and in files its checksum. Only the wanted ones are read."""
    waiting, checksums = np.zeros(len(wanted), bool), np.zeros(len(wanted), np.uint64)
    if not wanted.any():
        return waiting, checksums
    (source, rows), fills = covering(view, np.flatnonzero(wanted)), _fills(view)
    steps = np.unravel_index(rows, view.source.sample_shape or (1,))[view.axis]
    features = np.arange(source.n_features) if order is None else order
    if (expected := _expected(previous, order, fills)) is None:
        boxes = Boxes.of(source, fills, np.ones(source.n_features, bool))
        expected = boxes.spread(scan(source, boxes, steps, resources).last >= 0)
        expected |= not expected.any()
    boxes = Boxes.of(source, fills, expected)
    found = scan(source, boxes, steps, resources, features if view.rows else None)
    waiting[rows], checksums[rows] = found.waiting(steps), found.checksums
    for part, span in zip(view.source.parts, view.rows, strict=True):
        # A time that is announced but not written reads as the origin of the time axis.
        if (
            view.dated
            and part.path in view.stores
            and len(keys := view.dated.keys[span]) > 2
            and keys[-1] < keys[0] < keys[1]
        ):
            waiting[span.stop - 1] |= len(view.source.sample_dims) == 1
    return waiting, checksums
