"""The schema of the model file: each record and field, and the class and attribute that hold it.

The names in the first place of each `Record` and `Field` are the file's, and never change within a format.
When the code is renamed, change only the classes and attributes. A field that may be null can be added
freely, as earlier files simply lack it. Each model declares its own additions in a `ModelFormat`.
`python tests/models/test_schema.py` copies all of it into docs/model-file.md.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.layout import Layout
from streampca.layout.labels import Grid
from streampca.layout.selection import Selection
from streampca.layout.storage import StoredCoordinate, restore_labels, store_labels, stored_attrs
from streampca.manifest.manifest import Manifest
from streampca.manifest.schema import MANIFEST_RECORDS
from streampca.model_file.records import Record, RecordField, Schema
from streampca.models.inputs import InputSchema, TrendSamples
from streampca.models.lags.edges import Edges
from streampca.models.lags.lagging import Lagging
from streampca.models.lags.stream import LaggedStream
from streampca.models.result import FitResult, Report
from streampca.models.state import StreamState
from streampca.models.time_settings import TimeSettings
from streampca.models.waiting import Waiting
from streampca.moments import (
    Counts,
    Discarded,
    LowRankFactor,
    NoScatter,
    RFactor,
    ScatterMatrix,
    SufficientStatistics,
)
from streampca.preprocess import Design, Preprocessor, Regression, SampleMetadata, Scaling
from streampca.solvers import Problem, Stream, Window
from streampca.stats.calibration import Calibration, Tail
from streampca.typing import Array


@dataclass(frozen=True)
class ModelFormat:
    """What one kind of model adds to the model file.

    Attributes
    ----------
    name : str
        What the file calls the estimator.
    result_type : type
        Its kind of result.
    fields : sequence of Field
        A field at the file's root for each attribute that `result_type` adds to `FitResult`. They must be
        allowed to be null, and differ in name and attribute from those of other models, unless shared.
    records : sequence of Record
        The records of the model's own classes, such as a subclass of `Report`.
    store_options, restore_options : callable, optional
        Given the options and the result, convert options that are not those of one field.
    """

    name: str
    result_type: type[FitResult]
    fields: Sequence[RecordField] = ()
    records: Sequence[Record] = ()
    store_options: Callable[..., dict[str, Any]] | None = None
    restore_options: Callable[..., dict[str, Any]] | None = None


def schema_for(formats: Sequence[ModelFormat]) -> tuple[Schema, list[RecordField]]:
    """Return the records and the root's fields of a file that holds any one of these models."""
    own_records = [record for model in formats for record in model.records]
    own_fields = dict.fromkeys(field for model in formats for field in model.fields)
    return Schema([*SCHEMA.by_name.values(), *own_records]), [*_ROOT, *own_fields]


def _unless(default: Any, name: str, kind: Any, meaning: str, attribute: str = "") -> RecordField:
    """A field that is null where the attribute has its default, as it is in files from before the field."""
    return RecordField(
        name,
        kind | None,
        meaning,
        attribute,
        lambda value: None if value == default else value,
        lambda value: default if value is None else value,
    )


# fmt: off
_ROOT = [
    RecordField("estimator", str, "The name of the public class."),
    RecordField("options", dict[str, Any], "Its options. An array of weights is flat, over all P features."),
    RecordField("result", FitResult, "All that scoring needs."),
    RecordField("state", StreamState | None, "What updates go on from."),
]

REPORT_FIELDS = [
    RecordField("solver", str, "The method that gave the result."),
    RecordField("precision", str, "The dtype of its large products."),
    RecordField("passes", int, "How many times the data was read."),
    RecordField("masked_features", int, "Features left out."),
    RecordField("skipped_samples", int, "Samples left out."),
    RecordField("filled_gaps", int, "Values filled with the mean."),
    RecordField("constant_features", int, "Features with no variance."),
    RecordField("swapped_modes", tuple[int, ...], "Modes that the last update moved."),
    RecordField("notes", dict[str, int], "The readers' counts."),
    RecordField("added_samples", int, "By the last update."),
    RecordField("revised_samples", int, "That it passed over."),
    RecordField("last_update", str, "What it did, in words."),
    _unless(False, "awaits_base_period", bool, "True while a stream lacks samples of the base period."),
]

_RESULT = [
    Record("result", FitResult, "A fitted model, and how new data is matched to it.", [
        RecordField("layout", Layout, "The features.", "inputs.layout"),
        RecordField("time_settings", TimeSettings, "How the samples' times are read.",
                    "inputs.time_settings"),
        RecordField("selected_variables", tuple[Any, ...] | None, "What to pick out of new data.",
                    "inputs.variables"),
        RecordField("reader_options", dict[str, Any], "Those of `sp.open` that new paths take.",
                    "inputs.reader"),
        RecordField("trend_samples", TrendSamples | None, "Where a trend has no times.",
                    "inputs.trend_samples"),
        RecordField("selection", Selection | None, "What is selected and averaged.", "inputs.selection"),
        RecordField("preprocessing", Preprocessor, "From values to anomalies.", "preprocessor"),
        RecordField("eigensystem", Eigensystem, "Of the anomalies' covariance."),
        RecordField("report", Report, "How the fit went."),
        RecordField("missing", str, "The option, as it stood at the fit."),
        RecordField("whiten", bool, "The option, as it stood at the fit."),
        RecordField("standardize", bool | str, "The option, as it stood at the fit."),
        RecordField("weighting", str, 'The name of the weights; "given" for an array, and empty for none.'),
        RecordField("calibration", Calibration | None, "The control limits from normal data."),
        RecordField("lagging", Lagging | None, "With it, `preprocessing` and `eigensystem` are of windows."),
    ], parts={"inputs": InputSchema}),
    Record("lagging", Lagging, "How samples become windows, in which each variable has `lag` first.", [
        RecordField("lags", tuple[int, ...], "Ascending from 0, in steps."),
        RecordField("step", float, "Between samples: in seconds, or in the unit of the times."),
        RecordField("calendar", str | None, "Empty for plain numbers; null where samples are only counted."),
        RecordField("preprocessing", Preprocessor, "Of the samples.", "preprocessor"),
        RecordField("variable_ends", Array, "The column after each variable's last, before lagging.", "ends"),
        RecordField("holds_anomalies", bool, "Whether the samples' baseline is subtracted before lagging.",
                    "subtracts"),
    ]),
    Record("calibration", Calibration, "The tails of T² and Q on normal data.", [
        RecordField("t2", Tail, "That of T²."),
        RecordField("q", Tail | None, "Null where the modes hold all of the variance."),
        RecordField("n_samples", int, "The normal samples."),
        RecordField("n_modes", int, "Of the model then. With another number, the tails do not apply."),
        RecordField("n_features", int, "Likewise, of its unmasked features."),
    ]),
    Record("tail", Tail, "The values of a statistic that fresh samples exceed at given rates.", [
        RecordField("rates", Array, "(m,) ascending."),
        RecordField("values", Array, "(m,) descending, and linear between the rates."),
        RecordField("exponent", float, "Below the first rate, values go as the rate to minus this power."),
    ]),
    Record("layout", Layout, "Which variable and grid point each feature is.", [
        RecordField("variables", tuple[Grid, ...], "Flattened in C order, and set side by side.", "grids"),
        RecordField("coordinates", list[StoredCoordinate], "Those of the features.", "labels",
                    store_labels, restore_labels),
        RecordField("sample_dims", tuple[str, ...], "The dimensions of the fitted samples."),
        RecordField("input_kind", str, "path, dataset, dataarray, dataframe, array or dask.", "kind"),
        RecordField("labelled", bool, "Whether features are matched by label, and not by position."),
    ]),
    Record("variable", Grid, "The features of one variable.", [
        RecordField("name", str, "As in the data."),
        RecordField("dims", tuple[str, ...], "Its feature dimensions."),
        RecordField("shape", tuple[int, ...], "Their lengths."),
        RecordField("attributes", dict[str, Any], "Such as its units.", "attrs", stored_attrs),
    ]),
    Record("coordinate", StoredCoordinate, "The exact labels along some feature dimensions.", [
        RecordField("name", str, "As in the data."),
        RecordField("dims", tuple[str, ...], "Its dimensions."),
        RecordField("shape", tuple[int, ...], "Their lengths."),
        RecordField("values", Array | list[Any] | None, "A list is flat, of [labels](#labels)."),
        RecordField("string_dtype", bool,
                    "Whether that list was of NumPy's StringDType, and not of objects."),
        RecordField("attributes", dict[str, Any], "Such as its units.", "attrs"),
        RecordField("levels", tuple[str, ...],
                    "The coordinates that make up a MultiIndex, which has no values."),
    ]),
    Record("time_settings", TimeSettings, "What the model needs to know of each sample's time.", [
        RecordField("climatology", str | tuple[str, ...] | None, 'The groups of dates, such as "month".'),
        RecordField("needed_by", str, "The option that needs times, or empty.", "purpose"),
        RecordField("calendar", str | None, "Empty for plain numbers; null where samples are only counted."),
        RecordField("time_zone", str | None, "That the climatology follows; null for each date's own.",
                    "zone"),
        RecordField("units", str, "Of times that are plain numbers."),
        RecordField("valid_time", bool, "Whether bounds and leads are applied to the time label.", "valid"),
        RecordField("converted", bool, "Whether the fitted times were other than that label's values."),
        RecordField("position_in_bounds", float | None, "Of the fitted labels, from 0 to 1.", "position"),
        RecordField("step_seconds", float, "Between the fitted labels; 0 if unknown.", "step"),
        RecordField("lost_bounds", bool, "Whether they may have been either end of lost bounds.",
                    "unbounded"),
        RecordField("resolution", str | None, "D, s or us: the coarsest unit of the fitted dates, if known."),
        _unless((), "member_names", tuple[str, ...], "The coordinates of a climatology's members."),
        _unless((), "members", tuple[tuple[str, ...], ...], "Their labels as text, in order."),
        _unless(0, "harmonics", int, "Of the annual cycle; null for none."),
        RecordField("base_period", tuple[str | None, str | None] | None, "Its first and last dates."),
        RecordField("given_groups", tuple[int, ...] | None, "Those that a given climatology has."),
    ]),
    Record("selection", Selection, "How raw data is selected and averaged.", [
        RecordField("sel", dict[str, Any], 'Each a value, a list, a mask, or a "start" and a "stop".',
                    "criteria"),
        RecordField("months", tuple[int, ...], "From 1 to 12; empty for all."),
        RecordField("average", str | None, "The option."),
        RecordField("step_seconds", float, "Between the steps of the first data; 0 if unknown.", "step"),
        RecordField("dropped_dims", tuple[str, ...], "That single values in `sel` removed.", "dropped"),
    ]),
    Record("trend_samples", TrendSamples, "The samples to whose positions a trend was fitted.", [
        RecordField("n_samples", int, "How many there were.", "count"),
        RecordField("source_digest", str, "Of the names of their files or arrays, or empty.", "origin"),
        RecordField("rows", tuple[int, ...], "The positions of a few."),
        RecordField("digests", tuple[str, ...], "Of the values of each of those."),
    ]),
    Record("preprocessing", Preprocessor, "`(value - shift - regressors @ coefficients) * multiplier`.", [
        RecordField("unmasked_features", Array, "(p,) ascending positions among the P features.", "columns"),
        RecordField("design", Design, "The q regressors."),
        RecordField("shift", Array, "(p,) near the mean, so that a large one costs no digits.", "origin"),
        RecordField("coefficients", Array, "(q, p) of mean, climatology and trend."),
        RecordField("mean", Array, "(p,)"),
        RecordField("scale", Array, "(p,) what `standardize` divides by."),
        RecordField("multiplier", Array, "(p,) weight over scale; 0 for a standardised constant."),
        RecordField("groups_seen", Array, "For each group of the climatology, whether it had a sample."),
        RecordField("feature_weights", Array | None, "(p,) only where a multiplier was zeroed.", "weights"),
        RecordField("anomaly_mean", Array | None, "(p,) over all samples; null for zero.", "offset"),
        _unless(False, "provisional", bool, "True while a stream lacks samples of the base period."),
    ]),
    Record("design", Design, "The regressors: a constant, groups, harmonics, and powers of scaled time.", [
        RecordField("intercept", bool, "Whether the mean is removed.", "center"),
        RecordField("n_groups", int, "Of the climatology, one member after another."),
        RecordField("trend_degree", int, "0 for no trend.", "degree"),
        RecordField("time_origin", float, "Subtracted from times.", "origin"),
        RecordField("time_scale", float, "What times are then divided by.", "unit"),
        _unless(0, "harmonics", int, "Each member has so many annual cosines, and then as many sines."),
        _unless(1, "n_members", int, "That have a climatology of their own; null for one."),
        _unless(False, "has_base_period", bool, "True if there is one.", "has_base"),
    ]),
    Record("eigensystem", Eigensystem, "The eigenvalues and eigenvectors of a covariance.", [
        RecordField("eigenvalues", Array, "(m,) all that are known, descending.", "values"),
        RecordField("relative_errors", Array, "(m,) an upper estimate for each.", "errors"),
        RecordField("eigenvectors", Array, "(k, p) one a row.", "vectors"),
        RecordField("feature_variance", Array, "(p,) after scaling and weighting."),
        RecordField("n_samples", float, "Their number, or the sum of their weights."),
        RecordField("n_effective", float, "As many equally weighted samples would be as informative."),
        RecordField("n_regressors", int, "The degrees of freedom spent on preprocessing."),
        RecordField("ddof", float, "Variances were divided by `n_samples - ddof`."),
        RecordField("remaining_sum", float, "Of the eigenvalues that are not known.", "tail_sum"),
        RecordField("remaining_squares", float, "An estimate of the sum of their squares.", "tail_squares"),
        RecordField("standardized", bool, "Whether each varying feature has unit variance."),
    ]),
    Record("report", Report, "How a fit went.", REPORT_FIELDS),
]

_STATE = [
    Record("state", StreamState, "What updates go on from.", [
        RecordField("accumulator", Stream | Window | LaggedStream, "The statistics of the samples.",
                    "stream"),
        RecordField("manifest", Manifest, "Which samples those are."),
        RecordField("fixed_options", dict[str, Any], "The options that shaped them, and cannot change.",
                    "fixed"),
        RecordField("notes", dict[str, int], "The readers' counts, summed over all batches."),
        RecordField("n_recounted", int, "Of the samples offered, those offered again or as padding.",
                    "recounted"),
        RecordField("weighted", bool, "Whether `sample_weight` was ever given."),
        RecordField("revisions", list[str], "The checksums, cut short, of the files that it descends from."),
        RecordField("keeps_signs", bool | None, "True if the signs were chosen, and so are always kept.",
                    store=lambda keeps: keeps or None, restore=bool),
        RecordField("waiting", Waiting | None, "The steps of unfinished periods."),
    ], transient=("paths", "inputs", "result_type", "result", "options", "known_weights",
                  "batch_schema", "oriented_by", "signs_from", "warned", "calibration")),
    Record("waiting", Waiting, "The means of n runs of steps, whose periods are unfinished.", [
        RecordField("intervals", Array, "(n, 4) the start, end, step and weight, in seconds since 1970."),
        RecordField("series", Array, "(n,) the hash of the labels of each run's series."),
        RecordField("means", Array, "(n, P)"),
        RecordField("calendar", str, "Of the times."),
        RecordField("time_zone", str, "In which their days begin.", "zone"),
    ]),
    Record("stream", Stream, "The state of a model that keeps, or gradually forgets, every sample.", [
        RecordField("settings", Problem, "The options, resolved.", "problem"),
        RecordField("half_life", float | None, "In samples, or in time."),
        RecordField("timed", bool, "Whether that is in time."),
        RecordField("statistics", SufficientStatistics | None, "Of the samples so far."),
        RecordField("n_offered", int, "The samples given, empty ones included.", "offered"),
        RecordField("latest", float | None, "The time or position at which weights are undecayed.", "now"),
        RecordField("unmasked_features", Array | None, "(p,)", "columns"),
    ], transient=("buffer", "buffered")),
    Record("lagged_stream", LaggedStream, "The state of a model with lags.", [
        RecordField("settings", Problem, "The options, resolved.", "problem"),
        RecordField("lags", tuple[int, ...], "Ascending from 0, in steps."),
        RecordField("sample_dims", tuple[str, ...], "Those of the first data."),
        RecordField("moments", SufficientStatistics | None, "Of the samples so far."),
        RecordField("windows", Stream | None, "Of their complete windows."),
        RecordField("edges", Edges | None, "Null if the model can take no more samples."),
        RecordField("step", float, "Between samples; 0 if unknown."),
        RecordField("calendar", str | None, "Empty for plain numbers; null where samples are only counted."),
        RecordField("n_offered", int, "The samples given, empty ones included.", "offered"),
    ]),
    Record("edges", Edges, "The first and last samples of each series, as many as the longest lag.", [
        RecordField("series", Array, "(n,) the hash of the labels of each sample's series, ascending."),
        RecordField("times", Array, "(n,) ascending within a series."),
        RecordField("values", Array, "(n, P)"),
    ]),
    Record("no_scatter", NoScatter, "In place of a cross-product that is not needed.", []),
    Record("window", Window, "The state of a model of the latest samples. It holds them.", [
        RecordField("settings", Problem, "The options, resolved.", "problem"),
        RecordField("length", float, "In samples, or in time."),
        RecordField("timed", bool, "Whether that is in time."),
        RecordField("n_offered", int, "The samples given, empty ones included.", "offered"),
        RecordField("latest", float | None, "The time or position at which the window ends.", "now"),
        RecordField("unmasked_features", Array | None, "(p,)", "columns"),
        RecordField("blocks", list[tuple[Array, SampleMetadata, Array]],
                    "Rows (n, P), details and times.", "pieces"),
        RecordField("n_rows", int, "In all the blocks.", "held"),
    ], transient=("held_after_trim",)),
    Record("sample_details", SampleMetadata, "What is known of n samples besides their values.", [
        RecordField("groups", Array | None, "(n,) of the climatology."),
        RecordField("times", Array | None, "(n,)"),
        RecordField("weights", Array | None, "(n,) with any decay."),
        RecordField("decay", Array | None, "(n,) from forgetting."),
        RecordField("phases", Array | None, "(n,) the share of the year that has passed."),
        RecordField("in_base_period", Array | None, "(n,)", "in_base"),
    ]),
    Record("settings", Problem, "The options of a fit, resolved against the data.", [
        RecordField("n_components", int | float | str | None, "A count, a fraction or a rule."),
        RecordField("design", Design, "The regressors."),
        RecordField("standardize", bool | str, "The option.", "scaling.standardize"),
        RecordField("feature_weights", Array | None, "(P,) multipliers of the anomalies.", "scaling.weights",
                    lambda weights: None if weights is None else np.asarray(weights)),
        RecordField("variable_ends", Array, "The feature after each variable's last.", "scaling.ends"),
        RecordField("variable_epsilons", Array, "The precision that each was stored in.", "scaling.epsilons"),
        RecordField("missing", str, "The option."),
        RecordField("ddof", float, "The option."),
        RecordField("solver", str, "The option."),
        RecordField("tol", float, "The option."),
        RecordField("seed", int, "Of the randomized solver."),
        RecordField("given_climatology", Array | None, "(groups, P) means that are not fitted.", "given"),
    ], parts={"scaling": Scaling}),
    Record("sufficient_statistics", SufficientStatistics,
           "A regression on the design, and its residuals' scatter.", [
        RecordField("unmasked_features", Array, "(p,)", "columns"),
        RecordField("n_samples", int, "With values.", "counts.rows"),
        RecordField("sum_of_weights", float, "Theirs.", "counts.weight"),
        RecordField("sum_of_decayed_weights", float, "Of weight times decay.", "counts.decayed"),
        RecordField("shift", Array, "(p,) subtracted from the values.", "regression.origin"),
        RecordField("design_factor", Array, "(r, q) the regressors, in an orthonormal basis.",
                    "regression.design"),
        RecordField("projected_data", Array, "(r, p) the shifted values, in that basis.", "regression.data"),
        RecordField("trend_design", Design | None, "The regressors, if they have a trend.",
                    "regression.centred"),
        RecordField("base_regression", Regression | None, "Of the base period alone.", "regression.base"),
        RecordField("residual_squares", Array, "(p,) each feature's exact sum.", "squares"),
        RecordField("scatter", ScatterMatrix | RFactor | LowRankFactor | NoScatter,
                    "The residuals' cross-product."),
    ], parts={"counts": Counts, "regression": Regression}, transient=("row_ranges",)),
    Record("regression", Regression, "A regression of some of the samples on the design.", [
        RecordField("shift", Array, "(p,) subtracted from the values.", "origin"),
        RecordField("design_factor", Array, "(r, q) the regressors, in an orthonormal basis.", "design"),
        RecordField("projected_data", Array, "(r, p) the shifted values, in that basis.", "data"),
        RecordField("trend_design", Design | None, "The regressors, if they have a trend.", "centred"),
    ], transient=("base",)),
    Record("scatter_matrix", ScatterMatrix, "A cross-product, as it is.", [
        RecordField("lower_triangle", Array, "(p, p)", "total"),
        RecordField("float32_diagonal", Array, "(p,) the part from float32 rows, summed safely."),
        RecordField("float32_error", Array, "(p,) that part as the products gave it, less the above."),
    ], transient=("partial", "partial_rows"), flush=ScatterMatrix.flush),
    Record("r_factor", RFactor, "A cross-product, as `R.T @ R`.", [
        RecordField("upper_triangle", Array, "(p, p) R.", "factor"),
        RecordField("relative_error", float, "That Cholesky factors brought to every eigenvalue.",
                    "rounding"),
        RecordField("ill_conditioned", bool, "Whether rows have needed QR."),
        RecordField("absolute_error", Array | float, "Each feature's, from a scatter matrix before it."),
    ]),
    Record("low_rank_factor", LowRankFactor, "A cross-product, as `F.T @ F` and a discarded part.", [
        RecordField("blocks", list[Array], "The rows of F: singular values times right singular vectors.",
                    "parts"),
        RecordField("discarded", Discarded | None, "Null where nothing was."),
        RecordField("rounding", float, "Of any eigenvalue, over its geometric mean with the largest."),
    ]),
    Record("discarded_part", Discarded, "A positive semidefinite part of a cross-product.", [
        RecordField("multiplier", Array, "(p,) under which it is measured."),
        RecordField("norm", float, "A bound on its largest eigenvalue."),
        RecordField("sum", float, "Of its eigenvalues.", "total"),
        RecordField("squares", float, "An estimate of the sum of their squares."),
        RecordField("sketch", Array | None,
                    "(32, p) Gaussian rows whose covariance is at least it, over `norm`."),
    ]),
]

# fmt: on

# The records that all models share.
SCHEMA = Schema([*_RESULT, *_STATE, *MANIFEST_RECORDS])
