"""Adding what a source has gained, and reading everything again."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError, NotFittedError
from streampca.layout.times import time_units
from streampca.models.fitted import Fitted, Inputs, keep_orientation
from streampca.models.model import StorageOptions
from streampca.models.record import Record, View
from streampca.models.streaming import Streaming
from streampca.models.tails import covering
from streampca.models.updating import Comparison
from streampca.readers import Source
from streampca.readers.request import AbsentChunks
from streampca.readers.unwritten import with_unwritten
from streampca.selection import MoreModesNeeded
from streampca.solvers import Data, Stream, Window
from streampca.solvers.refining import holds_same_samples, refine


def _only(view: View, wanted: Array) -> tuple[Source, Array | None]:
    """The steps of the wanted samples, with weights that leave out any others in those steps."""
    source, rows = covering(view, np.flatnonzero(wanted))
    return source, None if wanted[rows].all() else wanted[rows].astype(float)


class Growing(Streaming):
    def _previous(self) -> Fitted | None:
        with suppress(NotFittedError, MoreModesNeeded):
            return self._fitted
        return None

    def _open_growing(
        self, source: Any, storage_options: StorageOptions
    ) -> tuple[Source, Array | None, Inputs, Stream | Window]:
        try:
            whole, *rest = self._open_batch(source, storage_options)
            return with_unwritten(whole), *rest  # type: ignore[return-value]
        except AbsentChunks:  # they may be yet to come
            if self._inputs is None or self._stream is None:
                raise
        patient = replace(self._inputs, reader={**self._inputs.reader, "absent_chunks": "missing"})
        return *patient.open(source, storage_options, adding=True), self._inputs, self._stream

    def _same_samples(self, view: View, order: Array | None, seen: Array) -> bool | None:
        stream, record = self._stream, self._record
        assert record is not None and self._inputs is not None
        if not isinstance(stream, Stream) or record.weighted or (stream.half_life and not stream.timed):
            return None
        if (
            stream.problem.missing == "mean"
            or seen.sum() + record.skipped.count != stream.offered - record.recounted
        ):
            return None
        if stream.problem.design.degree and self._inputs.clock.calendar is None:
            return None  # the trend ran over the order of arrival
        source, weights = _only(view, seen)
        data = Data(source, self._inputs.clock.samples(source, weights))
        return holds_same_samples(stream, data, order, self._resources(source))

    def update(self, source: Any, *, storage_options: StorageOptions = None) -> Self:
        """Add the samples of a growing store, folder or dataset that the model has not seen.

        Samples are known by their time, or else by their file and row. Steps that are announced but not
        yet written wait, counted in `report_.notes`. The modes keep their orientation.
        """
        whole, order, inputs, stream = self._open_growing(source, storage_options)
        if not whole.n_samples:
            return self
        inputs.clock.check_units(time_units(whole))
        view, previous, before = View(whole), self._previous(), (self._record or Record()).flushed()
        compare = partial(self._same_samples, view, order)
        reopen = partial(inputs.open, adding=True)
        new, record = Comparison(
            before, view, order, previous, self._resources(whole), compare, reopen, stream.offered
        ).outcome()
        if new.any():
            part, weights = _only(view, new)
            self._add(replace(part, notes={}), order, inputs, stream, weights)
            record.recounted += part.n_samples - int(new.sum())
            self._oriented_by = previous
        elif record is before or self._stream is None:
            return self
        notes = {**(self._notes or {}), **whole.notes, "waiting_samples": record.waiting.count}
        self._record, self._notes = record, {name: count for name, count in notes.items() if count}
        if self._result is not None:
            self._result = replace(self._result, report=replace(self._result.report, notes=self._notes))
        return self

    def refine(self, data: Any, *, sample_weight: Any = None, storage_options: StorageOptions = None) -> Self:
        """Read the absorbed samples again, and reach `tol`. The modes keep their orientation.

        `data` must hold those samples and no others, except steps that are still waiting to be written.
        """
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                "there is nothing to refine yet: call `fit`, `partial_fit` or `update` first"
            )
        source, order, inputs, stream = self._open_growing(data, storage_options)
        if isinstance(stream, Window):
            raise InputError("a model with a `window` is always exact, and needs no `refine`: leave it out")
        assert self._record is not None
        record, previous, view = self._record.flushed(), self._previous(), View(source)
        if record.waiting.count and sample_weight is None and (view.dated or view.rows):
            source, sample_weight = _only(view, ~record.waiting.holds(view.keys()))
        self._follow_options(stream)
        start = None if previous is None else previous.spread(previous.eigensystem.vectors)
        samples = inputs.clock.samples(source, sample_weight)
        refined, solution = refine(stream, Data(source, samples), order, self._resources(source), start)
        refined.now = stream.now
        offered = stream.offered - record.recounted
        fitted = self._describe(inputs, solution, offered, self._notes or {})
        self._result = fitted if previous is None else keep_orientation(fitted, previous)
        self._stream, self._oriented_by, self._warned = refined, None, False
        return self
