"""The model file: ordinary NetCDF or Zarr, readable with xarray alone."""

from __future__ import annotations

import glob
import json
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import xarray as xr

import streampca
from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.layout import Layout
from streampca.locations import redact
from streampca.models.clock import Clock
from streampca.models.fingerprint import Fingerprint
from streampca.models.fitted import Fitted, Inputs, Report
from streampca.models.kernel import KernelPCA, KernelReport
from streampca.models.keys import Keys
from streampca.models.locking import version_of
from streampca.models.model import Location, Model, StorageOptions
from streampca.models.pca import PCA
from streampca.models.probabilistic import ProbabilisticPCA
from streampca.models.record import Group, Piece, Record
from streampca.models.robust import RobustPCA, RobustReport
from streampca.models.scaling import stating
from streampca.models.sparse import SparsePCA
from streampca.packing import Packer, unpack
from streampca.preprocess import Design, Preprocessor, Regression, Samples, Scaling
from streampca.readers import read_attributes, read_stored
from streampca.solvers import Problem, Stream, Window
from streampca.solvers.probabilistic import Generative
from streampca.updaters import Counts, Covariance, Discarded, LowRank, Summary, Triangle
from streampca.updaters.kernels import Expansion, Kernel
from streampca.updaters.latent import Latent
from streampca.writers import write
from streampca.writers.target import Target

FORMAT_VERSION = 1
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")
_MODELS: dict[str, type[Model]] = {
    kind.__name__: kind for kind in (PCA, ProbabilisticPCA, SparsePCA, KernelPCA, RobustPCA)
}
# The names of these classes and of their fields are part of the format.
STORED: list[type] = [
    *(Fitted, Inputs, Report, Clock, Eigensystem, Preprocessor, Design, Scaling, Samples, Regression),
    *(Fingerprint, Generative, Latent),
    *(KernelReport, Expansion, Kernel, RobustReport),
    *(Problem, Stream, Window, Summary, Counts, Covariance, Triangle, LowRank, Discarded),
    *(Record, Piece, Group, Keys),
]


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
            problem = getattr(getattr(model, "_stream", None), "problem", None)
            options[name] = (
                model._fitted.spread(pre.multiplier * pre.scale)
                if problem is None
                else problem.scaling.weights
            )
        elif hasattr(value, "tolist"):
            options[name] = value.tolist()
    return options


def _is_model(attrs: Mapping[Any, Any]) -> bool:
    return "streampca_model" in attrs


def check_model_path(path: Location, storage_options: StorageOptions) -> None:
    target = Target.of(path, storage_options)
    if target.shown.lower().endswith(_TABLE_SUFFIXES):
        raise InputError(f"{target.shown} names a table: end a model in .nc or .zarr")
    if not target.exists() or target.is_empty_file():
        return
    try:
        replaceable = _is_model(read_attributes(path, storage_options))
    except InputError:
        replaceable = False
    if not replaceable:
        raise InputError(
            f"{redact(path)} exists and is not a streampca model, so it is not replaced: choose another path"
        )


def save(model: Model, path: Location, state: bool, storage_options: StorageOptions) -> None:
    fitted = model._fitted
    layout, vectors = fitted.layout, fitted.eigensystem.vectors
    check_model_path(path, storage_options)
    dataset = layout.to_dataset()
    spectrum = model.spectrum()
    dataset = dataset.assign(spectrum.data_vars)
    outside: dict[str, Any] = {"layout": layout}
    if hasattr(model, "components_"):
        components = model.components_
        stored = layout.store("components", components, "mode")
        dataset = dataset.assign(
            {key: stating(each, model._scaling("components")) for key, each in stored.items()}
        )
        if type(model).components_ is Model.components_ and len(vectors):
            outside["vectors"] = vectors
    contents = {"_result": fitted, **model._contents(state)}
    packer = Packer(outside)
    description = {
        "options": packer.pack(_options(model), "streampca_options"),
        "contents": {name: packer.pack(value, f"streampca{name}") for name, value in contents.items()},
        "columns": packer.pack(fitted.preprocessor.columns, "streampca_columns"),
    }
    arrays = {
        name: ([f"{name}_axis{axis}" for axis in range(array.ndim)], array)
        for name, array in packer.arrays.items()
    }
    dataset = dataset.assign(arrays).assign_attrs(
        format_version=FORMAT_VERSION,
        streampca_version=streampca.__version__,
        streampca_model=type(model).__name__,
        streampca_contents=json.dumps(description),
    )
    write(dataset, path, overwrite=True, storage_options=storage_options, default_format="netcdf")


def load(path: Location, *, storage_options: StorageOptions = None) -> Any:
    """A model that `save` wrote. The file holds only numbers and text: loading it runs no code from it."""
    if not _is_model(header := read_attributes(path, storage_options)):
        raise InputError(
            f"{redact(path)} is not a streampca model: give a file written by `save` or `streampca fit`"
        )
    if header.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{redact(path)} has format_version {header.get('format_version')}: upgrade streampca to read it"
        )
    dataset = read_stored(path, storage_options)
    try:
        model = _rebuild(dataset)
    except (KeyError, TypeError, IndexError, AttributeError, json.JSONDecodeError) as error:
        raise InputError(
            f"the model file {redact(path)} is damaged ({error!r}): save it again, or restore a copy"
        ) from error
    if getattr(model, "_stream", None) is not None and not glob.has_magic(str(path)):
        vars(model)["_loaded"] = Target.of(path, storage_options).path, version_of(dataset.attrs)
    return model


def _rebuild(dataset: xr.Dataset) -> Model:
    kind = _MODELS[dataset.attrs["streampca_model"]]
    description, layout = json.loads(dataset.attrs["streampca_contents"]), Layout.from_dataset(dataset)
    outside: dict[str, Any] = {"layout": layout}

    def rebuilt(packed: Any) -> Any:
        return unpack(packed, lambda name: dataset.variables[name].values, outside, STORED)

    if any(str(name).startswith("components") for name in dataset.data_vars):
        outside["vectors"] = layout.restore(dataset, "components").take(
            rebuilt(description["columns"]), axis=1
        )
    options = rebuilt(description["options"])
    if isinstance(options.get("weights"), np.ndarray) and layout.labelled:
        options["weights"] = layout.unflatten(options["weights"], {})
    model: Model = kind(**options)
    for name, packed in description["contents"].items():
        if not hasattr(kind, name) or callable(getattr(kind, name)):
            raise KeyError(name)
        setattr(model, name, rebuilt(packed))
    if hasattr(kind, "_inputs"):
        vars(model).update(_inputs=model._fitted.inputs, _known_weights=options.get("weights"))
    return model
