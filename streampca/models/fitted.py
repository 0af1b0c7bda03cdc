"""What a fitted model knows, and how new data is matched to it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.layout import Layout, group_label, substitute_groups
from streampca.layout.align import check_identity, identity
from streampca.models.fingerprint import Fingerprint
from streampca.models.time_settings import TimeSettings
from streampca.preprocess import Preprocessor, SampleMetadata
from streampca.readers import Source, read
from streampca.readers.request import NoSuchVariable, SeveralVariables
from streampca.typing import Array

T = TypeVar("T", Preprocessor, Eigensystem)

_TO_ADD = "if it is the same quantity, label it as the model's is; else fit it a model of its own"
_TO_SCORE = (
    "to score another variable, pick it: pass a DataArray, such as sp.open(path, name)[name], or --var"
)


@dataclass(frozen=True)
class Report:
    """How a fit went.

    Attributes:
        solver, precision: the method that gave the result, and the arithmetic of its large products.
        passes: how many times the data was read.
        masked_features: features left out, because they are always missing or by `missing`.
        skipped_samples: samples left out, because they are wholly missing, weigh nothing, or by `missing`.
        filled_gaps: values filled under `missing="mean"`.
        constant_features: features with no variance, or with none beyond rounding under `standardize`.
        swapped_modes: modes that the last update or refinement moved to another place.
        notes: counts from the reader, such as absent chunks and repeated times, and "waiting_samples".
        added_samples: how many the last `update` absorbed.
        revised_samples: how many it passed over, as they differ from those that were absorbed.
        last_update: what it did, in words; "" where the last change was no `update`.
    """

    solver: str
    precision: str = "float64"
    passes: int = 1
    masked_features: int = 0
    skipped_samples: int = 0
    filled_gaps: int = 0
    constant_features: int = 0
    swapped_modes: tuple[int, ...] = ()
    notes: Mapping[str, int] = field(default_factory=dict)
    added_samples: int = 0
    revised_samples: int = 0
    last_update: str = ""


@dataclass(frozen=True, eq=False)
class InputSchema:
    """How a model's data is opened and matched.

    Attributes:
        variables: the variables or table columns that were fitted, for picking them out of new data.
        reader: the reader options of the first data, which new paths take too.
        fingerprint: of the fitted samples, where a trend was fitted to their positions.
    """

    layout: Layout
    time_settings: TimeSettings
    variables: tuple[str, ...] | None = None
    reader: Mapping[str, Any] = field(default_factory=dict)
    fingerprint: Fingerprint | None = None

    @cached_property
    def _feature_dims(self) -> tuple[str, ...] | None:
        return self.layout.feature_dims if self.layout.labelled else None

    @cached_property
    def identity(self) -> dict[str, str]:
        return identity(self.layout.variables, self.layout.labels)

    def open(
        self, data: Any, storage_options: Mapping[str, Any] | None = None, *, adding: bool = False
    ) -> tuple[Source, Array | None]:
        """The data, and the model's feature for each of its columns; None where they are in order.

        A variable that the user has picked may be another than the model's, unless `adding` it.
        """
        if isinstance(data, np.ndarray) and len(self.layout.sample_dims) == 1:
            source = read(data)
        else:
            source = self._read_own(data, storage_options)
            picked = source is data or source.kind == "dataarray"
            if self.identity and source.labels is not None and (adding or not picked):
                given = identity([each.name for each in source.fields], source.labels.variables)
                check_identity(self.identity, given, _TO_ADD if adding else _TO_SCORE)
        order, source = self.layout.match(source), self.time_settings.read(source)
        if adding:
            return source, order
        if self.fingerprint is not None:
            self.fingerprint.check(source, order)
        return self.time_settings.labelled(source), order

    def reading(self, **options: Any) -> InputSchema:
        """With these reader options in place of its own."""
        return replace(self, reader={**self.reader, **options})

    def after(self, source: Source, order: Array | None) -> InputSchema:
        """Once these samples have been added to the model."""
        if self.fingerprint is None:
            return self
        return replace(self, fingerprint=self.fingerprint.extended(source, order))

    def read(self, data: Any, variables: Any, storage_options: Mapping[str, Any] | None) -> Source:
        """These variables, read as the fitted data was."""
        options = {**self.reader, "storage_options": storage_options, "feature_dims": self._feature_dims}
        return read(data, variables, **options)

    def _read_own(self, data: Any, storage_options: Mapping[str, Any] | None) -> Source:
        try:
            return self.read(data, None if hasattr(data, "dtype") else self.variables, storage_options)
        except NoSuchVariable as error:
            if self.variables is None or len(self.variables) > 1:
                raise
            # Either side may have no name, as a table has none. `open` compares those that do.
            with suppress(SeveralVariables):
                return self.read(data, None, storage_options)
            raise InputError(f"{error}; {_TO_SCORE}") from None


def read_only(array: Array) -> Array:
    view = array.view() if array.flags.writeable else array
    view.flags.writeable = False
    return view


def frozen(record: T) -> T:
    """A dataclass whose arrays cannot be changed."""
    arrays = {name: each for name, each in vars(record).items() if isinstance(each, np.ndarray)}
    changed: dict[str, Any] = {name: read_only(each) for name, each in arrays.items() if each.flags.writeable}
    return replace(record, **changed) if changed else record


def check_one_variable(merged: Iterable[InputSchema]) -> None:
    known: dict[str, str] = {}
    for inputs in merged:
        check_identity(known, inputs.identity, "merge only models of one variable")
        known |= inputs.identity


@dataclass(frozen=True, eq=False)
class FitResult:
    """The result, with the options that bear on it as they stood at the fit. Its arrays are read-only.

    Attributes:
        weighting: the name of the weights; "given" for an array, and "" for none.
    """

    inputs: InputSchema
    preprocessor: Preprocessor
    eigensystem: Eigensystem
    report: Report
    missing: str = "raise"
    whiten: bool = False
    standardize: bool | str = False
    weighting: str = ""

    def __post_init__(self) -> None:
        for name in ("preprocessor", "eigensystem"):
            object.__setattr__(self, name, frozen(getattr(self, name)))

    @classmethod
    def of(
        cls,
        options: Mapping[str, Any],
        inputs: InputSchema,
        preprocessor: Preprocessor,
        eigensystem: Eigensystem,
        report: Report,
    ) -> FitResult:
        """The result of an estimator that has these options."""
        weights, standardize = options.get("weights"), options.get("standardize", False)
        return cls(
            inputs,
            preprocessor,
            eigensystem,
            report,
            options.get("missing", "raise"),
            bool(options.get("whiten")),
            standardize if isinstance(standardize, str) else bool(standardize),
            "" if weights is None else weights if isinstance(weights, str) else "given",
        )

    @property
    def layout(self) -> Layout:
        return self.inputs.layout

    @cached_property
    def score_scale(self) -> Array:
        """What each mode's projection is multiplied by. Modes with no variance whiten to zero."""
        values = self.eigensystem.values[: self.eigensystem.n_modes]
        if not self.whiten:
            return np.ones(len(values))
        return np.divide(1, np.sqrt(values), out=np.zeros(len(values)), where=values > 0)

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Operands that are worth keeping between calls on small data."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "cache"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def unmask(self, values: Array) -> Array:
        """(..., p) over all the features, with NaN where masked."""
        return self.preprocessor.unmask(values, self.layout.n_features)

    @cached_property
    def _clock(self) -> TimeSettings:
        """Forgetting needs times only while samples are added."""
        return replace(
            self.inputs.time_settings, purpose="detrend" if self.preprocessor.design.degree else ""
        )

    def samples(self, source: Source) -> SampleMetadata:
        """The groups and times of new data, whose climatology must be known."""
        time_settings, seen = self._clock, self.preprocessor.groups_seen
        if self.inputs.fingerprint is not None:
            self.inputs.fingerprint.check_count(source)
        samples = time_settings.samples(source)
        if samples.groups is None or time_settings.climatology is None or seen[samples.groups].all():
            return samples
        groups = samples.groups.copy()
        for group, substitute in substitute_groups(time_settings.climatology).items():
            if not seen[group]:
                groups[groups == group] = substitute
        if not seen[groups].all():
            label = group_label(time_settings.climatology, samples.groups[np.argmin(seen[groups])])
            raise InputError(
                f"the fit saw no sample of {label}, so its climatology is unknown: fit data that has some"
            )
        return replace(samples, groups=groups)


def keep_orientation(fitted: FitResult, previous: FitResult) -> FitResult:
    """Give each mode the sign of the earlier mode that it most resembles, and report those that moved."""
    new, old = fitted.eigensystem.vectors, previous.eigensystem.vectors
    if not len(new) or not len(old):
        return fitted
    if not np.array_equal(fitted.preprocessor.columns, previous.preprocessor.columns):
        old = np.nan_to_num(previous.unmask(old)[:, fitted.preprocessor.columns])
    overlap = new @ old.T
    nearest = np.abs(overlap).argmax(axis=1)
    modes = np.arange(len(new))
    system = replace(fitted.eigensystem, vectors=new * np.where(overlap[modes, nearest, None] < 0, -1, 1))
    moved = (nearest != modes) | (np.abs(overlap[modes, nearest]) < 0.5)
    moved &= (modes < len(old)) & (fitted.eigensystem.values[: len(new)] > 0)
    report = replace(fitted.report, swapped_modes=tuple((modes[moved] + 1).tolist()))
    return replace(fitted, eigensystem=system, report=report)
