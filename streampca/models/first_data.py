"""Opening the data that defines a model's features."""

from __future__ import annotations

from typing import Any

import numpy as np

from streampca.layout import Layout
from streampca.layout.measures import find_weights
from streampca.layout.selection import Selection
from streampca.models.inputs import InputSchema, TrendSamples
from streampca.models.options import ModelOptions, resolve
from streampca.readers import Source, read
from streampca.readers.keys import check_no_keys, key_columns
from streampca.readers.source import as_names
from streampca.solvers import Problem
from streampca.typing import DataLike, StorageOptions


def open_first_data(
    options: ModelOptions,
    data: DataLike,
    storage_options: StorageOptions,
    *,
    streaming: bool = False,
    **reader: Any,
) -> tuple[Source, InputSchema, Problem]:
    """Open the data that defines a model's features, and resolve the options against it.

    `streaming` says that more data follows, so this may have none of the times that are selected.
    """
    variables, dim = options["variables"], options["dim"]
    labels = as_names(options.get("labels"), "labels")
    source = read(data, variables, dim=dim, labels=labels, storage_options=storage_options, **reader)
    keys = key_columns(source) if variables is None and "labels" in options else []
    if (selection := Selection.of(options)) is not None:
        source, selection = selection.first(source, growing=reader.get("growing", False), streaming=streaming)
    layout = Layout.of(source)
    if keys and (analysed := layout.feature_names()) is not None:
        check_no_keys([key for key in keys if key in analysed], labels or ())
    weights = find_weights(options.get("weights"), storage_options)
    problem, time_settings = resolve({**options, "weights": weights}, source, layout, storage_options)
    names = layout.variables if source.kind in ("path", "dataset") else None
    if layout.feature_dims == ("feature",) and source.kind in ("path", "dataframe"):
        names = None if variables is None else tuple(np.atleast_1d(variables).tolist())
    reader = dict(source.options)
    if layout.labelled and dim is not None:
        reader["dim"] = source.sample_dims
    if labels or source.carried:  # `open` may have been given some
        reader["labels"] = tuple(dict.fromkeys((*(labels or ()), *source.carried)))
    trend_by_position = problem.design.degree and time_settings.calendar is None
    trend_samples = TrendSamples.of(source) if trend_by_position else None
    inputs = InputSchema(layout, time_settings, names, reader, trend_samples, selection)
    return time_settings.read(source), inputs, problem
