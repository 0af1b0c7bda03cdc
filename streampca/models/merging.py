"""Joining models that were fitted apart."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from streampca.errors import InputError
from streampca.manifest.merging import merge_manifests, same_samples_error, times_may_meet
from streampca.models.fitted import check_one_variable
from streampca.models.stream_state import StreamState
from streampca.models.streaming import Streaming, mask_error
from streampca.models.time_settings import merged_clock
from streampca.moments import SufficientStatistics
from streampca.solvers import MaskChanged, Stream
from streampca.solvers.merging import copied, merge_into
from streampca.solvers.refining import AGREEMENT, same_samples
from streampca.typing import Array

S = TypeVar("S", bound=Streaming)


def _state_of(model: Any) -> StreamState:
    state: StreamState | None = getattr(model, "_state", None)
    if state is None:
        raise InputError(
            "only fitted models with their state can be merged: not those saved with state=False"
        )
    stream = state.stream
    if not isinstance(stream, Stream) or (stream.half_life is not None and not stream.timed):
        raise InputError(
            "models with a `window`, or a `half_life` in samples, depend on the order of their samples: "
            "add the data to one model with `partial_fit` instead"
        )
    return state


def _settings(model: Streaming) -> dict[str, Any]:
    state = _state_of(model)
    stream, problem, inputs = cast(Stream, state.stream), state.stream.problem, state.inputs
    return {
        "kind": type(model).__name__,
        "center": problem.design.center,
        "standardize": problem.scaling.standardize,
        "climatology": inputs.time_settings.climatology,
        "time zone": inputs.time_settings.zone or "UTC",
        "detrend": problem.design.degree,
        "calendar": inputs.time_settings.calendar,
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
    inputs, other_inputs = _state_of(first).inputs, _state_of(other).inputs
    if ours["detrend"]:
        inputs.time_settings.check_units(other_inputs.time_settings.units)
    order, size = inputs.layout.match_layout(other_inputs.layout), inputs.layout.n_features
    weights = [_state_of(model).stream.problem.scaling.weights for model in (first, other)]
    mine, others = (np.ones(size) if each is None else each for each in weights)
    if not np.allclose(mine if order is None else mine[order], others, rtol=1e-5, atol=0, equal_nan=True):
        raise InputError("the models differ in `weights`: fit them alike")
    return order


def _is_distinctive(statistics: SufficientStatistics[Any]) -> bool:
    """Different samples have the same moments if they are very few, or were standardised beforehand."""
    moments = np.array([statistics.regression.mean(), np.sqrt(statistics.squares / statistics.counts.weight)])
    return statistics.counts.weight > 2 and bool(np.ptp(moments, axis=1).max() > AGREEMENT * moments[1].max())


def _check_moments(states: list[StreamState]) -> None:
    """The last guard, where fingerprints cannot be compared: as for features in another order."""
    found = ((cast(Stream, state.stream).statistics, state.manifest) for state in states)
    known = [(each, manifest) for each, manifest in found if each is not None and _is_distinctive(each)]
    # One feature's mean rules out nearly all the pairs at once.
    means = np.array([each.regression.mean()[0] for each, _ in known])
    for number, (ours, manifest) in enumerate(known):
        slack = AGREEMENT * np.sqrt(ours.squares[0] / ours.counts.weight) + 1e-12 * abs(means[number])
        for other in np.flatnonzero(np.abs(means[number + 1 :] - means[number]) <= slack) + number + 1:
            theirs, other_manifest = known[other]
            alike = ours.counts.rows == theirs.counts.rows and same_samples(ours, theirs)
            if alike and times_may_meet(manifest, other_manifest):
                raise same_samples_error()


def merge(models: Iterable[S]) -> S:
    """The model of all the samples that these models saw, with the first one's options. None is changed."""
    if not isinstance(models, Iterable):
        raise InputError(f"cannot merge a {type(models).__name__}: give a list of models")
    models = list(models)
    if not models:
        raise InputError("there are no models to merge: give at least one")
    first, inputs = models[0], _state_of(models[0]).inputs
    executor, states = first._resources(), []
    check_one_variable([_state_of(model).inputs for model in models])
    time_settings = merged_clock([_state_of(model).inputs.time_settings for model in models])
    orders = [None, *(_check_alike(first, other) for other in models[1:])]
    for model, order in zip(models, orders, strict=True):
        with model._lock:
            state = _state_of(model)
            stream = copied(cast(Stream, state.stream), executor, order)
            states.append(replace(state, stream=stream, manifest=state.manifest.copy(), express=None))
    first._take_options(states[0])
    state = replace(
        states[0],
        manifest=merge_manifests([each.manifest for each in states], orders),
        inputs=replace(inputs, time_settings=time_settings),
        recounted=sum(each.recounted for each in states),
        weighted=any(each.weighted for each in states),
        revisions=[revision for each in reversed(states) for revision in each.revisions],
        paths={path for each in states for path in each.paths},
        oriented_by=None,
        warned=False,
    )
    _check_moments(states)
    for other in states[1:]:
        try:
            merge_into(cast(Stream, state.stream), cast(Stream, other.stream), executor)
        except MaskChanged as error:
            raise mask_error(error, inputs, "a later model") from None
        state.add_notes(other.notes)
    merged = first._unfitted_copy()
    merged._state = state
    return merged
