"""The schema of the model file: each record and field, and the class and attribute that hold it.

The names in the first place of each `Record` and `Field` are the file's, and never change within a format.
When the code is renamed, change only the classes and attributes. A field that may be null can be added
freely, as earlier files simply lack it. Each model declares its own additions in a `ModelFormat`.
`python tests/models/test_schema.py` copies all of it into docs/model-file.md.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streampca.eigensystem import Eigensystem
from streampca.layout import Layout
from streampca.layout.labels import Grid
from streampca.layout.storage import StoredLabel, restore_labels, store_labels, stored_attrs
from streampca.manifest.manifest import Manifest
from streampca.manifest.schema import MANIFEST_RECORDS
from streampca.model_file.records import Field, Record, Schema
from streampca.models.inputs import InputSchema, TimeSettings, TrendSamples
from streampca.models.result import FitResult, Report
from streampca.models.state import StreamState
from streampca.moments import Counts, Discarded, LowRankFactor, RFactor, ScatterMatrix, SufficientStatistics
from streampca.preprocess import Design, Preprocessor, Regression, SampleMetadata, Scaling
from streampca.solvers import Problem, Stream, Window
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
        allowed to be null, and differ in name and attribute from those of other models.
    records : sequence of Record
        The records of the model's own classes, such as a subclass of `Report`.
    """

    name: str
    result_type: type[FitResult]
    fields: Sequence[Field] = ()
    records: Sequence[Record] = ()


def schema_for(formats: Sequence[ModelFormat]) -> tuple[Schema, list[Field]]:
    """Return the records and the root's fields of a file that holds any one of these models."""
    own_records = [record for model in formats for record in model.records]
    own_fields = [field for model in formats for field in model.fields]
    return Schema([*SCHEMA.by_name.values(), *own_records]), [*_ROOT, *own_fields]


# fmt: off
_ROOT = [
    Field("estimator", str, "The name of the public class."),
    Field("options", dict[str, Any], "Its options. An array of weights is flat, over all P features."),
    Field("result", FitResult, "All that scoring needs."),
    Field("state", StreamState | None, "What updates go on from."),
]

REPORT_FIELDS = [
    Field("solver", str, "The method that gave the result."),
    Field("precision", str, "The dtype of its large products."),
    Field("passes", int, "How many times the data was read."),
    Field("masked_features", int, "Features left out."),
    Field("skipped_samples", int, "Samples left out."),
    Field("filled_gaps", int, "Values filled with the mean."),
    Field("constant_features", int, "Features with no variance."),
    Field("swapped_modes", tuple[int, ...], "Modes that the last update moved."),
    Field("notes", dict[str, int], "The readers' counts."),
    Field("added_samples", int, "By the last update."),
    Field("revised_samples", int, "That it passed over."),
    Field("last_update", str, "What it did, in words."),
]

_RESULT = [
    Record("result", FitResult, "A fitted model, and how new data is matched to it.", [
        Field("layout", Layout, "The features.", "inputs.layout"),
        Field("time_settings", TimeSettings, "How the samples' times are read.", "inputs.time_settings"),
        Field("selected_variables", tuple[Any, ...] | None, "What to pick out of new data.",
              "inputs.variables"),
        Field("reader_options", dict[str, Any], "Those of `sp.open` that new paths take.", "inputs.reader"),
        Field("trend_samples", TrendSamples | None, "Where a trend has no times.",
              "inputs.trend_samples"),
        Field("preprocessing", Preprocessor, "From values to anomalies.", "preprocessor"),
        Field("eigensystem", Eigensystem, "Of the anomalies' covariance."),
        Field("report", Report, "How the fit went."),
        Field("missing", str, "The option, as it stood at the fit."),
        Field("whiten", bool, "The option, as it stood at the fit."),
        Field("standardize", bool | str, "The option, as it stood at the fit."),
        Field("weighting", str, 'The name of the weights; "given" for an array, and empty for none.'),
    ], parts={"inputs": InputSchema}),
    Record("layout", Layout, "Which variable and grid point each feature is.", [
        Field("variables", tuple[Grid, ...], "Flattened in C order, and set side by side.", "grids"),
        Field("coordinates", list[StoredLabel], "Those of the features.", "labels",
              store_labels, restore_labels),
        Field("sample_dims", tuple[str, ...], "The dimensions of the fitted samples."),
        Field("input_kind", str, "path, dataset, dataarray, dataframe, array or dask.", "kind"),
        Field("labelled", bool, "Whether features are matched by label, and not by position."),
    ]),
    Record("variable", Grid, "The features of one variable.", [
        Field("name", str, "As in the data."),
        Field("dims", tuple[str, ...], "Its feature dimensions."),
        Field("shape", tuple[int, ...], "Their lengths."),
        Field("attributes", dict[str, Any], "Such as its units.", "attrs", stored_attrs),
    ]),
    Record("coordinate", StoredLabel, "The exact labels along some feature dimensions.", [
        Field("name", str, "As in the data."),
        Field("dims", tuple[str, ...], "Its dimensions."),
        Field("shape", tuple[int, ...], "Their lengths."),
        Field("values", Array | list[Any] | None, "A list is flat, of [labels](#labels)."),
        Field("string_dtype", bool, "Whether that list was of NumPy's StringDType, and not of objects."),
        Field("attributes", dict[str, Any], "Such as its units.", "attrs"),
        Field("levels", tuple[str, ...], "The coordinates that make up a MultiIndex, which has no values."),
    ]),
    Record("time_settings", TimeSettings, "What the model needs to know of each sample's time.", [
        Field("climatology", str | None, 'Such as "month".'),
        Field("needed_by", str, "The option that needs times, or empty.", "purpose"),
        Field("calendar", str | None, "Empty for plain numbers; null where samples are only counted."),
        Field("time_zone", str | None, "That the climatology follows; null for each date's own.", "zone"),
        Field("units", str, "Of times that are plain numbers."),
        Field("valid_time", bool, "Whether bounds and leads are applied to the time label.", "valid"),
        Field("converted", bool, "Whether the fitted times were other than that label's values."),
        Field("position_in_bounds", float | None, "Of the fitted labels, from 0 to 1.", "position"),
        Field("step_seconds", float, "Between the fitted labels; 0 if unknown.", "step"),
        Field("lost_bounds", bool, "Whether they may have been either end of lost bounds.", "unbounded"),
    ]),
    Record("trend_samples", TrendSamples, "The samples to whose positions a trend was fitted.", [
        Field("n_samples", int, "How many there were.", "count"),
        Field("source_digest", str, "Of the names of their files or arrays, or empty.", "origin"),
        Field("rows", tuple[int, ...], "The positions of a few."),
        Field("digests", tuple[str, ...], "Of the values of each of those."),
    ]),
    Record("preprocessing", Preprocessor, "`(value - shift - regressors @ coefficients) * multiplier`.", [
        Field("unmasked_features", Array, "(p,) ascending positions among the P features.", "columns"),
        Field("design", Design, "The q regressors."),
        Field("shift", Array, "(p,) near the mean, so that a large one costs no digits.", "origin"),
        Field("coefficients", Array, "(q, p) of mean, climatology and trend."),
        Field("mean", Array, "(p,)"),
        Field("scale", Array, "(p,) what `standardize` divides by."),
        Field("multiplier", Array, "(p,) weight over scale; 0 for a standardised constant."),
        Field("groups_seen", Array, "For each group of the climatology, whether it had a sample."),
        Field("feature_weights", Array | None, "(p,) only where a multiplier was zeroed.", "weights"),
    ]),
    Record("design", Design, "The regressors: a constant, groups, and powers of scaled time.", [
        Field("intercept", bool, "Whether the mean is removed.", "center"),
        Field("n_groups", int, "Of the climatology."),
        Field("trend_degree", int, "0 for no trend.", "degree"),
        Field("time_origin", float, "Subtracted from times.", "origin"),
        Field("time_scale", float, "What times are then divided by.", "unit"),
    ]),
    Record("eigensystem", Eigensystem, "The eigenvalues and eigenvectors of a covariance.", [
        Field("eigenvalues", Array, "(m,) all that are known, descending.", "values"),
        Field("relative_errors", Array, "(m,) an upper estimate for each.", "errors"),
        Field("eigenvectors", Array, "(k, p) one a row.", "vectors"),
        Field("feature_variance", Array, "(p,) after scaling and weighting."),
        Field("n_samples", float, "Their number, or the sum of their weights."),
        Field("n_effective", float, "As many equally weighted samples would be as informative."),
        Field("n_regressors", int, "The degrees of freedom spent on preprocessing."),
        Field("ddof", float, "Variances were divided by `n_samples - ddof`."),
        Field("remaining_sum", float, "Of the eigenvalues that are not known.", "tail_sum"),
        Field("remaining_squares", float, "An estimate of the sum of their squares.", "tail_squares"),
        Field("standardized", bool, "Whether each varying feature has unit variance."),
    ]),
    Record("report", Report, "How a fit went.", REPORT_FIELDS),
]

_STATE = [
    Record("state", StreamState, "What updates go on from.", [
        Field("accumulator", Stream | Window, "The statistics of the samples.", "stream"),
        Field("manifest", Manifest, "Which samples those are."),
        Field("fixed_options", dict[str, Any], "The options that shaped them, and cannot change.", "fixed"),
        Field("notes", dict[str, int], "The readers' counts, summed over all batches."),
        Field("n_recounted", int, "Of the samples offered, those offered again or as padding.", "recounted"),
        Field("weighted", bool, "Whether `sample_weight` was ever given."),
        Field("revisions", list[str], "The checksums, cut short, of the files that it descends from."),
    ], transient=("paths", "inputs", "result_type", "result", "options", "known_weights", "batch_schema",
                  "oriented_by", "warned")),
    Record("stream", Stream, "The state of a model that keeps, or gradually forgets, every sample.", [
        Field("settings", Problem, "The options, resolved.", "problem"),
        Field("half_life", float | None, "In samples, or in time."),
        Field("timed", bool, "Whether that is in time."),
        Field("statistics", SufficientStatistics | None, "Of the samples so far."),
        Field("n_offered", int, "The samples given, empty ones included.", "offered"),
        Field("latest", float | None, "The time or position at which weights are undecayed.", "now"),
        Field("unmasked_features", Array | None, "(p,)", "columns"),
    ], transient=("buffer", "buffered")),
    Record("window", Window, "The state of a model of the latest samples. It holds them.", [
        Field("settings", Problem, "The options, resolved.", "problem"),
        Field("length", float, "In samples, or in time."),
        Field("timed", bool, "Whether that is in time."),
        Field("n_offered", int, "The samples given, empty ones included.", "offered"),
        Field("latest", float | None, "The time or position at which the window ends.", "now"),
        Field("unmasked_features", Array | None, "(p,)", "columns"),
        Field("blocks", list[tuple[Array, SampleMetadata, Array]],
              "Rows (n, P), details and times.", "pieces"),
        Field("n_rows", int, "In all the blocks.", "held"),
    ], transient=("held_after_trim",)),
    Record("sample_details", SampleMetadata, "What is known of n samples besides their values.", [
        Field("groups", Array | None, "(n,) of the climatology."),
        Field("times", Array | None, "(n,)"),
        Field("weights", Array | None, "(n,) with any decay."),
        Field("decay", Array | None, "(n,) from forgetting."),
    ]),
    Record("settings", Problem, "The options of a fit, resolved against the data.", [
        Field("n_components", int | float | str | None, "A count, a fraction or a rule."),
        Field("design", Design, "The regressors."),
        Field("standardize", bool | str, "The option.", "scaling.standardize"),
        Field("feature_weights", Array | None, "(P,) multipliers of the anomalies.", "scaling.weights"),
        Field("variable_ends", Array, "The feature after each variable's last.", "scaling.ends"),
        Field("variable_epsilons", Array, "The precision that each was stored in.", "scaling.epsilons"),
        Field("missing", str, "The option."),
        Field("ddof", float, "The option."),
        Field("solver", str, "The option."),
        Field("tol", float, "The option."),
        Field("seed", int, "Of the randomized solver."),
    ], parts={"scaling": Scaling}),
    Record("sufficient_statistics", SufficientStatistics,
           "A regression on the design, and its residuals' scatter.", [
        Field("unmasked_features", Array, "(p,)", "columns"),
        Field("n_samples", int, "With values.", "counts.rows"),
        Field("sum_of_weights", float, "Theirs.", "counts.weight"),
        Field("sum_of_decayed_weights", float, "Of weight times decay.", "counts.decayed"),
        Field("shift", Array, "(p,) subtracted from the values.", "regression.origin"),
        Field("design_factor", Array, "(r, q) the regressors, in an orthonormal basis.", "regression.design"),
        Field("projected_data", Array, "(r, p) the shifted values, in that basis.", "regression.data"),
        Field("trend_design", Design | None, "The regressors, if they have a trend.", "regression.centred"),
        Field("residual_squares", Array, "(p,) each feature's exact sum.", "squares"),
        Field("scatter", ScatterMatrix | RFactor | LowRankFactor, "The residuals' cross-product.",
              "residuals"),
    ], parts={"counts": Counts, "regression": Regression}, transient=("taken",)),
    Record("scatter_matrix", ScatterMatrix, "A cross-product, as it is.", [
        Field("lower_triangle", Array, "(p, p)", "total"),
        Field("float32_diagonal", Array, "(p,) the part from float32 rows, summed safely."),
        Field("float32_error", Array, "(p,) that part as the products gave it, less the above.", "drift"),
    ], transient=("partial", "partial_rows"), flush=ScatterMatrix.flush),
    Record("r_factor", RFactor, "A cross-product, as `R.T @ R`.", [
        Field("upper_triangle", Array, "(p, p) R.", "factor"),
        Field("relative_error", float, "That Cholesky factors brought to every eigenvalue.", "rounding"),
        Field("ill_conditioned", bool, "Whether rows have needed QR.", "hard"),
        Field("absolute_error", Array | float, "Each feature's, from a scatter matrix before it.", "floor"),
    ]),
    Record("low_rank_factor", LowRankFactor, "A cross-product, as `F.T @ F` and a discarded part.", [
        Field("blocks", list[Array], "The rows of F: singular values times right singular vectors.", "parts"),
        Field("discarded", Discarded | None, "Null where nothing was."),
        Field("rounding", float, "Of any eigenvalue, over its geometric mean with the largest."),
    ]),
    Record("discarded_part", Discarded, "A positive semidefinite part of a cross-product.", [
        Field("multiplier", Array, "(p,) under which it is measured."),
        Field("norm", float, "A bound on its largest eigenvalue."),
        Field("sum", float, "Of its eigenvalues.", "total"),
        Field("squares", float, "An estimate of the sum of their squares."),
        Field("sketch", Array | None, "(32, p) Gaussian rows whose covariance is at least it, over `norm`."),
    ]),
]

# fmt: on

# The records that all models share.
SCHEMA = Schema([*_RESULT, *_STATE, *MANIFEST_RECORDS])
