"""Adding what a source has gained, and reading everything again."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np

from streampca.errors import InputError, NotFittedError
from streampca.layout.times import time_units
from streampca.manifest import Comparison, SampleKeys
from streampca.manifest.absorption import manifest_after
from streampca.manifest.comparison import COPY, Request
from streampca.manifest.keys import time_text
from streampca.manifest.scan import covering, take_places
from streampca.manifest.unfinished import Expectation
from streampca.models.fitted import FitResult
from streampca.models.model import StorageOptions
from streampca.models.options import checked_span
from streampca.models.stream_state import StreamState
from streampca.models.streaming import Streaming
from streampca.readers import Source
from streampca.readers.request import AbsentChunks
from streampca.selection import MoreModesNeeded
from streampca.solvers import Data, Stream, Window
from streampca.solvers.refining import holds_same_samples, refine
from streampca.solvers.spectrum import worst_error
from streampca.typing import Array


def _only(keys: SampleKeys, wanted: Array) -> tuple[Source, Array | None, Array]:
    """The steps of the wanted samples, weights that leave out any others in those steps, and their rows."""
    source, places = keys.source, covering(keys, wanted)
    count, first = int(np.count_nonzero(places)), int(places.argmax())
    if count < len(places):
        consecutive = places[first : first + count].all()
        source = take_places(
            keys, source, slice(first, first + count) if consecutive else np.flatnonzero(places)
        )
    shape = keys.source.sample_shape or (1,)
    rows = np.broadcast_to(places.reshape(-1, *[1] * (len(shape) - keys.axis - 1)), shape).reshape(-1)
    return source, None if source.n_samples == np.count_nonzero(wanted) else wanted[rows].astype(float), rows


def _forgets_by_count(stream: Stream | Window) -> bool:
    return not stream.timed and (isinstance(stream, Window) or stream.half_life is not None)


def _summary(added: int, newest: str, found: Comparison) -> str:
    """Such as "added 3 samples, to 2024-05-02; 1 waits"."""
    if added:
        parts = [f"added {added:,} sample{'s' * (added != 1)}" + (f", to {newest}" if newest else "")]
    else:
        parts = ["no new samples" + (f" since {newest}" if newest else "")]
    if found.n_waiting:
        parts.append(f"{found.n_waiting:,} wait{'s' * (found.n_waiting == 1)}")
    if found.n_revised:
        parts.append(f"{found.n_revised:,} revised, and left as absorbed")
    if found.n_unproven:
        parts.append(f"{found.n_unproven:,} known, but not compared")
    return "; ".join(parts)


class Growing(Streaming):
    def _solved(self, state: StreamState) -> FitResult | None:
        """The result, with no warning; None while there are too few samples for one."""
        if self._result is None and state is self._state:
            with suppress(NotFittedError, MoreModesNeeded):
                self._solve(state)
        return self._result

    def _open_growing(
        self, data: Any, storage_options: StorageOptions
    ) -> tuple[StreamState, Source, Array | None]:
        try:
            return self._open_batch(data, storage_options, growing=True)
        except AbsentChunks:  # they may be yet to come
            if self._state is None:
                raise
        return self._open_batch(data, storage_options, growing=True, absent_chunks="missing")

    def _same_moments(
        self, state: StreamState, order: Array | None, keys: SampleKeys, rows: Array
    ) -> bool | None:
        """Whether the rows marked are just the model's samples; None where that cannot be told."""
        stream, time_settings = state.stream, state.inputs.time_settings
        if not isinstance(stream, Stream) or state.weighted or stream.problem.missing == "mean":
            return None
        if _forgets_by_count(stream) or (stream.problem.design.degree and time_settings.calendar is None):
            return None  # these ran over the order of arrival
        if stream.statistics is None or not stream.statistics.counts.rows <= rows.sum() <= state.n_offered:
            return None
        source, weights, _ = _only(keys, rows)
        return holds_same_samples(
            stream, Data(source, time_settings.samples(source, weights)), order, self._resources(source)
        )

    def _compare(
        self, state: StreamState, source: Source, order: Array | None, stack: ExitStack, **options: Any
    ) -> Comparison:
        expectation = None
        if (fitted := self._solved(state)) is not None:
            expectation = Expectation(
                *map(fitted.unmask, (fitted.preprocessor.mean, fitted.eigensystem.feature_variance))
            )
        missing, verify = state.stream.problem.missing, partial(self._same_moments, state, order)
        # Samples that weigh nothing, or are too old for a window, were never checked for gaps.
        checked = isinstance(state.stream, Stream) and not state.weighted and expectation is not None
        request = Request(
            expectation, missing == "drop_samples", checked and missing != "mean", verify, **options
        )
        return Comparison(state.manifest, source, order, request, self._resources(source), stack)

    def update(
        self,
        source: Any,
        *,
        lag: Any = None,
        revised: str = "raise",
        refine_above: float = 1e-3,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Add the samples of a growing store, folder or dataset that the model has not seen.

        Samples are known by their times and their values, whatever file they are in. Those that are not yet
        written wait. `report_.last_update` says what was done. The modes keep their orientation.

        Parameters
        ----------
        source : path, list of paths, xarray object or DataFrame
            Any of the absorbed samples, and the new ones.
        lag : int or duration, optional
            Leave the source's newest samples for later: so many time steps (rows, if there are no times),
            or a duration such as "90D".
        revised : {"raise", "keep"}
            What to do about samples that differ from those absorbed. "keep" leaves the model's as they are.
        refine_above : float
            Once `solver_error` passes this, read all the samples again if the source holds them; else warn.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            Unchanged if an `InputError` is raised.
        """
        length, timed = checked_span("lag", lag or None)
        if not isinstance(revised, str) or revised not in ("raise", "keep"):
            raise InputError(f"revised={revised!r} is not known: use 'raise' or 'keep'")
        if not isinstance(refine_above, Real) or not refine_above > 0:
            raise InputError(
                f"refine_above={refine_above!r} is not valid: give a relative error, or inf for never"
            )
        with self._lock, ExitStack() as stack:
            state, whole, order = self._open_growing(source, storage_options)
            if not whole.n_samples and state is not self._state:
                return self
            state.inputs.time_settings.check_units(time_units(whole))
            keep = revised == "keep" or whole.options.get("duplicates") == "first"
            found = self._compare(state, whole, order, stack, lag=length, timed=timed, keep=keep)
            added = self._absorb(state, found, order)
            counts = {"waiting_samples": found.n_waiting, "unverified_samples": found.n_unproven}
            state.notes = {
                name: count for name, count in (state.notes | dict(whole.notes) | counts).items() if count
            }
            if self._solved(state) is not None:
                if added:
                    self._keep_accurate(state, found, order, float(refine_above))
                self._report(state, added, found)
        return self

    def _absorb(self, state: StreamState, found: Comparison, order: Array | None) -> int:
        """Add the new samples, and say how many had values."""
        absorbed, previous = found.new, self._result
        manifest = manifest_after(found, absorbed)  # first, so that nothing can fail between the two changes
        if count := int(np.count_nonzero(absorbed)):
            source, weights, rows = _only(found.keys, absorbed)
            if weights is not None and _forgets_by_count(state.stream):  # the padding would count too
                raise InputError(
                    "only some members are new at these times, so they have no place in a `window` or "
                    "`half_life` that counts samples: use a duration, or add them with `partial_fit`"
                )
            seen = self._add(state, source, order, weights, self._resources(source))
            if seen is not None:
                absorbed = absorbed.copy()
                absorbed[rows] &= seen
                manifest = manifest_after(found, absorbed)
            state.recounted += source.n_samples - count + found.n_refilled
            state.oriented_by = previous
        state.manifest = manifest
        return int(np.count_nonzero(absorbed))

    def _keep_accurate(
        self, state: StreamState, found: Comparison, order: Array | None, limit: float
    ) -> None:
        stream, system = state.stream, self._fitted.eigensystem
        limit = max(limit, stream.problem.tol)
        if (
            not isinstance(stream, Stream)
            or stream.statistics is None
            or worst_error(system, system.n_modes) <= limit
        ):
            return
        held = (found.known | found.new) & (found.status != COPY)
        complete = (
            stream.statistics.counts.rows <= np.count_nonzero(held) <= state.n_offered + found.n_waiting
        )
        if complete and not state.weighted and not found.n_revised:
            with suppress(InputError):  # the samples are not the model's after all
                self._refine(state, *_only(found.keys, held)[:2], order)
        self._warn_if_inexact(state, limit)

    def _report(self, state: StreamState, added: int, found: Comparison) -> None:
        fitted, manifest = self._fitted, state.manifest
        newest = "" if manifest.latest is None else time_text(manifest.latest, manifest.calendar or "")
        report = replace(
            fitted.report,
            notes=dict(state.notes),
            added_samples=added,
            revised_samples=found.n_revised,
            last_update=_summary(added, newest, found),
        )
        self._result = replace(fitted, report=report)

    def refine(self, data: Any, *, sample_weight: Any = None, storage_options: StorageOptions = None) -> Self:
        """Read the absorbed samples again, and reach `tol`. The modes keep their orientation.

        Parameters
        ----------
        data : as for `fit`
            Those samples and no others, except any that the last `update` left waiting.
        sample_weight : array of shape (n_samples,), optional
            The weights that they were absorbed with.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
        """
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                "there is nothing to refine yet: call `fit`, `partial_fit` or `update` first"
            )
        with self._lock, ExitStack() as stack:
            waiting = self._state is not None and "waiting_samples" in self._state.notes
            state, source, order = (self._open_growing if waiting else self._open_batch)(
                data, storage_options
            )
            if isinstance(state.stream, Window):
                raise InputError(
                    "a model with a `window` is always exact, and needs no `refine`: leave it out"
                )
            if waiting and sample_weight is None and (source.labels is not None or source.paths):
                found = self._compare(state, source, order, stack, reread_waiting=True)
                if not found.known.any():
                    raise InputError("the data holds none of the model's samples: give `refine` all of them")
                source, sample_weight, _ = _only(found.keys, found.known)
            self._refine(state, source, sample_weight, order)
        return self

    def _refine(self, state: StreamState, source: Source, weights: Any, order: Array | None) -> None:
        stream, previous = state.stream, self._solved(state)
        assert isinstance(stream, Stream)
        start = None if previous is None else previous.unmask(previous.eigensystem.vectors)
        data = Data(source, state.inputs.time_settings.samples(source, weights))
        refined, solution = refine(stream, data, order, self._resources(source), start)
        refined.now = stream.now
        state.stream, state.oriented_by, state.warned = refined, previous, False
        self._take_result(state, solution)
