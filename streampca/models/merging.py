"""Joining models that were fitted apart."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.models.clock import merged_clock
from streampca.models.fitted import check_one_variable
from streampca.models.overlap import merged_record
from streampca.models.record import Record
from streampca.models.streaming import Streaming, mask_error
from streampca.solvers import MaskChanged, Stream
from streampca.solvers.merging import copied, merge_into

S = TypeVar("S", bound=Streaming)


def _stream_of(model: Any) -> Stream:
    stream = getattr(model, "_stream", None)
    if stream is None:
        raise InputError(
            "only fitted models with their state can be merged: not those saved with state=False"
        )
    if not isinstance(stream, Stream) or (stream.half_life is not None and not stream.timed):
        raise InputError(
            "models with a `window`, or a `half_life` in samples, depend on the order of their samples: "
            "add the data to one model with `partial_fit` instead"
        )
    return stream


def _settings(model: Streaming) -> dict[str, Any]:
    stream = _stream_of(model)
    problem, inputs = stream.problem, model._inputs
    assert inputs is not None
    return {
        "kind": type(model).__name__,
        "center": problem.design.center,
        "standardize": problem.scaling.standardize,
        "climatology": inputs.clock.climatology,
        "time zone": inputs.clock.zone or "UTC",
        "detrend": problem.design.degree,
        "calendar": inputs.clock.calendar,
        "missing": problem.missing,
        "ddof": problem.ddof,
        "half_life": stream.half_life,
    }


def _check_alike(first: Streaming, other: Streaming) -> Array | None:
    """Returns the first model's feature for each of the other's; None where they are in order."""
    ours, theirs = _settings(first), _settings(other)
    for name, value in ours.items():
        if value != theirs[name]:
            raise InputError(
                f"the models differ in `{name}`, {value!r} against {theirs[name]!r}: fit them alike"
            )
    if ours["missing"] == "mean":
        raise InputError(
            "models with missing='mean' filled their gaps with different means: fit all the data at once"
        )
    if ours["detrend"] and ours["calendar"] is None:
        raise InputError(
            "merging models with `detrend` needs a time coordinate, to place their samples: add one"
        )
    assert first._inputs is not None and other._inputs is not None
    if ours["detrend"]:
        first._inputs.clock.check_units(other._inputs.clock.units)
    order = first._inputs.layout.match_layout(other._inputs.layout)
    size = first._inputs.layout.n_features
    weights = [_stream_of(model).problem.scaling.weights for model in (first, other)]
    mine, others = (np.ones(size) if each is None else each for each in weights)
    if not np.allclose(mine if order is None else mine[order], others, rtol=1e-5, atol=0, equal_nan=True):
        raise InputError("the models differ in `weights`: fit them alike")
    return order


def merge(models: Iterable[S]) -> S:
    """The model of all the samples that these models saw, with the first one's options. None is changed."""
    if not isinstance(models, Iterable):
        raise InputError(f"cannot merge a {type(models).__name__}: give a list of models")
    models = list(models)
    if not models:
        raise InputError("there are no models to merge: give at least one")
    first, stream = models[0], _stream_of(models[0])
    resources = first._resources()
    assert first._inputs is not None
    stream = copied(stream, resources)
    first._check_options()
    notes = dict(first._notes or {})
    check_one_variable([model._inputs for model in models if _stream_of(model) and model._inputs])
    clock = merged_clock([model._inputs.clock for model in models if model._inputs])
    for other in models[1:]:
        try:
            merge_into(stream, copied(_stream_of(other), resources, _check_alike(first, other)), resources)
        except MaskChanged as error:
            raise mask_error(error, first._inputs, "a later model") from None
        notes |= {name: notes.get(name, 0) + count for name, count in (other._notes or {}).items()}
    records = [model._record or Record() for model in models]
    record = merged_record(records, [_stream_of(model).summary for model in models])
    merged = copy(first)
    merged._reset()
    merged._record, merged._fixed, merged._loaded = record, first._fixed, first._loaded
    merged._stream, merged._inputs, merged._notes = stream, replace(first._inputs, clock=clock), notes
    return merged
