"""The state that lets a model take more samples: its sufficient statistics, and a manifest of them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from operator import is_
from threading import RLock
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from streampca.engine import Executor
from streampca.engine.progress import expect_reading
from streampca.errors import AccuracyWarning, InputError, NotFittedError
from streampca.layout.labels import values_of
from streampca.layout.measures import is_named, names_file
from streampca.layout.selection import Selection, differing_option
from streampca.manifest import Manifest, SampleKeys
from streampca.manifest.manifest import BatchKind
from streampca.manifest.recording import start_recording
from streampca.manifest.scan import fingerprint_vector, row_fingerprints, value_type
from streampca.models.inputs import InputSchema
from streampca.models.lags.lagging import checked_lags, lagged_layout, refuse_with_lags
from streampca.models.lags.stream import LaggedStream
from streampca.models.options import (
    ModelOptions,
    checked_modes,
    checked_span,
    checked_tol,
    executor_for,
    fixed_options,
    option_changed,
    resolve,
    same_climatology,
    same_weights,
)
from streampca.models.result import FitResult, keep_orientation
from streampca.models.time_settings import NO_METADATA
from streampca.models.waiting import Waiting, waiting_after
from streampca.readers import Source
from streampca.readers.decoding import CODING_ATTRS
from streampca.solvers import Data, MaskChanged, Problem, Solution, Stream, Window
from streampca.solvers.spectrum import check_counts, incomplete_base, worst_error
from streampca.solvers.state import SMALL_BATCH
from streampca.solvers.stream import rows_dealt_with
from streampca.stats.calibration import Calibration
from streampca.stats.selection import MoreModesNeeded
from streampca.typing import Array, DataLike, SampleWeights, StorageOptions, Weights

# Solves for all the data at once, and may read it several times. Called as `solve(data, executor=...)`.
SolveFunction: TypeAlias = Callable[..., Solution]


@dataclass(eq=False)
class StreamState:
    """The sufficient statistics of a model's samples, the manifest of those samples, and the latest result.

    Adding samples discards the result, and `solve` makes a new one when it is next needed. Once other
    threads can see the state, hold `lock` to use anything but `result`. Only `solve`, `add_like_last` and
    `copy` take the lock themselves.

    Attributes
    ----------
    stream : Stream, Window or LaggedStream
        The sufficient statistics, or a window's rows.
    manifest : Manifest
        Which samples they cover.
    fixed : dict
        The options that shaped the statistics, and so cannot change.
    notes : dict
        The readers' counts, summed over all batches.
    recounted : int
        How many of the samples offered to the stream were offered again, or only as padding.
    weighted : bool
        Whether `sample_weight` was ever given.
    revisions, paths
        The checksums (the latest last) and locations of the model files read or written.
    waiting : Waiting or None
        The steps of the periods that `average` has found unfinished.
    inputs : InputSchema
        How new data is opened and matched.
    result_type : type
        The model's kind of result.
    result : FitResult or None
        The result for the samples so far; None until they are solved for.
    options : mapping
        All the options as they stood when samples were last added, under which they are solved for.
    known_weights
        The object that the stream's feature weights came from, which need not be compared again.
    batch_schema : BatchSchema or None
        What the last batch looked like.
    oriented_by : FitResult or None
        The result whose signs the next one keeps.
    keeps_signs : bool
        Whether the user has chosen the signs, so that every result takes those of the one before.
    signs_from : FitResult or None
        The last result, if so. It outlasts `result`, which adding samples discards.
    warned : bool
        Whether the user has been told that the statistics are not exact.
    calibration : Calibration or None
        The control limits that every result is given.
    """

    stream: Stream | Window | LaggedStream
    manifest: Manifest
    fixed: dict[str, Any]
    notes: dict[str, int] = field(default_factory=dict)
    recounted: int = 0
    weighted: bool = False
    revisions: list[str] = field(default_factory=list)
    paths: set[str] = field(default_factory=set)
    waiting: Waiting | None = None
    inputs: InputSchema = field(default=None)  # type: ignore[assignment]  # a model file has it in its result
    result_type: type[FitResult] = FitResult
    result: FitResult | None = None
    options: ModelOptions = field(default_factory=dict)
    known_weights: Weights | None = None
    batch_schema: BatchSchema | None = None
    oriented_by: FitResult | None = None
    keeps_signs: bool = False
    signs_from: FitResult | None = None
    warned: bool = False
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        self.lock = RLock()  # not a field, so that `replace` gives a new state a lock of its own

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.__post_init__()

    @classmethod
    def empty(
        cls, options: ModelOptions, inputs: InputSchema, problem: Problem, result_type: type[FitResult]
    ) -> StreamState:
        """Make the state of a model that has no samples yet."""
        window, timed = checked_span("window", options.get("window"))
        half_life = checked_span("half_life", options.get("half_life"))
        forgets = window is not None or half_life[0] is not None
        if problem.n_components == "cv" or (forgets and options["n_components"] == "cv"):
            raise InputError(
                "n_components='cv' reads all the samples again, which a stream, `window` or `half_life` "
                "does not allow: give a count, or a rule such as 'parallel'"
            )
        stream: Stream | Window | LaggedStream
        stream = Stream(problem, *half_life) if window is None else Window(problem, window, timed)
        if (lags := checked_lags(options.get("lags"))) is not None:
            lagged_layout(inputs.layout, lags)  # which refuses a clash of names
            if forgets or problem.missing == "mean":
                refuse_with_lags(lags, "`window` or `half_life`" if forgets else "missing='mean'")
            stream = LaggedStream(problem, lags, inputs.layout.sample_dims)
        return cls(
            stream,
            Manifest(inputs.layout.n_features),
            fixed_options(options),
            inputs=inputs,
            result_type=result_type,
            options=options,
            known_weights=options["weights"],
        )

    def copy(self) -> StreamState:
        """Return a state that shares nothing mutable with this one."""
        with self.lock:
            return replace(
                self, stream=deepcopy(self.stream), manifest=self.manifest.copy(), batch_schema=None
            )

    @property
    def is_empty(self) -> bool:
        """Whether no sample has been offered, with or without values."""
        return not self.stream.offered

    @property
    def n_offered(self) -> int:
        """The number of samples that count or were skipped."""
        stream = self.stream
        return (stream.held if isinstance(stream, Window) else stream.offered) - self.recounted

    def check_options(self, options: ModelOptions) -> None:
        """Refuse options that do not agree with the statistics."""
        for name, value in fixed_options(options).items():
            if value != self.fixed[name]:
                raise option_changed(name)
        if changed := differing_option(Selection.of(options), self.inputs.selection):
            raise option_changed(changed)
        means = options.get("climatology")
        if means is not self.options.get("climatology") and not same_climatology(
            means, self.inputs.layout, self.stream.problem.given, self.stream.columns
        ):
            raise option_changed("climatology")
        weights = options["weights"]
        if weights is self.known_weights or is_named(weights):
            return
        if names_file(weights) and names_file(self.known_weights) and weights == self.known_weights:
            return  # the file may be gone
        if not same_weights(weights, self.inputs.layout, self.stream.problem.scaling.weights):
            raise option_changed("weights")

    def set_options(self, options: ModelOptions) -> None:
        """Before samples are added, refuse new preprocessing and adopt what only the solve depends on."""
        if self.options and all(map(is_, options.values(), self.options.values())):
            return
        self.check_options(options)
        problem = replace(self.stream.problem, tol=checked_tol(options["tol"]))
        if (n_components := checked_modes(options["n_components"])) != "cv":  # "cv" keeps the fit's count
            problem = replace(problem, n_components=n_components)
        self.stream.problem, self.options, self.batch_schema = problem, options, None

    def open(
        self, data: DataLike, storage_options: StorageOptions, *, growing: bool = False
    ) -> tuple[Source, Array | None]:
        """Open data that is to be added, and return it with the model's feature for each of its columns.

        `growing` says that a writer may still be adding to it.
        """
        opener = self.inputs.open_growing if growing else self.inputs.open
        source, order = opener(data, storage_options, adding=True, waiting=self.waiting)
        if self.is_empty and source.n_samples:  # the first data had only steps that wait, and so no times
            problem, time_settings = resolve(self.options, source, self.inputs.layout)
            self.stream.problem = replace(problem, scaling=self.stream.problem.scaling)
            self.inputs = replace(self.inputs, time_settings=time_settings)
        return source, order

    def add(
        self,
        source: Source,
        order: Array | None,
        weights: SampleWeights | None,
        executor: Executor,
        solve: SolveFunction | None = None,
    ) -> SampleKeys:
        """Add all the samples of a source, to the statistics and to the manifest.

        A fit passes `solve`, whose solution gives an empty state its statistics and its result at once.
        A window holds its rows, and so has no use for it.
        """
        recording, stream, solution = start_recording(self.manifest, source, order), self.stream, None
        waiting, columns = waiting_after(self.waiting, source, order, executor), self.stream.columns
        if solve is not None and isinstance(stream, Stream):
            data = Data(source, self.inputs.time_settings.samples(source, weights))
            samples, stream.now = stream.aged(data)
            data = Data(source, samples)
            expect_reading(source)
            solution = solve(data, executor=recording.attach_to(executor))
            statistics = stream.statistics = solution.statistics
            stream.columns, stream.offered = statistics.columns, source.n_samples
            seen, statistics.row_ranges = rows_dealt_with(statistics.row_ranges or None, data), []
        elif solve is not None and isinstance(stream, LaggedStream):
            data = Data(source, self.inputs.time_settings.samples(source))
            expect_reading(source)
            solution, taken = stream.fit(data, recording.attach_to(executor))
            seen = rows_dealt_with(taken, data)
        else:
            if stream.problem.missing == "raise":
                recording.read_if_small(executor)
            seen = self.accumulate(source, order, weights, recording.attach_to(executor))
        recording.finish(seen, executor)
        self.waiting, self.weighted = waiting, self.weighted or weights is not None
        # The source's count of incomplete periods includes those that waited.
        self.notes = {name: count for name, count in self.notes.items() if name != "incomplete_periods"}
        self.add_notes(source.notes)
        if solution is not None:
            self.set_result(solution, self.options)
        self.warn_of_dropped(columns)
        return recording.keys

    def warn_of_dropped(self, before: Array | None) -> None:
        """Warn if the model has lost any of the unmasked features that it had `before`."""
        if before is None or (after := self.stream.columns) is None or len(after) >= len(before):
            return
        lost = np.setdiff1d(before, after)
        warnings.warn(
            f"missing='drop_features' has removed {len(lost)} feature(s) from the model for good, such as "
            f"{self.inputs.layout.describe(int(lost[0]))}, as the new samples have gaps there: to skip such "
            "samples instead, start again with missing='drop_samples'",
            stacklevel=5,
        )

    def accumulate(
        self, source: Source, order: Array | None, weights: SampleWeights | None, executor: Executor
    ) -> Array | None:
        """Add samples to the statistics alone, or change nothing if they are refused.

        Returns a mask of the rows that the manifest is to record; None for all.
        """
        inputs = self.inputs if self.is_empty else self.inputs.after(source, order)
        samples = inputs.time_settings.samples(source, weights, self.stream.offered)
        if samples.weights is not None:  # the caller may reuse its array while this one is buffered
            samples = replace(samples, weights=samples.weights.copy())
        data = Data(source, samples)
        expect_reading(source, 1)
        try:
            taken = self.stream.add(data, order, executor)
        except MaskChanged as error:
            raise mask_error(error, inputs, "the new data") from None
        self.inputs, self.result = inputs, None
        return rows_dealt_with(taken, data)

    def add_notes(self, notes: Mapping[str, int]) -> None:
        self.notes = self.notes | {name: self.notes.get(name, 0) + count for name, count in notes.items()}

    def add_batch(
        self, batch: DataLike, source: Source, order: Array | None, weights: SampleWeights | None
    ) -> None:
        """Add a batch that has been opened as `source`, and remember its schema for `add_like_last`."""
        if not source.n_samples:
            self.waiting = waiting_after(self.waiting, source, order, executor_for(self.options, source))
            return
        keys = self.add(source, order, weights, executor_for(self.options, source))
        times = self.inputs.time_settings
        if (
            order is None
            and self.stream.problem.missing != "mean"
            and self.inputs.selection is None
            and "missing_values" not in self.inputs.reader
            and not (times.climatology or times.purpose)
        ):
            self.batch_schema = BatchSchema.of(batch, keys, executor_for(self.options).memory)

    def add_like_last(self, batch: DataLike, options: ModelOptions) -> bool:
        """Add a small batch unopened, if it is like the last and has no gaps. Return whether it was."""
        with self.lock:
            self.set_options(options)
            stream, schema = self.stream, self.batch_schema
            if schema is None or not isinstance(stream, Stream) or (matched := schema.match(batch)) is None:
                return False
            values, ticks = matched
            if not stream.add_clean(values, NO_METADATA):
                return False
            self.result = None
            self.manifest.add_batch(
                schema.entry, row_fingerprints(values, fingerprint_vector(values.shape[1])), ticks
            )
            if stream.full(schema.memory):
                stream.flush(executor_for(options))
            return True

    def solve(self, options: ModelOptions, remedy: str) -> FitResult:
        """Return the result, solving for it if need be. `remedy` is the method that a warning recommends."""
        with self.lock:
            if self.result is not None:
                return self.result
            result = self._solve(options)
            self.warn_if_inexact(result, self.stream.problem.tol, remedy)
            return result

    def solve_if_possible(self) -> FitResult | None:
        """Return the result with no warning, or None while there are too few samples for one."""
        if self.result is None and not self.is_empty:
            with suppress(NotFittedError, MoreModesNeeded):
                self._solve(self.options)
        return self.result

    def _solve(self, options: ModelOptions) -> FitResult:
        if (solution := self.stream.solution(executor_for(options))) is None:
            lagged = " and with the steps before it" * isinstance(self.stream, LaggedStream)
            raise NotFittedError(f"the model has seen no sample with values{lagged} yet: add some first")
        # A change of options applies from the next batch, except to those that cannot affect the result.
        resources = {name: options[name] for name in ("memory", "progress")}
        return self.set_result(solution, {**self.options, **resources})

    def set_result(self, solution: Solution, options: ModelOptions) -> FitResult:
        """Make the result from a solution for the state's samples."""
        n_offered = max(self.n_offered, solution.statistics.counts.rows)
        result = self.result_type.from_solution(
            options, self.inputs, solution, n_offered, self.notes, calibration=self.calibration
        )
        if (previous := self.signs_from or self.oriented_by) is not None:
            result = keep_orientation(result, previous)
        self.result, self.oriented_by = result, None
        self.signs_from = result if self.keeps_signs else None
        return result

    def keep_signs(self, result: FitResult) -> None:
        """Take a result that differs from the state's own only in its signs, and keep those from now on."""
        self.result, self.signs_from, self.keeps_signs = result, result, True

    def warn_if_inexact(self, result: FitResult, allowed: float, remedy: str) -> None:
        """Warn, once, if an eigenvalue's relative error may be more than `allowed`."""
        if (error := worst_error(result.eigensystem, result.n_modes)) > allowed and not self.warned:
            self.warned, remedy = True, "fit" if result.lagging else remedy
            warnings.warn(
                f"the eigenvalues may be off by up to {error:.1g} of their size (see solver_error), as "
                f"no exact state could be kept: `{remedy}(data)` reads the data again and reaches `tol`",
                AccuracyWarning,
                stacklevel=5,
            )

    def check_enough_samples(self, result: FitResult) -> None:
        """Refuse fewer samples than the modes need. A stream may have that few for now, but a fit may not."""
        system, stream = result.eigensystem, self.stream
        if result.preprocessor.provisional:
            raise incomplete_base()
        rows = stream.held if isinstance(stream, Window) else stream.offered - result.report.skipped_samples
        check_counts(stream.problem, rows, system.n_samples, system.n_features, system.n_regressors)


def mask_error(error: MaskChanged, inputs: InputSchema, new: str) -> InputError:
    """The error for data, described as `new`, that lacks other features than the model does."""
    feature, lacking = error.args
    fault = (
        f"is missing (NaN) in {new}, but was fitted" if lacking else f"has values in {new}, but was masked"
    )
    skipping = ", or with missing='drop_samples' to keep the feature and skip those samples" * lacking
    return InputError(
        f"the mask changed: {inputs.layout.describe(feature)} {fault}. "
        f"Mend the data, or start again with missing='drop_features'{skipping}"
    )


def _same_label(ours: xr.Variable, theirs: xr.Variable | None) -> bool:
    if ours is theirs or theirs is None:
        return ours is theirs
    return ours.dims == theirs.dims and np.array_equal(values_of(ours), values_of(theirs))


@dataclass(frozen=True, eq=False)
class BatchSchema:
    """The type, shape and labels of the last batch, so that a small batch like it need not be opened.

    Opening a batch and matching its labels costs far more than buffering one row.

    Attributes
    ----------
    kind : type
        `numpy.ndarray`, `pandas.DataFrame` or `xarray.DataArray`.
    shape : tuple of int
        The shape of one sample.
    entry : BatchKind
        How the manifest records such a batch.
    memory : int
        The memory budget in bytes, which limits the stream's buffer.
    dtypes : tuple
        The dtypes of the values and of the dates.
    labels
        A DataFrame's columns; or a DataArray's name, dimensions, attributes and feature coordinates.
    time
        The name of the one coordinate along the samples, if that holds dates.
    """

    kind: type
    shape: tuple[int, ...]
    entry: BatchKind
    memory: int
    dtypes: tuple[Any, Any]
    labels: Any = None
    time: Any = None

    @classmethod
    def of(cls, batch: Any, keys: SampleKeys, memory: int) -> BatchSchema | None:
        """Describe a batch whose features were in the model's order. None if such batches must be opened."""
        source = keys.source
        kind, first = type(batch), source.fields[0]
        if kind not in (np.ndarray, xr.DataArray, pd.DataFrame) or source.sample_dims != first.dims[:1]:
            return None
        shape, dim = batch.shape[1:], first.dims[0]
        if shape != first.array.shape[1:] or source.files:
            return None
        entry = BatchKind(int(keys.series[0]), keys.scale, value_type(source))
        like = partial(cls, kind, shape, entry, memory)
        dtype = (batch.iloc[:1].to_numpy() if kind is pd.DataFrame else batch).dtype
        if kind is np.ndarray:
            return like((dtype, None))
        if kind is pd.DataFrame:
            assert source.labels is not None
            if not batch.columns.equals(source.labels.indexes.get("feature")):  # `variables` reordered them
                return None
            labels, along = batch.columns, [batch.index] * (type(batch.index) is not pd.RangeIndex)
        else:
            coords = dict(batch.coords.variables)
            along = [coords.pop(name) for name in list(coords) if dim in coords[name].dims]
            if (along and dim not in batch.coords) or not batch.attrs.keys().isdisjoint(CODING_ATTRS):
                return None
            labels = batch.name, batch.dims, dict(batch.attrs), coords
        if keys.scale is None or keys.ticks is None:
            return None if along else like((dtype, None), labels)
        if len(along) != 1 or (dates := along[0].values).dtype.kind != "M" or keys.scale.tagged:
            return None
        return (
            like((dtype, dates.dtype), labels, dim)
            if np.array_equal(dates.view(np.int64), keys.ticks)
            else None
        )

    def _frame_values(self, frame: pd.DataFrame) -> tuple[Any, Any]:
        if not frame.columns.equals(self.labels) or (
            self.time is None and type(frame.index) is not pd.RangeIndex
        ):
            return None, None
        return frame.to_numpy(), frame.index

    def _data_array_values(self, batch: xr.DataArray) -> tuple[Any, Any]:
        variable, dims, attrs, known = self.labels
        coords, given = batch.coords.variables, batch.attrs
        alike = (
            batch.name == variable
            and batch.dims == dims
            and given.keys() == attrs.keys()
            and all(
                value is given[name] or np.array_equal(value, given[name]) for name, value in attrs.items()
            )
            and len(coords) == len(known) + (self.time is not None)
            and all(_same_label(label, coords.get(name)) for name, label in known.items())
        )
        return (batch.data, coords.get(self.time)) if alike else (None, None)

    def match(self, batch: Any) -> tuple[Array, Array | None] | None:
        """Return the batch as a matrix, and its dates as integers. None if it is large or does not match."""
        kind = type(batch)
        if kind is not self.kind or (shape := batch.shape)[1:] != self.shape or not shape:
            return None
        if not 0 < prod(shape) <= SMALL_BATCH:
            return None
        values, dates, ticks = batch, None, None
        if self.kind is not np.ndarray:
            values, dates = (
                self._frame_values(batch) if self.kind is pd.DataFrame else self._data_array_values(batch)
            )
        if type(values) is not np.ndarray or values.dtype != self.dtypes[0] or values.dtype.kind not in "fiu":
            return None
        if self.time is not None:
            if dates is None or (dates := dates.values).dtype != self.dtypes[1] or np.isnat(dates).any():
                return None
            ticks = dates.view(np.int64).copy()
        return values.reshape(shape[0], -1), ticks
