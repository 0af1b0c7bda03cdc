"""Adding data to a fitted model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cache
from operator import attrgetter, is_
from threading import RLock
from typing import Any, Self, cast

from streampca.errors import AccuracyWarning, InputError, NotFittedError
from streampca.graph import Executor
from streampca.manifest import Manifest, Recording, SampleKeys
from streampca.manifest.fingerprints import project, projection
from streampca.models.estimator import defaults
from streampca.models.express import Express
from streampca.models.fitted import FitResult, InputSchema, keep_orientation
from streampca.models.fixed import option_changed, plain_options, same_weights
from streampca.models.locking import ORIGINS, guarding_samples
from streampca.models.model import Location, Model, StorageOptions
from streampca.models.options import checked_modes, checked_span
from streampca.models.stream_state import StreamState
from streampca.preprocess import SampleMetadata
from streampca.readers import Source
from streampca.solvers import Data, MaskChanged, Problem, Solution, Stream, Window
from streampca.solvers.batches import dealt_with
from streampca.solvers.spectrum import check_counts, worst_error
from streampca.typing import Array
from streampca.writers.target import Target

_PLAIN = SampleMetadata()


def mask_error(error: MaskChanged, inputs: InputSchema, new: str) -> InputError:
    feature, lacking = error.args
    fault = (
        f"is missing (NaN) in {new}, but was fitted" if lacking else f"has values in {new}, but was masked"
    )
    return InputError(
        f"the mask changed: {inputs.layout.describe(feature)} {fault}. "
        "Mend the data, or start again with missing='drop_features'"
    )


@cache
def _option_getter(kind: Hashable) -> Callable[[Any], tuple[Any, ...]]:
    return attrgetter(*defaults(kind))


class Streaming(Model):
    """`_result` is None while `_state` holds samples that have not been solved for."""

    n_components: Any
    weights: Any
    _state: StreamState | None = None

    @property
    def _lock(self) -> RLock:
        """Guards `_state`. The first caller makes it, as options are all that `__init__` may set."""
        lock: RLock = vars(self).get("_own_lock") or vars(self).setdefault("_own_lock", RLock())
        return lock

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares no state that changes."""
        if self._state is None:
            return {name: value for name, value in vars(self).items() if name != "_own_lock"}
        with self._lock:
            own = {name: value for name, value in vars(self).items() if name != "_own_lock"}
            state = self._state
            stream, manifest = deepcopy(state.stream), state.manifest.copy()
            own["_state"] = replace(state, stream=stream, manifest=manifest, express=None)
        return own

    @property
    def _fitted(self) -> FitResult:
        if (result := self._result) is not None or self._state is None:
            return result or super()._fitted
        with self._lock:
            if self._result is None:
                self._solve(self._state)
                self._warn_if_inexact(self._state, self._state.stream.problem.tol)
            return super()._fitted

    def _snapshot(self) -> Self:
        clone = self._clone()
        if clone._result is None and clone._state is not None:
            with self._lock:
                assert self._fitted
                clone = self._clone()
        return clone

    def __sklearn_is_fitted__(self) -> bool:
        return self._result is not None or self._state is not None

    def _solve(self, state: StreamState) -> None:
        if (solution := state.stream.solution(self._resources())) is None:
            raise NotFittedError("the model has seen no sample with values yet: add some first")
        self._take_result(state, solution)

    def _take_result(self, state: StreamState, solution: Solution) -> None:
        """Under the options as they stood when the samples were added."""
        solver, names = self._clone(), defaults(cast(Hashable, type(self)))
        then = dict(zip(names, state.options, strict=False)) | {
            "memory": self.memory,
            "progress": self.progress,
        }
        vars(solver).update(then)
        offered = max(state.n_offered, solution.statistics.counts.rows)
        fitted = solver._describe(state.inputs, solution, offered, state.notes)
        vars(self).update({name: value for name, value in vars(solver).items() if name not in names})
        self._result = fitted if state.oriented_by is None else keep_orientation(fitted, state.oriented_by)
        state.oriented_by = None

    def _warn_if_inexact(self, state: StreamState, allowed: float) -> None:
        system = super()._fitted.eigensystem
        if (error := worst_error(system, system.n_modes)) > allowed and not state.warned:
            state.warned = True
            remedy = "refine" if hasattr(type(self), "refine") else "fit"
            warnings.warn(
                f"the eigenvalues may be off by up to {error:.1g} of their size (see solver_error), as "
                f"no exact state could be kept: `{remedy}(data)` reads the data again and reaches `tol`",
                AccuracyWarning,
                stacklevel=4,
            )

    def _new_stream(self, problem: Problem) -> Stream | Window:
        length, timed = checked_span("window", getattr(self, "window", None))
        if length is not None:
            return Window(problem, length, timed)
        return Stream(problem, *checked_span("half_life", getattr(self, "half_life", None)))

    def _new_state(
        self, stream: Stream | Window, inputs: InputSchema, *, weighted: bool = False
    ) -> StreamState:
        return StreamState(
            stream,
            Manifest(inputs.layout.n_features),
            plain_options(self),
            weighted=weighted,
            inputs=inputs,
            options=_option_getter(cast(Hashable, type(self)))(self),
            known_weights=self.weights,
        )

    def _check_stream_fit(self) -> None:
        """A `fit` that went through a stream must have what any other would."""
        if self._state is None:
            raise InputError(
                "the data has no samples (n_samples=0): check the selection, or that the iterator is fresh"
            )
        system, stream = self.eigensystem_, self._state.stream
        rows = stream.offered - self.report_.skipped_samples if isinstance(stream, Stream) else stream.held
        check_counts(stream.problem, rows, system.n_samples, system.n_features, system.n_regressors)

    def _reset(self) -> None:
        self._result = self._state = None

    def _unfitted_copy(self) -> Self:
        """For a fit to work on, so that one that fails changes nothing."""
        fresh = self._clone()
        vars(fresh).pop("_own_lock", None)
        fresh._reset()
        return fresh

    def _become(self, fresh: Self) -> None:
        vars(fresh).pop("_own_lock", None)
        with self._lock:
            vars(self).update(vars(fresh))

    def _check_options(self, state: StreamState) -> None:
        for name, value in plain_options(self).items():
            if value != state.fixed[name]:
                raise option_changed(name)
        changed = self.weights is not state.known_weights and not isinstance(self.weights, str | None)
        if changed and not same_weights(
            self.weights, state.inputs.layout, state.stream.problem.scaling.weights
        ):
            raise option_changed("weights")

    def _take_options(self, state: StreamState) -> None:
        """Before samples are added: refuse new preprocessing, and take up what only the solve depends on."""
        options = _option_getter(cast(Hashable, type(self)))(self)
        if state.options and all(map(is_, options, state.options)):
            return
        self._check_options(state)
        problem = state.stream.problem
        if self.n_components not in (problem.n_components, "cv"):  # "cv" keeps the fit's count
            problem = replace(problem, n_components=checked_modes(self.n_components))
        if (tol := getattr(self, "tol", problem.tol)) != problem.tol:
            if not isinstance(tol, float) or not 0 < tol < 1:
                raise InputError(f"tol={tol!r} is not valid: give a relative error between 0 and 1")
            problem = replace(problem, tol=tol)
        state.stream.problem, state.options, state.express = problem, options, None

    def _fit_with(
        self, solve: Callable[..., Solution], state: StreamState, data: Data, executor: Executor
    ) -> None:
        """Fit by `solve(data, resources=...)`, and go on from the statistics that it leaves."""
        source, stream = data.source, state.stream
        assert isinstance(stream, Stream)
        recording = Recording(state.manifest, source, None)
        solution = solve(data, executor=recording.riding_on(executor))
        statistics = solution.statistics
        stream.statistics, stream.columns, stream.offered = statistics, statistics.columns, source.n_samples
        recording.finish(dealt_with(statistics.taken or None, data), executor)
        statistics.taken = []
        state.add_notes(source.notes)
        self._state, self._result = (
            state,
            self._describe(state.inputs, solution, source.n_samples, source.notes),
        )

    def _fit_batches(self, batches: Iterator[Any], weights: Any, storage_options: StorageOptions) -> None:
        if weights is not None:
            raise InputError(
                "`sample_weight` cannot follow an iterator: call `partial_fit` with each batch's"
            )
        for batch in batches:
            self.partial_fit(batch, storage_options=storage_options)
        self._check_stream_fit()

    def _add(
        self, state: StreamState, source: Source, order: Any, weights: Any, executor: Executor
    ) -> Array | None:
        """Add a batch, and adopt `state` only if that worked. Returns the rows dealt with; None for all."""
        samples = state.inputs.time_settings.samples(source, weights, state.stream.offered)
        if samples.weights is not None:  # the caller may reuse its array while this one is buffered
            samples = replace(samples, weights=samples.weights.copy())
        data = Data(source, samples)
        inputs = state.inputs.after(source, order) if state is self._state else state.inputs
        try:
            taken = state.stream.add(data, order, executor)
        except MaskChanged as error:
            raise mask_error(error, inputs, "the new data") from None
        state.inputs, self._state, self._result = inputs, state, None
        return dealt_with(taken, data)

    def _add_whole(self, state: StreamState, source: Source, order: Any, weights: Any) -> SampleKeys:
        recording, executor = Recording(state.manifest, source, order), self._resources(source)
        if state.stream.problem.missing == "raise":
            recording.read_if_small(executor)
        seen = self._add(state, source, order, weights, recording.riding_on(executor))
        recording.finish(seen, executor)
        state.weighted |= weights is not None
        state.add_notes(source.notes)
        return recording.keys

    def _add_express(self, state: StreamState, batch: Any) -> bool:
        stream, express = state.stream, state.express
        if express is None or (found := express.rows(batch)) is None or not isinstance(stream, Stream):
            return False
        values, ticks = found
        if not stream.add_clean(values, _PLAIN):
            return False
        self._result = None
        state.manifest.note_batch(express.entry, project(values, projection(values.shape[1])), ticks)
        if stream.full(express.executor.memory):
            stream.flush(self._resources())
        return True

    def _open_batch(
        self, batch: Any, storage_options: StorageOptions, **reader: Any
    ) -> tuple[StreamState, Source, Array | None]:
        """The state that the batch is to join, which may be new; the batch; and the order of its features."""
        if (state := self._state) is not None:
            self._take_options(state)
            inputs = state.inputs.reading(**reader) if reader else state.inputs
            return state, *inputs.open(batch, storage_options, adding=True)
        if self._result is not None:
            raise InputError(
                "this model holds no state to update, as it was saved with state=False, derived from another "
                "model, or fitted from a covariance: update the full model, or fit again"
            )
        source, inputs, problem = self._open_first(batch, storage_options, **reader)
        if isinstance(problem.n_components, int) and problem.n_components > source.n_features:
            raise InputError(
                f"n_components={problem.n_components} is too many for n_features={source.n_features}"
            )
        return self._new_state(self._new_stream(problem), inputs), source, None

    def partial_fit(
        self, batch: Any, y: Any = None, *, sample_weight: Any = None, storage_options: StorageOptions = None
    ) -> Self:
        """Add exactly this batch, of any size. A batch that is refused leaves the model as it was."""
        with self._lock:
            if (state := self._state) is not None and sample_weight is None:
                self._take_options(state)
                if self._add_express(state, batch):
                    return self
            state, source, order = self._open_batch(batch, storage_options)
            if not source.n_samples:
                return self
            keys, time_settings = (
                self._add_whole(state, source, order, sample_weight),
                state.inputs.time_settings,
            )
            if (
                order is None
                and state.stream.problem.missing == "raise"
                and not (time_settings.climatology or time_settings.purpose)
            ):
                state.express = Express.after(batch, keys, self._resources())
        return self

    def save(self, path: Location, *, state: bool = True, storage_options: StorageOptions = None) -> None:
        """Write the model as NetCDF, or as Zarr for a `.zarr` path. Only an earlier model is ever replaced.

        `state=False` leaves out what only updates need. A file to which another process has added samples
        since this model was read from it, or written to it, is not replaced.
        """
        with self._lock:
            target, own = Target.of(path, storage_options), self._state
            with nullcontext() if own is None else guarding_samples(own, target, path, storage_options):
                super().save(path, state=state, storage_options=storage_options)

    def _contents(self, state: bool) -> dict[str, Any]:
        if not state or self._state is None:
            return {}
        self._check_options(self._state)
        return {"state": replace(self._state, stream=self._state.stream.for_saving(self._resources()))}

    def _file_attributes(self, state: bool) -> dict[str, Any]:
        return {ORIGINS: " ".join(self._state.manifest.origins)} if self._state else {}

    def _restore(self, contents: Mapping[str, Any]) -> None:
        super()._restore(contents)
        if (state := contents["state"]) is not None:
            self._state = replace(state, inputs=contents["result"].inputs, known_weights=self.weights)
