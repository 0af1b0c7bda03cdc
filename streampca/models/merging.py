"""Merging models that were fitted to different samples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from streampca.errors import InputError
from streampca.layout.align import check_identity
from streampca.layout.selection import Selection, differing_option
from streampca.manifest.merging import merge_manifests, same_samples_error, times_may_meet
from streampca.models.base import BaseEstimator, StreamingModel
from streampca.models.lags.stream import LaggedStream
from streampca.models.options import ModelOptions, executor_for, same_means
from streampca.models.result import FitResult
from streampca.models.state import StreamState, mask_error
from streampca.models.time_settings import TimeSettings, merge_time_settings
from streampca.models.updating import add_completed_periods
from streampca.models.waiting import Waiting, count_periods, joined
from streampca.moments import SufficientStatistics
from streampca.readers.cf import VALID_TIME_NAMES
from streampca.solvers import MaskChanged, Stream, Window
from streampca.solvers.refine import AGREEMENT, same_samples
from streampca.typing import Array

Mergeable = TypeVar("Mergeable", bound=StreamingModel[Any])


def merge(models: Iterable[Mergeable]) -> Mergeable:
    """Combine models that were fitted to different samples into the model of all those samples.

    No data is read, so parts of a data set can be fitted on different machines, saved, and merged.

    Parameters
    ----------
    models : iterable of PCA, or iterable of SparsePCA
        Fitted models with the same features, mask and preprocessing. None of them is changed.

    Returns
    -------
    PCA or SparsePCA
        A new model with the first one's options. It can be updated and merged again. Its modes have
        the signs of the first model that was oriented, if any was. If the models select different times in
        `sel`, it selects none.

    Raises
    ------
    InputError
        If the models differ in features or preprocessing, share samples, or have no state. Models with a
        `window`, a `half_life` in samples or ``missing="mean"`` cannot be merged either.

    See Also
    --------
    PCA.partial_fit : Add a batch to one model.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(200, 4))
    >>> merged = sp.merge([sp.PCA(2).fit(data[:50]), sp.PCA(2).fit(data[50:])])
    >>> merged.n_samples_seen_
    200
    >>> np.allclose(merged.explained_variance_, sp.PCA(2).fit(data).explained_variance_)
    True
    """
    if not isinstance(models, Iterable):
        raise InputError(f"cannot merge a {type(models).__name__}: give a list of models")
    models = list(models)
    if not models:
        raise InputError("there are no models to merge: give at least one")
    first, states = models[0], [_state_of(model) for model in models]
    for model in models[1:]:
        _check_same("kind", type(first).__name__, type(model).__name__)
    merged = first._copy_with(None)
    if any(differing_option(states[0].inputs.selection, state.inputs.selection) for state in states):
        # The first model's range of time would hide the others' samples from `refine` and `update`.
        times = _time_names(states[0])
        sel = {name: wanted for name, wanted in (first._options()["sel"] or {}).items() if name not in times}
        merged.set_params(sel=sel or None)
    return merged._copy_with(_merge_states(states, merged._options()))


def _time_names(state: StreamState) -> set[str]:
    """The names in `sel` that select times, in which merged models may differ."""
    dims = state.inputs.layout.sample_dims
    return {"time", *VALID_TIME_NAMES, *(dims if len(dims) == 1 else ())}


def _state_of(model: object) -> StreamState:
    if isinstance(model, BaseEstimator) and not isinstance(model, StreamingModel):
        raise InputError(f"{type(model).__name__} models cannot be merged: fit one to all the data")
    if not isinstance(model, BaseEstimator) or (state := model._state) is None:
        raise InputError(
            "only fitted models with their state can be merged: not those saved with state=False"
        )
    _stream_of(state)
    return state


def _stream_of(state: StreamState) -> Any:
    """Return the state's stream, unless it is of a kind that cannot be merged."""
    stream = state.stream
    if isinstance(stream, Window) or (stream.half_life is not None and not stream.timed):
        raise InputError(
            "models with a `window`, or a `half_life` in samples, depend on the order of their samples: "
            "add the data to one model with `partial_fit` instead"
        )
    return stream


def _merge_states(states: Sequence[StreamState], options: ModelOptions) -> StreamState:
    """Return a new, unsolved state of all the samples, with its features in the first one's order."""
    executor, inputs = executor_for(options), states[0].inputs
    _check_same_variable(states)
    time_settings = merge_time_settings([state.inputs.time_settings for state in states])
    orders = [None, *(_match(states[0], other) for other in states[1:])]
    copies = []
    for state, order in zip(states, orders, strict=True):
        with state.lock:
            stream = _stream_of(state).copy(executor, order)
            copies.append(replace(state, stream=stream, manifest=state.manifest.copy(), batch_schema=None))
        if members := state.inputs.time_settings.members:
            numbers = np.zeros(stream.problem.design.n_members, int)  # a refused batch may leave spare ones
            numbers[: len(members)] = [time_settings.members.index(member) for member in members]
            stream.renumber_members(numbers, len(time_settings.members))
    if (selection := inputs.selection) is not None:
        asked = Selection.of(options) or Selection()
        dropped = _time_names(states[0]).difference(asked.criteria)
        criteria = {name: wanted for name, wanted in selection.criteria.items() if name not in dropped}
        inputs = copies[0].inputs = replace(inputs, selection=replace(selection, criteria=criteria))
    copies[0].set_options(options)
    merged = replace(
        copies[0],
        manifest=merge_manifests([state.manifest for state in copies], orders),
        inputs=replace(inputs, time_settings=time_settings),
        recounted=sum(state.recounted for state in copies),
        weighted=any(state.weighted for state in copies),
        revisions=[revision for state in reversed(copies) for revision in state.revisions],
        paths={path for state in copies for path in state.paths},
        waiting=joined(_waiting(state, order) for state, order in zip(copies, orders, strict=True)),
        result=None,
        oriented_by=None,
        keeps_signs=any(state.keeps_signs for state in copies),
        signs_from=_chosen_signs(copies, orders),
        warned=False,
    )
    _check_moments_differ(copies)
    if isinstance(lagged := copies[0].stream, LaggedStream):  # each must join at an end of those so far
        copies[1:] = sorted(copies[1:], key=lambda state: lagged.distance(_stream_of(state)))
    for other in copies[1:]:
        try:
            _stream_of(merged).merge(_stream_of(other), executor)
        except MaskChanged as error:
            raise mask_error(error, inputs, "a later model") from None
        merged.add_notes(other.notes)
    add_completed_periods(merged)
    _recount_incomplete(merged, states)
    return merged


def _recount_incomplete(merged: StreamState, states: Sequence[StreamState]) -> None:
    """Count once a period that several models had a part of, or not at all if they complete it."""
    if (selection := merged.inputs.selection) is None:
        return
    apart = sum(count_periods(state.waiting, selection) for state in states)
    notes = dict(merged.notes)
    count = max(notes.pop("incomplete_periods", 0) - apart, 0) + count_periods(merged.waiting, selection)
    merged.notes = notes | ({"incomplete_periods": count} if count else {})


def _waiting(state: StreamState, order: Array | None) -> Waiting | None:
    """A model's unfinished periods, with the features in the merged order."""
    if state.waiting is None or order is None:
        return state.waiting
    return replace(state.waiting, means=state.waiting.means[:, np.argsort(order)])


def _chosen_signs(states: Sequence[StreamState], orders: Sequence[Array | None]) -> FitResult | None:
    """The modes of the first model whose signs were chosen, with the features in the merged order."""
    for state, order in zip(states, orders, strict=True):
        if (result := state.signs_from) is None:
            continue
        if order is None:
            return result
        columns, system = order[result.preprocessor.columns], result.eigensystem
        return replace(
            result,
            preprocessor=replace(result.preprocessor, columns=np.sort(columns)),
            eigensystem=replace(system, vectors=system.vectors[:, columns.argsort()]),
        )
    return None


def _check_same(name: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise InputError(f"the models differ in `{name}`, {ours!r} against {theirs!r}: fit them alike")


def _check_same_variable(states: Sequence[StreamState]) -> None:
    known: dict[str, str] = {}
    for state in states:
        check_identity(known, state.inputs.identity, "merge only models of one variable")
        known |= state.inputs.identity


def _climatology_in_words(settings: TimeSettings) -> object:
    dated = (settings.climatology,) if isinstance(settings.climatology, str) else settings.climatology or ()
    names = (*settings.member_names, *dated)
    if settings.given_groups is not None:
        return f"given means by {', '.join(names) or 'feature'}"
    return names[0] if len(names) == 1 else names or None


def _preprocessing(state: StreamState) -> dict[str, Any]:
    """The settings in which merged models must agree, by the names that errors give them."""
    problem, time_settings = state.stream.problem, state.inputs.time_settings
    return {
        "center": problem.design.center,
        "standardize": problem.scaling.standardize,
        "climatology": _climatology_in_words(time_settings),
        "harmonics": time_settings.harmonics,
        "base_period": time_settings.base_period,
        "time zone": time_settings.zone or "UTC",
        "detrend": problem.design.degree,
        "calendar": time_settings.calendar,
        "missing": problem.missing,
        "ddof": problem.ddof,
        "lags": state.fixed["lags"],
        "half_life": _stream_of(state).half_life,
    }


def _match(first: StreamState, other: StreamState) -> Array | None:
    """Check that two states agree. Return the first's feature for each of the other's; None if in order."""
    ours, theirs = _preprocessing(first), _preprocessing(other)
    for name, value in ours.items():
        _check_same(name, value, theirs[name])
    if option := differing_option(first.inputs.selection, other.inputs.selection, ignored=_time_names(first)):
        raise InputError(f"the models differ in `{option}`: fit them alike")
    if ours["missing"] == "mean":
        raise InputError(
            "models with missing='mean' filled their gaps with different means: fit all the data at once"
        )
    if ours["detrend"] and ours["calendar"] is None:
        raise InputError(
            "merging models with `detrend` needs a time coordinate, to place their samples: add one"
        )
    inputs, other_inputs = first.inputs, other.inputs
    if ours["detrend"]:
        inputs.time_settings.check_units(other_inputs.time_settings.units)
    order, size = inputs.layout.match_layout(other_inputs.layout), inputs.layout.n_features
    weights = [state.stream.problem.scaling.weights for state in (first, other)]
    mine, others = (np.ones(size) if given is None else given for given in weights)
    if not np.allclose(mine if order is None else mine[order], others, rtol=1e-5, atol=0, equal_nan=True):
        raise InputError("the models differ in `weights`: fit them alike")
    means, other_means = (state.stream.problem.given for state in (first, other))
    if (
        means is not None
        and other_means is not None
        and not (
            inputs.time_settings.members == other_inputs.time_settings.members
            and same_means(means if order is None else means[:, order], other_means, other.stream.columns)
        )
    ):
        raise InputError("the models were given different means as `climatology`: fit them alike")
    return order


def _is_distinctive(statistics: SufficientStatistics[Any]) -> bool:
    """Whether the moments identify the samples. They do not for very few, or for standardised ones."""
    moments = np.array([statistics.regression.mean(), np.sqrt(statistics.squares / statistics.counts.weight)])
    return statistics.counts.weight > 2 and bool(np.ptp(moments, axis=1).max() > AGREEMENT * moments[1].max())


def _moments_of(stream: Stream | LaggedStream) -> SufficientStatistics[Any] | None:
    return stream.moments if isinstance(stream, LaggedStream) else stream.statistics


def _check_moments_differ(states: Sequence[StreamState]) -> None:
    """Refuse two models of the same samples whose fingerprints differ, as with reordered features."""
    found = ((_moments_of(_stream_of(state)), state.manifest) for state in states)
    known = [
        (moments, manifest) for moments, manifest in found if moments is not None and _is_distinctive(moments)
    ]
    # One feature's mean rules out nearly all the pairs at once.
    means = np.array([moments.regression.mean()[0] for moments, _ in known])
    for number, (ours, manifest) in enumerate(known):
        slack = AGREEMENT * np.sqrt(ours.squares[0] / ours.counts.weight) + 1e-12 * abs(means[number])
        for other in np.flatnonzero(np.abs(means[number + 1 :] - means[number]) <= slack) + number + 1:
            theirs, other_manifest = known[other]
            alike = ours.counts.rows == theirs.counts.rows and same_samples(ours, theirs)
            if alike and times_may_meet(manifest, other_manifest):
                raise same_samples_error()
