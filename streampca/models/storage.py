"""Turning a model into the contents of a model file, and back."""

from __future__ import annotations

import glob
from collections.abc import Hashable
from datetime import timedelta
from typing import Any, cast

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.locations import redact
from streampca.model_file.container import Shown, is_model, read_tree, reporting_damage, write_tree
from streampca.model_file.records import UnknownName
from streampca.model_file.tree import Node
from streampca.models.estimator import defaults
from streampca.models.locking import note_file
from streampca.models.model import Location, Model, StorageOptions
from streampca.models.scaling import stating
from streampca.models.schema import ESTIMATORS, MODEL, SCHEMA
from streampca.readers import read_attributes
from streampca.writers.target import Target

_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")


def _options(model: Model) -> dict[str, Any]:
    """The options as plain values."""
    options = model.get_params()
    for name, value in options.items():
        if isinstance(value, timedelta | np.timedelta64):
            options[name] = f"{np.timedelta64(value) / np.timedelta64(1, 's')}s"
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            options[name] = None
        elif name == "weights" and not isinstance(value, str | None):
            pre = model._fitted.preprocessor
            state = getattr(model, "_state", None)
            options[name] = (
                model._fitted.unmask(pre.multiplier * pre.scale)
                if state is None
                else state.stream.problem.scaling.weights
            )
        elif hasattr(value, "tolist"):
            options[name] = value.tolist()
    return options


def check_model_path(path: Location, storage_options: StorageOptions) -> None:
    target = Target.of(path, storage_options)
    if target.shown.lower().endswith(_TABLE_SUFFIXES):
        raise InputError(f"{target.shown} names a table: end a model in .nc or .zarr")
    if not target.exists() or target.is_empty_file():
        return
    try:
        replaceable = is_model(read_attributes(path, storage_options))
    except InputError:
        replaceable = False
    if not replaceable:
        raise InputError(
            f"{redact(path)} exists and is not a streampca model, so it is not replaced: choose another path"
        )


def _estimator(model: Model) -> dict[str, Any]:
    """The estimator's name and options. A user's subclass is stored as the estimator that it extends."""
    name, kind = next(pair for base in type(model).__mro__ for pair in ESTIMATORS.items() if pair[1] is base)
    known = defaults(cast(Hashable, kind))
    return {
        "estimator": name,
        "options": {key: value for key, value in _options(model).items() if key in known},
    }


def _results(model: Model) -> tuple[xr.Dataset, list[Shown]]:
    """What other tools see of a model, and which of the model's own arrays are among that."""
    fitted = model._fitted
    layout, vectors = fitted.layout, fitted.eigensystem.vectors
    results = layout.to_dataset().assign(model.spectrum().data_vars)
    shown = [Shown(values, [name]) for name, values in layout.unaltered_labels().items()]
    if hasattr(model, "components_"):
        components = layout.store("components", model.components_, "mode")
        scaling = model._scaling("components")
        results = results.assign({name: stating(each, scaling) for name, each in components.items()})
        if type(model).components_ is Model.components_ and len(vectors):
            shown.append(Shown(vectors, list(components), fitted.preprocessor.columns))
    return results, shown


def save(model: Model, path: Location, state: bool, storage_options: StorageOptions) -> None:
    results, shown = _results(model)
    check_model_path(path, storage_options)
    contents = _estimator(model) | {"result": model._fitted} | model._contents(state)
    tree = SCHEMA.encode_fields("model", MODEL, contents)
    write_tree(tree, results.assign_attrs(model._file_attributes(state)), shown, path, storage_options)


def load(path: Location, *, storage_options: StorageOptions = None) -> Any:
    """A model that `save` wrote. The file holds only numbers and text: loading it runs no code from it."""
    with reporting_damage(path):
        tree, attrs = read_tree(path, storage_options, SCHEMA)
        model = _rebuild(tree)
    if (state := getattr(model, "_state", None)) is not None and not glob.has_magic(str(path)):
        note_file(state, Target.of(path, storage_options), attrs)
    return model


def _rebuild(tree: Node) -> Model:
    contents = SCHEMA.decode_fields(tree, MODEL)
    options, layout = contents["options"], contents["result"].layout
    if (kind := ESTIMATORS.get(contents["estimator"])) is None:
        raise UnknownName(f"the estimator {contents['estimator']!r}")
    if isinstance(options.get("weights"), np.ndarray) and layout.labelled:
        options["weights"] = layout.unflatten(options["weights"], {})
    model = kind(**options)
    model._restore(contents)
    return model
