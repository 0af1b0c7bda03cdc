"""Adding data to a fitted model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import is_
from typing import Any, Self

from streampca.eigensystem import Array
from streampca.errors import AccuracyWarning, InputError, NotFittedError
from streampca.graph import Resources
from streampca.models.express import Express
from streampca.models.fitted import Fitted, Inputs, keep_orientation
from streampca.models.fixed import fixed_values, option_changed, plain_options, same_weights
from streampca.models.locking import locked, version_of
from streampca.models.model import Location, Model, StorageOptions
from streampca.models.options import checked_modes, checked_span
from streampca.models.record import Record, View
from streampca.models.tails import note_tails
from streampca.preprocess import Samples
from streampca.readers import Source, read_attributes
from streampca.solvers import Data, MaskChanged, Problem, Solution, Stream, Window
from streampca.solvers.batches import dealt_with
from streampca.solvers.spectrum import check_counts, worst_error
from streampca.writers.target import Target

_PLAIN = Samples()


def mask_error(error: MaskChanged, inputs: Inputs, new: str) -> InputError:
    feature, lacking = error.args
    fault = (
        f"is missing (NaN) in {new}, but was fitted" if lacking else f"has values in {new}, but was masked"
    )
    return InputError(
        f"the mask changed: {inputs.layout.describe(feature)} {fault}. "
        "Mend the data, or start again with missing='drop_features'"
    )


class Streaming(Model):
    """`_result` is None while `_stream` holds samples that have not been solved for."""

    n_components: Any
    weights: Any
    _stream: Stream | Window | None = None
    _inputs: Inputs | None = None
    _notes: dict[str, int] | None = None
    _oriented_by: Fitted | None = None
    _warned: bool = False
    _record: Record | None = None
    _fixed: dict[str, Any] | None = None
    _checked: tuple[Any, ...] = ()
    _known_weights: Any = None  # the object that the state's weights came from
    _express: tuple[Express, Resources] | None = None
    _loaded: tuple[str, str] | None = None  # the path and version of the file that the model came from

    @property
    def _fitted(self) -> Fitted:
        if self._result is None and self._stream is not None:
            self._solve_stream(self._stream)
        return super()._fitted

    def __sklearn_is_fitted__(self) -> bool:
        return self._result is not None or self._stream is not None

    def _solve_stream(self, stream: Stream | Window) -> None:
        assert self._inputs is not None
        self._follow_options(stream)
        if (solution := stream.solution(self._resources())) is None:
            raise NotFittedError("the model has seen no sample with values yet: add some first")
        recounted = self._record.recounted if self._record else 0
        offered = (stream.held if isinstance(stream, Window) else stream.offered) - recounted
        offered = max(offered, solution.summary.counts.rows)
        fitted = self._describe(self._inputs, solution, offered, self._notes or {})
        self._result = fitted if self._oriented_by is None else keep_orientation(fitted, self._oriented_by)
        self._oriented_by = None
        system = fitted.eigensystem
        if (error := worst_error(system, system.n_modes)) > stream.problem.tol and not self._warned:
            self._warned = True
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

    def _check_stream_fit(self) -> None:
        """A `fit` that went through a stream must have what any other would."""
        if self._stream is None:
            raise InputError(
                "the data has no samples (n_samples=0): check the selection, or that the iterator is fresh"
            )
        system = self.eigensystem_
        rows = (
            self._stream.offered - self.report_.skipped_samples
            if isinstance(self._stream, Stream)
            else self._stream.held
        )
        check_counts(self._stream.problem, rows, system.n_samples, system.n_features, system.n_regressors)

    def _reset(self) -> None:
        self._result = self._stream = self._inputs = self._notes = self._oriented_by = None
        self._record = self._fixed = self._loaded = self._express = None
        self._warned, self._checked = False, ()

    def _unfitted_copy(self) -> Self:
        """For a fit to work on, so that one that fails changes nothing."""
        fresh = object.__new__(type(self))
        vars(fresh).update(vars(self))
        fresh._reset()
        return fresh

    def _check_options(self) -> None:
        values = fixed_values(self)
        if self._checked and all(map(is_, values, self._checked)):
            return
        for name, value in plain_options(self).items():
            if self._fixed is not None and value != self._fixed[name]:
                raise option_changed(name)
        if self.weights is not self._known_weights and not isinstance(self.weights, str | None):
            assert self._stream is not None and self._inputs is not None
            if not same_weights(self.weights, self._inputs.layout, self._stream.problem.scaling.weights):
                raise option_changed("weights")
        self._checked = values

    def _follow_options(self, stream: Stream | Window) -> None:
        """Take up the options that only the solve depends on."""
        problem = stream.problem
        if self.n_components not in (problem.n_components, "cv"):  # "cv" keeps the fit's count
            stream.problem = replace(problem, n_components=checked_modes(self.n_components))
        if (tol := getattr(self, "tol", problem.tol)) != problem.tol:
            if not isinstance(tol, float) or not 0 < tol < 1:
                raise InputError(f"tol={tol!r} is not valid: give a relative error between 0 and 1")
            stream.problem = replace(stream.problem, tol=tol)

    def _start(self, stream: Stream | Window, inputs: Inputs) -> Record:
        self._stream, self._inputs, self._fixed = stream, inputs, plain_options(self)
        self._record, self._known_weights = Record(), self.weights
        return self._record

    def _adopt(
        self,
        stream: Stream,
        solution: Solution,
        inputs: Inputs,
        data: Data,
        view: View | None,
        *,
        weighted: bool,
    ) -> None:
        """Go on from the state that a fit of `data` left."""
        summary, count = solution.summary, data.source.n_samples
        stream.summary, stream.columns, stream.offered = summary, summary.columns, count
        record, self._notes = self._start(stream, inputs), dict(data.source.notes)
        record.weighted = weighted
        if view is not None:
            self._note(view, dealt_with(summary.taken or None, data), None)
        summary.taken = []

    def _note(self, view: View, seen: Array | None, order: Array | None) -> None:
        assert self._record is not None
        self._record.note(view, seen)
        if view.stores:
            note_tails(self._record, view, seen, order, self._resources(view.source))

    def _fit_batches(self, batches: Iterator[Any], weights: Any, storage_options: StorageOptions) -> None:
        if weights is not None:
            raise InputError(
                "`sample_weight` cannot follow an iterator: call `partial_fit` with each batch's"
            )
        for batch in batches:
            self.partial_fit(batch, storage_options=storage_options)
        self._check_stream_fit()

    def _add(
        self, source: Source, order: Any, inputs: Inputs, stream: Stream | Window, weights: Any
    ) -> Array | None:
        """Add a batch, and adopt `stream` only if that worked. Returns the rows dealt with; None for all."""
        samples = inputs.clock.samples(source, weights, stream.offered)
        if samples.weights is not None:  # the caller may reuse its array while this one is buffered
            samples = replace(samples, weights=samples.weights.copy())
        data = Data(source, samples)
        resources = self._resources(source)
        self._follow_options(stream)
        try:
            taken = stream.add(data, order, resources)
        except MaskChanged as error:
            raise mask_error(error, inputs, "the new data") from None
        if source.notes:
            earlier = self._notes or {}
            self._notes = earlier | {
                name: earlier.get(name, 0) + count for name, count in source.notes.items()
            }
        if self._stream is None:
            self._start(stream, inputs)
        else:
            self._inputs = inputs.after(source, order)
        self._result = None
        return dealt_with(taken, data)

    def _add_whole(
        self, source: Source, order: Any, inputs: Inputs, stream: Stream | Window, weights: Any
    ) -> View | None:
        view = View.of(source)
        seen = self._add(source, order, inputs, stream, weights)
        assert self._record is not None
        self._record.weighted |= weights is not None
        if view is not None:
            self._note(view, seen, order)
        return view

    def _add_express(self, batch: Any, express: Express, resources: Resources) -> bool:
        stream, found = self._stream, express.rows(batch)
        if found is None or not isinstance(stream, Stream) or self._record is None:
            return False
        self._check_options()
        if not stream.add_clean(found[0], _PLAIN):
            return False
        if found[1] is not None:
            self._record.note_times(found[1])
        self._result = None
        if stream.full(resources.memory):
            stream.flush(self._resources())
        return True

    def _open_batch(
        self, batch: Any, storage_options: StorageOptions = None
    ) -> tuple[Source, Any, Inputs, Stream | Window]:
        if self._stream is not None and self._inputs is not None:
            self._check_options()
            return *self._inputs.open(batch, storage_options, adding=True), self._inputs, self._stream
        if self._result is not None:
            raise InputError(
                "this model holds no state to update, as it was saved with state=False, derived from another "
                "model, or fitted from a covariance: update the full model, or fit again"
            )
        source, inputs, problem = self._open_first(batch, storage_options)
        if isinstance(problem.n_components, int) and problem.n_components > source.n_features:
            raise InputError(
                f"n_components={problem.n_components} is too many for n_features={source.n_features}"
            )
        return source, None, inputs, self._new_stream(problem)

    def partial_fit(
        self, batch: Any, y: Any = None, *, sample_weight: Any = None, storage_options: StorageOptions = None
    ) -> Self:
        """Add exactly this batch, of any size. A batch that is refused leaves the model as it was."""
        if self._express is not None and sample_weight is None and self._add_express(batch, *self._express):
            return self
        source, order, inputs, stream = self._open_batch(batch, storage_options)
        if not source.n_samples:
            return self
        view, clock = self._add_whole(source, order, inputs, stream, sample_weight), inputs.clock
        if order is None and stream.problem.missing == "raise" and not (clock.climatology or clock.purpose):
            express = Express.after(batch, source, view.dated if view else None)
            self._express = (express, self._resources()) if express and isinstance(stream, Stream) else None
        return self

    def save(self, path: Location, *, state: bool = True, storage_options: StorageOptions = None) -> None:
        """Write the model as NetCDF, or as Zarr for a `.zarr` path. Only an earlier model is ever replaced.

        `state=False` leaves out what only updates need. A loaded model does not replace its own file
        if another process has updated that meanwhile.
        """
        target = Target.of(path, storage_options)
        if self._loaded is None or self._loaded[0] != target.path or not target.exists():
            super().save(path, state=state, storage_options=storage_options)
            return
        with locked(target):
            if version_of(read_attributes(path, storage_options)) != self._loaded[1]:
                raise InputError(
                    f"{target.shown} has been replaced since this model was loaded, and saving would lose "
                    "what was added there: load it and update again, or save under another name"
                )
            super().save(path, state=state, storage_options=storage_options)
            self._loaded = target.path, version_of(read_attributes(path, storage_options))

    def _contents(self, state: bool) -> dict[str, Any]:
        if not state or self._stream is None:
            return {}
        stream = self._stream.for_saving(self._resources())
        self._check_options()
        record = self._record and self._record.flushed()
        return {"state": stream, "notes": self._notes, "manifest": record, "fixed_options": self._fixed}

    def _restore(self, contents: Mapping[str, Any]) -> None:
        super()._restore(contents)
        self._stream, self._notes = contents["state"], contents["notes"]
        self._record, self._fixed = contents["manifest"], contents["fixed_options"]
        self._inputs, self._known_weights = self._fitted.inputs, self.weights
