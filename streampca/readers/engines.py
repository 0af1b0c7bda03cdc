"""Files that an installed xarray engine opens, where streampca has no reader of its own."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import xarray as xr

from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.formats import engine_for
from streampca.readers.lazy import LazyArray, Region, as_lazy
from streampca.readers.variables import DictGroup, Group, StoredVariable
from streampca.typing import Array

_LOCK = threading.RLock()  # nothing says that an engine is safe in threads
_LINKS = ("coordinates", "bounds", "grid_mapping", "cell_measures")


class LibraryVariable(StoredVariable):
    """A variable that another library has described. `array` holds its values, read or unread."""

    def __init__(
        self,
        what: str,
        dims: tuple[str, ...],
        array: Array | LazyArray,
        attrs: Mapping[str, Any],
        chunks: tuple[int, ...] | None = None,
    ) -> None:
        self.what, self.dims, self.array, self.attrs, self.chunks = what, dims, array, attrs, chunks
        self.shape, self.dtype = array.shape, array.dtype

    def raw(self) -> LazyArray:
        return as_lazy(self.array)

    def load(self) -> Array:
        return np.asarray(self.array)


def as_group(dataset: xr.Dataset, file: File, arrays: Mapping[Any, LazyArray]) -> DictGroup:
    """Describe an open dataset. `arrays` read its data variables, and its coordinates are loaded."""
    variables = {}
    for name, variable in dataset.variables.items():
        attrs = {key: variable.encoding[key] for key in _LINKS if key in variable.encoding} | variable.attrs
        if name in arrays:
            labels = [str(label) for label in dataset[name].coords if label not in variable.dims]
            attrs["coordinates"] = " ".join([attrs.get("coordinates", ""), *labels])
        stored = variable.encoding.get("preferred_chunks", {})
        chunks = tuple(int(np.max(stored.get(dim, 1))) for dim in variable.dims) if stored else None
        array = arrays.get(name) or variable.values
        what, dims = f"{name!r} in {file.name}", tuple(map(str, variable.dims))
        variables[str(name)] = LibraryVariable(what, dims, array, attrs, chunks)
    return DictGroup(variables, dataset.attrs)


@contextmanager
def _open(file: File, options: Mapping[str, Any]) -> Iterator[xr.Dataset]:
    file.check_unchanged()
    with _LOCK, xr.open_dataset(file.path, decode_cf=False, cache=False, **options) as dataset:
        yield dataset


class _EngineArray(LazyArray):
    """A variable whose file is opened anew for each read, so that any process can read it."""

    def __init__(self, file: File, options: Mapping[str, Any], name: Any, variable: xr.Variable) -> None:
        self.file, self.options, self.name = file, options, name
        self.shape, self.dtype = variable.shape, variable.dtype.newbyteorder("=")

    def read_into(self, region: Region, out: Array) -> None:
        with wrap_io_errors(self.file.name), _open(self.file, self.options) as dataset:
            out[...] = dataset.variables[self.name][region].values


@contextmanager
def open_with_engine(file: File, group: str | None) -> Iterator[Group]:
    """Open a file with the engine that claims it."""
    options = {"engine": engine_for(file.path)} | ({"group": group} if group else {})
    with _open(file, options) as dataset:
        arrays = {
            name: _EngineArray(file, options, name, data.variable)
            for name, data in dataset.data_vars.items()
            if data.ndim
        }
        variables = as_group(dataset, file, arrays)
    yield variables
