"""Finding the files behind another library's lazy array, so that it gets the same checks as a path.

No library publishes a list of them. But an object that will read a file must hold its name or its handle, so
pickling the array visits them. The result is used for checks: this module reads no values for a model.
"""

from __future__ import annotations

import io
import mmap
import operator
import os
from _thread import LockType, RLock
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.locations import is_url, local_path, redact
from streampca.netcdf_lock import netcdf_lock
from streampca.readers.contiguous import read_netcdf3_header
from streampca.readers.decoding import Coding, codings_in, float_type
from streampca.readers.filesystem import File, describe, is_store
from streampca.readers.lazy import LazyArray, StoredInput, as_lazy, is_dask, is_instance, map_blocks
from streampca.readers.source import Field, ReadOptions, Source
from streampca.readers.unwritten import FillCheckedArray, FillValue
from streampca.readers.variables import StoredVariable, sample_axis
from streampca.typing import Array

_LONGEST_PATH = 4096
_MOST_FOLDERS = 16
_OPERATORS = frozenset(
    id(getattr(operator, name))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs")
)
_PLAIN = frozenset((int, float, bool, type(None), slice, tuple, list, dict))
_NETCDF_CACHE = 64 << 20  # bytes of chunks that the NetCDF library may keep for each variable of a file
_TAKE_AS_IT_IS = (
    "open the store with sp.open(path, absent_chunks='missing') to leave that out, "
    "or pass sp.open(data, absent_chunks='fill') to take the values as they are"
)


def is_mapped(array: Any) -> bool:
    """Whether an array's memory is that of a file."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
    return isinstance(array, mmap.mmap)


@dataclass(eq=False)
class References:
    """What pickling a lazy array finds in it.

    Attributes
    ----------
    strings : dict
        Every short string, such as paths and the names of variables, as the keys.
    files : dict of File
        Local files and stores, and remote files that fsspec has open, by name.
    handles : dict
        Open Zarr arrays and h5py datasets, by `id`.
    own_arrays : dict of LazyArray
        Arrays that streampca reads, by `id`.
    checked : set of str
        The stored arrays that already have a check for unwritten parts.
    arithmetic : bool
        Whether an operator or a NumPy ufunc is applied, whatever an xarray encoding may suggest.
    complete : bool
        Whether the whole array could be pickled, and so was visited.
    """

    strings: dict[str, None] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)
    handles: dict[int, Any] = field(default_factory=dict)
    own_arrays: dict[int, LazyArray] = field(default_factory=dict)
    checked: set[str] = field(default_factory=set)
    arithmetic: bool = False
    complete: bool = True

    @property
    def own_inputs(self) -> list[StoredInput]:
        """The files and Zarr arrays that `own_arrays` read."""
        return [item for root in self.own_arrays.values() for array in root.walk() for item in array.inputs]

    @property
    def codings(self) -> list[Coding]:
        """The codings that `own_arrays` apply."""
        return codings_in(array for root in self.own_arrays.values() for array in root.walk())

    @property
    def paths(self) -> list[str]:
        """Every path and URL that was found. No request is sent to a URL that is only mentioned."""
        urls = (redact(text) for text in self.strings if is_url(text))
        return list(dict.fromkeys([*self.files, *urls, *(item.name for item in self.own_inputs)]))

    def visit(self, value: Any) -> bool:
        """Record one object. Returns False if its contents must be visited too."""
        if isinstance(value, str):
            if len(value) < _LONGEST_PATH:
                self.strings[value] = None
        elif isinstance(value, os.PathLike):
            self.visit(os.fsdecode(value))
        elif isinstance(value, np.ndarray):
            self.visit(getattr(value, "filename", None))
            if value.dtype.kind in "OU" and value.size <= _LONGEST_PATH:
                self.walk(value.tolist())
        elif isinstance(value, np.ufunc) or id(value) in _OPERATORS:
            self.arithmetic = True
        elif isinstance(value, FillValue):
            self.checked.add(value.what)
        elif isinstance(value, LazyArray):
            self.own_arrays[id(value)] = value
        elif is_instance(value, "zarr", "Array") or is_instance(value, "zarr", "AsyncArray"):
            self.handles[id(value)] = value
            self.walk(value.store)
        elif is_instance(value, "zarr.storage", "FsspecStore"):
            self.visit(value.fs.unstrip_protocol(value.path))
        elif not isinstance(value, LockType | RLock) and not is_instance(
            value, "zarr.storage", "MemoryStore"
        ):
            return self._visit_handle(value)
        return True

    def _visit_handle(self, value: Any) -> bool:
        # Unsaved changes are flushed now, or they would pass for a change during the fit.
        if is_instance(value, "h5py", "HLObject"):
            from streampca.readers.hdf5 import other_files

            value.file.flush()
            self.visit(value.file.filename)
            if is_instance(value, "h5py", "Dataset"):
                self.handles[id(value)] = value
                self.walk(other_files(value))
        elif is_instance(value, "netCDF4", "Variable"):
            self.visit(value.group())
        elif is_instance(value, "netCDF4", "Dataset"):
            with netcdf_lock():
                value.sync()
                self.visit(value.filepath())
        elif isinstance(value, io.IOBase) or is_instance(value, "fsspec.core", "OpenFile"):
            self.visit(getattr(value, "name", None))
            if hasattr(value, "fs") and is_url(url := value.fs.unstrip_protocol(value.path)):
                self._visit_remote(value.fs, value.path, redact(url))
            else:
                self.visit(getattr(value, "path", None))
        else:
            return False
        return True

    def _visit_remote(self, fs: Any, path: str, name: str) -> None:
        from streampca.readers.serial_filesystem import thread_safe

        self.visit(name)
        with suppress(OSError):
            self.files[name] = describe(path, thread_safe(fs), name)

    def walk(self, root: Any) -> None:
        """Visit every object that `root` refers to, by pickling it and discarding the bytes."""
        import cloudpickle

        visit, ignored_types = self.visit, set(_PLAIN)

        class Visitor(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> int | None:
                if type(value) in ignored_types:
                    return None
                if visit(value):
                    return 0
                # Except for operators, the type alone decides, and a graph repeats few types.
                if not isinstance(value, BuiltinFunctionType) and value.__class__ is type(value):
                    ignored_types.add(type(value))
                return None

        try:
            Visitor(SimpleNamespace(write=len)).dump(root)
        except InputError:
            raise
        except Exception:  # what cannot be pickled may raise anything
            self.complete = False

    def find_files(self) -> None:
        """Look up the strings on the local disk: as paths, and as names in any folder among them."""
        names = [text for text in self.strings if text and not is_url(text)]
        folders = [path for name in names if (path := self._add_file(local_path(name)))]
        for folder, name in product(folders[:_MOST_FOLDERS], (name for name in names if "." in name)):
            self._add_file(os.path.normpath(f"{folder}/{name}"))

    def _add_file(self, path: str) -> str | None:
        """Record a file or store. Returns the path if it is an ordinary folder instead."""
        try:
            file = describe(path, None, path)
        except (OSError, ValueError):
            return None
        if file.is_folder and not (os.access(path, os.R_OK | os.X_OK) and is_store(file)):
            return path
        if file.is_folder or os.path.isfile(path):
            self.files[path] = file
        return None


def find_references(array: Any) -> References:
    """Search a lazy array for the files, handles and operations in it."""
    references = References()
    references.walk(array)
    references.find_files()
    return references


def wrap_handle(handle: Any) -> StoredVariable:
    """A Zarr array or h5py dataset that the caller opened, as a variable that is read through it."""
    if is_instance(handle, "h5py", "Dataset"):
        from streampca.readers.hdf5 import H5pyVariable

        return H5pyVariable(handle)
    from streampca.readers.zarr import wrap_zarr_array

    return wrap_zarr_array(handle)


class Provenance:
    """The data files and stores behind one lazy array. Raises if one is truncated or has been replaced.

    Attributes
    ----------
    references : References
        Everything that was found in the array.
    data_files : list of File
        The files in a data format. Others, such as a log that a task appends to, may change freely.
    stores : list of StoredVariable
        The numeric Zarr arrays and h5py datasets.
    through_library : bool
        False if our own decoders read the files instead.
    """

    def __init__(self, array: Any) -> None:
        self.references: References = find_references(array)
        self.through_library = True
        self.data_files = [
            file
            for file in self.references.files.values()
            if not file.is_folder and (file.signed_format() or file.name.lower().endswith((".csv", ".tsv")))
        ]
        for file in self.data_files:
            if file.format() == "netcdf3":
                read_netcdf3_header(file)  # the library reads a truncated file without complaint
        handles = self.references.handles.values()
        self.stores = [wrap_handle(handle) for handle in handles if handle.dtype.kind in "fiub"]

    @property
    def netcdf_files(self) -> list[File]:
        return [file for file in self.data_files if file.format() in ("netcdf3", "hdf5")]

    @property
    def inputs(self) -> list[StoredInput]:
        """Everything that must not change while the array is read."""
        zarr_files = (getattr(store, "files", None) for store in self.stores)
        return [*self.data_files, *filter(None, zarr_files), *self.references.own_inputs]

    def check_unwritten(self, field: Field, options: ReadOptions, *, as_stored: bool) -> Field:
        """The field, with the `absent_chunks` option applied to the stores behind it.

        `as_stored` says that its values are the stores' own, so that their fill value can be seen in them.
        """
        field = replace(field, remote=any(map(is_url, self.references.paths)))
        choice, array = options.absent_chunks, field.array
        stores = (
            store
            for store in self.stores
            if len(store.shape) > 1 and store.what not in self.references.checked
        )
        fills = [fill for store in stores if (fill := _fill_value(store, options)) is not None]
        if not as_stored and choice != "fill":
            for fill in fills:
                _refuse_unwritten(fill, options)
            if not fills or not is_dask(array):
                return field
            return replace(
                field, array=map_blocks(array, _ComputedBlockFillCheck(fills).confirm, array.dtype)
            )
        for fill in fills:
            if choice == "missing" and fill.n_absent and fill.is_data:
                raise InputError(f"absent_chunks='missing' needs the path or URL of {fill.what}: pass that")
        if fills and is_dask(array):
            dtype = float_type(array.dtype) if choice == "missing" else array.dtype
            array = map_blocks(array, _BlockFillCheck(fills, choice).apply, dtype, choice)
        elif choice != "fill":
            for fill in fills:
                array = FillCheckedArray(as_lazy(array), fill, missing=choice == "missing", aligned=False)
        if not fills or choice is not None:
            return replace(field, array=array)
        return replace(field, array=array, unwritten=fills[-1].value, unchecked=field.array)


@dataclass(frozen=True)
class _BlockFillCheck:
    """Applies the `absent_chunks` option to Dask blocks. A graph that has one is not checked again."""

    fills: Sequence[FillValue]
    choice: str | None

    def apply(self, block: Array) -> Array:
        # Of stores with one fill value, the one with most absent chunks is the strictest.
        ranked = sorted(self.fills, key=lambda fill: fill.n_absent)
        for fill in {fill.value: fill for fill in ranked}.values() if self.choice != "fill" else ():
            block = fill.mask(block) if self.choice == "missing" else fill.refuse(block)
        return block


@dataclass(frozen=True)
class _ComputedBlockFillCheck:
    """Checks computed Dask blocks, in which the fill value may also be a result of arithmetic."""

    fills: Sequence[FillValue]

    def confirm(self, block: Array) -> Array:
        for fill in self.fills:
            if fill.unwritten(block) is not None and fill.found_unwritten:
                raise fill.error(_TAKE_AS_IT_IS)
        return block


def _fill_value(store: StoredVariable, options: ReadOptions) -> FillValue | None:
    coding = store.coding(False)
    return store.fill_value(store.values(coding), coding, sample_axis(store.dims, options))


def _refuse_unwritten(fill: FillValue, options: ReadOptions) -> None:
    """Raise if a store has absent chunks, or if its last chunk is partly unwritten.

    This looks in the store itself, for arrays in which arithmetic may have changed the fill value.
    """
    last = tuple(
        slice((n - 1) // step * step, n) for n, step in zip(fill.array.shape, fill.chunks, strict=True)
    )
    if fill.n_absent:
        if options.absent_chunks == "missing" or not fill.is_data:
            raise fill.error(_TAKE_AS_IT_IS)
    elif fill.unwritten(fill.array.read(last)) is not None:
        raise fill.error(_TAKE_AS_IT_IS)


def with_provenance(
    source: Source, provenances: Sequence[Provenance], parents: Sequence[Source] = ()
) -> Source:
    """Record on a source the files behind its arrays, and behind the `parents` that it is computed from."""
    if not provenances and not parents:
        return source
    paths, codings, inputs = list(source.paths), list(source.codings), list[StoredInput]()
    levels, n_cached = {parent.provenance for parent in parents}, 0
    for provenance in provenances:
        paths += provenance.references.paths
        codings += provenance.references.codings
        inputs += provenance.inputs
        levels.add("partial" if provenance.references.complete else "opaque")
        n_cached += bool(provenance.netcdf_files) and provenance.through_library
    for parent in parents:
        inputs += parent.external_inputs
    return replace(
        source,
        paths=tuple(dict.fromkeys(paths)),
        external_inputs=tuple(inputs),
        codings=tuple(codings),
        provenance="opaque" if "opaque" in levels else "partial" if "partial" in levels else "known",
        file_cache=_NETCDF_CACHE * n_cached,
    )
