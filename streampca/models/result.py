"""The immutable result of a fit, and the report on how the fit went."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.layout import Layout
from streampca.layout.measures import is_named
from streampca.models.inputs import InputSchema
from streampca.models.lags.lagging import LaggedSolution, Lagging, lagged_layout
from streampca.models.options import ModelOptions
from streampca.models.time_settings import NO_METADATA, TimeSettings
from streampca.preprocess import Preprocessor, SampleMetadata
from streampca.readers import Source
from streampca.solvers import Solution
from streampca.stats.calibration import Calibration
from streampca.typing import Array

T = TypeVar("T")
Frozen = TypeVar("Frozen", Preprocessor, Eigensystem)

# The attribute `scaling` of each kind of output. "{}" stands for the preprocessed data.
_SCALING = {
    "components": "unit length, over all the variables, in the space of {}",
    "explained_variance": "variance of {}",
    "whitened": "unit variance: scores of {}, divided by the square root of the explained variance",
    "correlation": "correlation of each anomaly with each score",
    "covariance": "covariance of each unweighted anomaly, in the data's units, with each unit-variance score",
}
_WEIGHTS = {
    "coslat": "the square root of cos(latitude)",
    "area": "the square root of the cell area",
    "volume": "the square root of the cell volume",
}


@dataclass(frozen=True)
class Report:
    """How a fit went, as found in a model's ``report_``.

    Attributes
    ----------
    solver : str
        The method that gave the result, such as "covariance", "gram" or "randomized".
    precision : {"float64", "float32"}
        The dtype of the solver's large matrix products.
    passes : int
        How many times the data was read.
    masked_features : int
        The features left out, because they are always missing or because of the option `missing`.
    skipped_samples : int
        The samples left out, because they are wholly missing, have zero weight, or because of `missing`.
    filled_gaps : int
        The values filled in under ``missing="mean"``.
    constant_features : int
        The features with no variance, or under `standardize` with none beyond rounding.
    swapped_modes : tuple of int
        The modes, counted from 1, that the last `update` or `refine` moved to another place.
    notes : mapping of str to int
        Counts from the reader, such as of absent chunks and repeated times, and "waiting_samples".
    added_samples : int
        How many samples the last `update` added.
    revised_samples : int
        How many samples it passed over because they differ from those that the model has.
    last_update : str
        What it did, in words. Empty if the last change to the model was not an `update`.
    awaits_base_period : bool
        Whether a stream still lacks samples that `base_period` needs. Until it has them, its modes are
        provisional and it scores nothing.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(100, 4))
    >>> data[:, 0] = np.nan
    >>> report = sp.PCA(2).fit(data).report_
    >>> report.passes, report.masked_features
    (1, 1)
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
    awaits_base_period: bool = False


def read_only(array: Array) -> Array:
    """Return a view through which the array cannot be changed."""
    view = array.view() if array.flags.writeable else array
    view.flags.writeable = False
    return view


def _with_read_only_arrays(record: Frozen) -> Frozen:
    views: dict[str, Any] = {
        name: read_only(value)
        for name, value in vars(record).items()
        if isinstance(value, np.ndarray) and value.flags.writeable
    }
    return replace(record, **views) if views else record


@dataclass(frozen=True, eq=False)
class FitResult:
    """Everything that a fit yields. It never changes, so threads can share it.

    A model whose fit yields more than this defines a subclass with more fields.

    Attributes
    ----------
    inputs : InputSchema
        How new data is opened and matched.
    preprocessor : Preprocessor
        What turns values into weighted anomalies.
    eigensystem : Eigensystem
        The modes and their variances, over the unmasked features.
    report : Report
        How the fit went.
    missing, whiten, standardize
        Those options, as they stood at the fit.
    weighting : str
        The name of the weights; "given" for an array, and "" for none.
    calibration : Calibration or None
        The control limits that `calibrate` found.
    lagging : Lagging or None
        With `lags`, how samples become windows. `layout`, `preprocessor` and `eigensystem` are then those of
        the windows, and `inputs` stays that of the samples.
    """

    has_components: ClassVar[bool] = True  # whether the eigenvectors are patterns over the features
    shows_components: ClassVar[bool] = True  # whether a model file has those at its root, for other tools

    inputs: InputSchema
    preprocessor: Preprocessor
    eigensystem: Eigensystem
    report: Report
    missing: str = "raise"
    whiten: bool = False
    standardize: bool | str = False
    weighting: str = ""
    calibration: Calibration | None = None
    lagging: Lagging | None = None

    def __post_init__(self) -> None:
        for name in ("preprocessor", "eigensystem"):
            object.__setattr__(self, name, _with_read_only_arrays(getattr(self, name)))

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def of(
        cls,
        options: ModelOptions,
        inputs: InputSchema,
        preprocessor: Preprocessor,
        eigensystem: Eigensystem,
        report: Report,
        **own_fields: Any,
    ) -> Self:
        """Make the result of an estimator that has these options."""
        weights, standardize = options.get("weights"), options.get("standardize", False)
        return cls(
            inputs,
            preprocessor,
            eigensystem,
            report,
            options.get("missing", "raise"),
            bool(options.get("whiten")),
            standardize if isinstance(standardize, str) else bool(standardize),
            "" if weights is None else str(weights) if is_named(weights) else "given",
            **own_fields,
        )

    @classmethod
    def from_solution(
        cls,
        options: ModelOptions,
        inputs: InputSchema,
        solution: Solution,
        n_offered: int,
        notes: Mapping[str, int],
        **own_fields: Any,
    ) -> Self:
        """Make the result from a solver's solution for `n_offered` samples, skipped ones included."""
        system, n_lags = solution.eigensystem, 1
        if isinstance(solution, LaggedSolution):
            own_fields["lagging"], n_lags = solution.lagging, len(solution.lagging.lags)
        report = Report(
            solution.solver,
            solution.precision,
            solution.passes,
            masked_features=inputs.layout.n_features - system.n_features // n_lags,
            skipped_samples=n_offered - solution.statistics.counts.rows,
            filled_gaps=solution.filled_gaps,
            constant_features=(system.n_features - system.n_varying) // n_lags,
            notes=dict(notes),
            awaits_base_period=solution.preprocessor.provisional,
        )
        return cls.of(options, inputs, solution.preprocessor, system, report, **own_fields)

    @classmethod
    def from_result(cls, result: FitResult, **own_fields: Any) -> Self:
        """Make a result of this class from the fields that all results share."""
        return cls(**{item.name: getattr(result, item.name) for item in fields(FitResult)}, **own_fields)

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Values derived from the result that are worth keeping between calls on small data."""
        return {}

    @cached_property
    def layout(self) -> Layout:
        layout = self.inputs.layout
        return layout if self.lagging is None else lagged_layout(layout, self.lagging.lags)

    @property
    def unlagged(self) -> FitResult:
        """The result that preprocesses single samples. If this one has lags, that has no modes."""
        if (lagging := self.lagging) is None:
            return self
        variance = self.eigensystem.feature_variance[lagging.places()[0]]
        system = replace(self.eigensystem, vectors=np.empty((0, len(variance))), feature_variance=variance)
        return replace(self, preprocessor=lagging.preprocessor, eigensystem=system, lagging=None)

    @property
    def n_modes(self) -> int:
        return self.eigensystem.n_modes

    @property
    def mode_coords(self) -> dict[str, Array]:
        """The coordinate `mode` of labelled outputs, which counts from 1."""
        return {"mode": np.arange(1, self.n_modes + 1)}

    @property
    def n_samples(self) -> float:
        """The total weight of the samples, as an int if it is whole."""
        count = self.eigensystem.n_samples
        return int(count) if count == int(count) else count

    @property
    def variances(self) -> Array:
        """A new array of the kept modes' variances."""
        return self.eigensystem.values[: self.n_modes].copy()

    @property
    def variance_ratios(self) -> Array:
        return self.variances / (self.eigensystem.total_variance or 1.0)

    @property
    def components(self) -> Array:
        """The eigenvectors over all the features, with NaN where masked."""
        return read_only(self.unmask(self.eigensystem.vectors))

    @cached_property
    def score_scale(self) -> Array:
        """What each mode's projection is multiplied by. Modes with no variance whiten to zero."""
        values = self.variances
        if not self.whiten:
            return np.ones(len(values))
        return np.divide(1, np.sqrt(values), out=np.zeros(len(values)), where=values > 0)

    @property
    def score_variances(self) -> Array:
        """The variance of each mode's scores."""
        return np.ones(self.n_modes) if self.whiten else self.variances

    def unmask(self, values: Array) -> Array:
        """Spread the last axis from the unmasked features to all of them, with NaN where masked."""
        return self.preprocessor.unmask(values, self.layout.n_features)

    def spectrum(self) -> xr.Dataset:
        """Return each mode's variance, its share, the running share, and the solver's relative error."""
        ratios = self.variance_ratios
        columns = {
            "explained_variance": self.variances,
            "explained_variance_ratio": ratios,
            "cumulative_ratio": np.cumsum(ratios),
            "solver_error": self.eigensystem.errors[: self.n_modes].copy(),
        }
        spectrum = xr.Dataset({name: ("mode", values) for name, values in columns.items()}, self.mode_coords)
        self.with_scaling(spectrum["explained_variance"], "explained_variance")
        return spectrum

    def score_meaning(self) -> str:
        """Say what the scores are, unless they are whitened. "{}" stands for the preprocessed data."""
        return "not normalised: projections of {} on components of unit length"

    def with_scaling(self, output: T, kind: str) -> T:
        """Set the attribute `scaling` on a new output of this kind, and on each variable of a Dataset."""
        if not isinstance(output, xr.Variable | xr.DataArray | xr.Dataset | pd.DataFrame):  # no attributes
            return output
        if kind == "scores":
            template = _SCALING["whitened"] if self.whiten else self.score_meaning()
        else:
            template = _SCALING[kind]
        parts: list[Any] = [output, *(output.data_vars.values() if isinstance(output, xr.Dataset) else ())]
        for part in parts:
            part.attrs["scaling"] = template.format(self._preprocessing_in_words)
        return output

    @cached_property
    def _preprocessing_in_words(self) -> str:
        noun = "anomalies" if self.preprocessor.design.center else "uncentred values"
        if (self.preprocessor.scale != 1).any():
            noun = f"standardised {noun}"
        if not self.weighting:
            return f"the unweighted {noun}"
        return f"the {noun} weighted by {_WEIGHTS.get(self.weighting, 'the given multipliers')}"

    @cached_property
    def _scoring_time_settings(self) -> TimeSettings:
        """The time settings without forgetting and the base period, which matter only while fitting."""
        purpose = "detrend" if self.preprocessor.design.degree else ""
        return replace(self.inputs.time_settings, purpose=purpose, base_period=None)

    def samples(self, source: Source) -> SampleMetadata:
        """Return the climatology groups and times of new data. Groups that the fit never saw are refused."""
        if self.lagging is not None:  # the windows have lost their climatology and trend already
            return NO_METADATA
        time_settings, seen = self._scoring_time_settings, self.preprocessor.groups_seen
        if self.preprocessor.provisional:
            raise InputError(
                "the model has no anomalies yet, as its samples within `base_period` lack some group of the "
                "climatology, or are none, or span too little of a year for `harmonics`: add the rest first"
            )
        if self.inputs.trend_samples is not None:
            self.inputs.trend_samples.check_count(source)
        if (samples := time_settings.samples(source)).groups is None:
            return samples
        return replace(samples, groups=time_settings.among_seen(source, samples.groups, seen))


def refuse_derived(derivation: str, action: str) -> None:
    """Refuse what only principal modes allow, for a model that has been rotated or shrunk."""
    if derivation:
        raise InputError(f"{action} needs a model before its {derivation}: call it on the original")


def keep_orientation(result: FitResult, previous: FitResult) -> FitResult:
    """Give each mode the sign of the earlier mode that it most resembles, and report those that moved."""
    new, old = result.eigensystem.vectors, previous.eigensystem.vectors
    if not len(new) or not len(old):
        return result
    if not np.array_equal(result.preprocessor.columns, previous.preprocessor.columns):
        old = np.nan_to_num(previous.unmask(old)[:, result.preprocessor.columns])
    overlap = new @ old.T
    nearest = np.abs(overlap).argmax(axis=1)
    modes = np.arange(len(new))
    system = replace(result.eigensystem, vectors=new * np.where(overlap[modes, nearest, None] < 0, -1, 1))
    moved = (nearest != modes) | (np.abs(overlap[modes, nearest]) < 0.5)
    moved &= (modes < len(old)) & (result.eigensystem.values[: len(new)] > 0)
    report = replace(result.report, swapped_modes=tuple((modes[moved] + 1).tolist()))
    return replace(result, eigensystem=system, report=report)
