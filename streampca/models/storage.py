"""Writing and reading model files, and keeping two writers from losing each other's samples."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.layout.climatology import checked_period
from streampca.layout.given import as_labelled, is_given
from streampca.layout.labels import ResultArray
from streampca.layout.measures import is_named
from streampca.layout.periods import checked_months
from streampca.layout.storage import OnGrid
from streampca.layout.subsetting import criteria_as_option, plain_criteria
from streampca.locations import redact
from streampca.model_file import version1
from streampca.model_file.container import CHECKSUM, RootArray, is_model, write_tree
from streampca.models.options import GIVEN, ModelOptions, executor_for
from streampca.models.result import FitResult
from streampca.models.schema import ModelFormat, schema_for
from streampca.models.state import StreamState
from streampca.readers import read_attributes
from streampca.solvers.solver import SAVING_BYTES
from streampca.typing import PathLike, StorageOptions
from streampca.writers.encoding import contiguous_shape
from streampca.writers.target import Target, holding_lock, lock_path

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")
_ORIGINS = "streampca_origins"  # a root attribute: the fits that a model descends from
_SAMPLES = "streampca_samples"  # a root attribute of an oriented model: a digest that its signs do not change
_KEPT_REVISIONS = 256
_SLABS_HELD = 6  # a writer computes a few of them ahead


def write_model(
    model_format: ModelFormat,
    options: ModelOptions,
    result: FitResult,
    state: StreamState | None,
    path: PathLike,
    storage_options: StorageOptions,
    *,
    with_state: bool,
    attributes: Mapping[str, Any],
) -> None:
    """Write a model file, with `attributes` at its root. The caller holds the state's lock."""
    target = Target.of(path, storage_options)
    with nullcontext() if state is None else _guarding_samples(state, target, path, storage_options):
        dataset, shown = _visible_results(result)
        dataset = dataset.assign_attrs(attributes)
        check_model_path(path, storage_options)
        contents = {
            "estimator": model_format.name,
            "options": (model_format.store_options or partial(plain_options, state=state))(
                options, result.unlagged
            ),
            "result": FitResult.from_result(result),
            **{field.path: getattr(result, field.path) for field in model_format.fields},
        }
        if state is not None:
            dataset = dataset.assign_attrs({_ORIGINS: " ".join(state.manifest.origins)})
            if state.keeps_signs:
                dataset = dataset.assign_attrs({_SAMPLES: _samples_digest(state)})
            if with_state:
                state.check_options(options)
                contents["state"] = replace(state, stream=state.stream.for_saving(executor_for(options)))
        schema, root = schema_for([model_format])
        write_tree(schema.encode_fields("model", root, contents), dataset, shown, path, storage_options)


def restore_model(
    model_format: ModelFormat, contents: Mapping[str, Any]
) -> tuple[dict[str, Any], FitResult | StreamState]:
    """Return the options in a decoded model file, and its state or else its result."""
    options, state = contents["options"], contents["state"]
    own_fields = {field.path: contents[field.path] for field in model_format.fields}
    result = model_format.result_type.from_result(contents["result"], **own_fields)
    options = (model_format.restore_options or restored_options)(options, result)
    if state is None:
        return options, result
    return options, replace(
        state,
        fixed={"harmonics": None, "base_period": None, "lags": None, **state.fixed},
        inputs=result.inputs,
        result_type=model_format.result_type,
        result=result,
        calibration=result.calibration,
        signs_from=result if state.keeps_signs else None,
        known_weights=options.get("weights"),
    )


def restored_options(options: dict[str, Any], result: FitResult) -> dict[str, Any]:
    """Undo `plain_options`, in place."""
    if isinstance(options.get("weights"), np.ndarray) and result.layout.labelled:
        options["weights"] = result.inputs.layout.unflatten(options["weights"], {})
    if options.get("sel") is not None:
        options["sel"] = criteria_as_option(options["sel"])
    if options.get("climatology") == GIVEN:
        options["climatology"] = _given_climatology(result.unlagged)
    return options


def _given_climatology(result: FitResult) -> xr.DataArray | xr.Dataset | None:
    """Take the climatology that a model was given out of its preprocessor."""
    preprocessor, settings = result.preprocessor, result.inputs.time_settings
    if settings.given_groups is None:  # the option was set after the fit
        return None
    means = preprocessor.mean[None].copy()
    if count := preprocessor.design.n_groups:
        means = preprocessor.origin + preprocessor.coefficients[1 : 1 + count]
        means[np.setdiff1d(np.arange(count), settings.given_groups)] = np.nan
    groups = settings.climatology, settings.member_names, settings.members
    return as_labelled(result.unmask(means), result.layout, *groups)


def plain_options(options: ModelOptions, result: FitResult, state: StreamState | None) -> dict[str, Any]:
    """Return the options as values that a file can hold. An array of weights is flattened."""
    plain = dict(options)
    for name, value in options.items():
        if isinstance(value, timedelta | np.timedelta64):
            plain[name] = f"{np.timedelta64(value) / np.timedelta64(1, 's')}s"
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            plain[name] = None
        elif name == "weights" and not is_named(value):
            if state is None:
                plain[name] = result.unmask(result.preprocessor.multiplier * result.preprocessor.scale)
            else:
                plain[name] = np.asarray(state.stream.problem.scaling.weights)
        elif name == "sel" and value is not None:
            plain[name] = plain_criteria(value)
        elif name == "months" and not isinstance(value, str | None):
            plain[name] = list(checked_months(value))
        elif name == "climatology" and is_given(value):
            plain[name] = GIVEN
        elif name == "lags" and not np.isscalar(value) and value is not None:
            plain[name] = [int(lag) for lag in value]
        elif name == "base_period":
            plain[name] = checked_period(value)
        elif hasattr(value, "tolist"):
            plain[name] = value.tolist()
    return plain


def _components_on_grids(result: FitResult) -> Iterator[ResultArray]:
    """Yield each variable's components. Large ones are lazy, so that saving does not hold them twice."""
    layout, vectors = result.layout, result.eigensystem.vectors
    for grid, features in zip(layout.grids, layout.column_slices, strict=True):
        array = OnGrid(vectors, result.preprocessor.columns, features.start, (len(vectors), *grid.shape))
        if len(vectors) * layout.n_features * vectors.itemsize <= SAVING_BYTES:
            yield array[(slice(None),) * array.ndim]
            continue
        import dask.array

        chunks = contiguous_shape(array.shape, SAVING_BYTES // _SLABS_HELD // vectors.itemsize)
        meta = np.empty((0,) * array.ndim, array.dtype)
        yield dask.array.from_array(array, chunks, name=False, fancy=False, meta=meta)


def _visible_results(result: FitResult) -> tuple[xr.Dataset, list[RootArray]]:
    """Return what other tools see of a model, and which of its own arrays need not be stored again."""
    layout = result.layout
    dataset = layout.to_dataset().assign(result.spectrum().data_vars)
    shown = [RootArray(values, [name]) for name, values in layout.unaltered_labels().items()]
    if result.has_components and result.shows_components:
        components = layout.store("components", list(_components_on_grids(result)), "mode")
        dataset = dataset.assign(
            {name: result.with_scaling(variable, "components") for name, variable in components.items()}
        )
        if result.n_modes:
            shown.append(RootArray(result.eigensystem.vectors, list(components), result.preprocessor.columns))
    return dataset, shown


def check_model_path(path: PathLike, storage_options: StorageOptions) -> None:
    """Refuse a path that names a table, or that holds anything but a model."""
    target = Target.of(path, storage_options)
    if target.display_name.lower().endswith((*TABLE_SUFFIXES, ".npy")):
        kind = "an array" if target.display_name.lower().endswith(".npy") else "a table"
        raise InputError(f"{target.display_name} names {kind}: end a model in .nc or .zarr")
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


def locked(target: Target, on_waiting: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
    """Hold the lock of a model file, which must exist."""
    # A Zarr model is briefly absent while another update swaps it, but then the lock file is there.
    if target.filesystem is None and not (target.exists() or lock_path(target).exists()):
        raise InputError(f"there is no model {target.display_name}: make it with streampca fit")
    return holding_lock(target, on_waiting)


def _revision(attrs: Mapping[Any, Any]) -> str:
    """A checksum of a model file's contents, from its root attributes."""
    return str(attrs.get(CHECKSUM) or version1.checksum(attrs))[:16]


def _samples_digest(state: StreamState) -> str:
    """A checksum of what a solved state knows of its samples, apart from its modes."""
    assert state.result is not None
    arrays = [state.result.preprocessor.mean, state.result.eigensystem.values]
    arrays += [] if state.waiting is None else [state.waiting.intervals]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def record_revision(state: StreamState, target: Target, attrs: Mapping[Any, Any]) -> None:
    """Note that the state holds all the samples of the model file that has these attributes."""
    state.revisions = [*state.revisions[1 - _KEPT_REVISIONS :], _revision(attrs)]
    state.paths = state.paths | {target.path}


def _attributes(target: Target, path: PathLike, options: StorageOptions) -> dict[Any, Any]:
    try:
        return read_attributes(path, options) if target.exists() else {}
    except InputError:  # it is no model, which `save` goes on to say
        return {}


@contextmanager
def _guarding_samples(
    state: StreamState, target: Target, path: PathLike, options: StorageOptions
) -> Iterator[None]:
    """Around saving `state`, refuse to replace a version of the same model that it does not descend from."""

    def is_related(attrs: Mapping[Any, Any]) -> bool:
        origins = str(attrs.get(_ORIGINS, "")).split()
        return is_model(attrs) and (
            target.path in state.paths or bool(set(origins) & set(state.manifest.origins))
        )

    with ExitStack() as stack:
        if (target.path in state.paths and target.exists()) or is_related(_attributes(target, path, options)):
            stack.enter_context(locked(target))
            attrs = _attributes(target, path, options)
            only_signs_differ = state.keeps_signs and attrs.get(_SAMPLES) == _samples_digest(state)
            if is_related(attrs) and _revision(attrs) not in state.revisions and not only_signs_differ:
                raise InputError(
                    f"{target.display_name} has been replaced since this model was loaded or saved, and "
                    "saving would lose what was added there: load it and update again, or save under "
                    "another name"
                )
        yield
        record_revision(state, target, read_attributes(path, options))
