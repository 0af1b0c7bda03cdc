"""The files and stores that another library's lazy array may read.

No library keeps a public list of them. But whatever reads a file later must hold its name or its handle, and
gives that to pickle. What is found so serves only to refuse: values are always read through the array itself.
"""

from __future__ import annotations

import io
import mmap
import operator
import os
import sys
from _thread import LockType, RLock
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.locations import is_url, local_path, redact
from streampca.netcdf_lock import netcdf_lock
from streampca.readers.lazy import LazyArray
from streampca.readers.locating import is_store
from streampca.readers.storage import File, describe
from streampca.readers.unwritten import FillValue

_LONGEST_PATH = 4096
_MOST_FOLDERS = 16
_OPERATORS = frozenset(
    id(getattr(operator, name))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs")
)


def is_a(data: Any, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: no instance exists before its library is loaded."""
    return isinstance(data, _loaded(module, name))


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def is_mapped(array: Any) -> bool:
    """Whether an array's memory is that of a file."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
    return isinstance(array, mmap.mmap)


@dataclass(eq=False)
class Origins:
    """What was found behind a lazy array.

    Attributes:
        words: every piece of text, such as paths and the names of variables.
        files: local files and stores, and files that fsspec has open.
        zarr_arrays: arrays that zarr has open.
        hdf5_arrays: datasets that h5py has open.
        own_arrays: arrays that streampca reads.
        guarded: the stored arrays whose unwritten parts have been dealt with already.
        arithmetic: whether an operator or a NumPy ufunc is applied, whatever an encoding may claim.
        complete: whether everything behind the array could be looked at.
    """

    words: dict[str, None] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)
    zarr_arrays: dict[int, Any] = field(default_factory=dict)
    hdf5_arrays: dict[int, Any] = field(default_factory=dict)
    own_arrays: dict[int, LazyArray] = field(default_factory=dict)
    guarded: set[str] = field(default_factory=set)
    arithmetic: bool = False
    complete: bool = True

    @property
    def paths(self) -> list[str]:
        """Nothing is asked of a URL that is only mentioned."""
        urls = (redact(word) for word in self.words if is_url(word))
        own = (each.name for top in self.own_arrays.values() for array in top.walk() for each in array.inputs)
        return list(dict.fromkeys([*self.files, *urls, *own]))

    def note(self, value: Any) -> bool:
        """Take what `value` tells, and say whether that is all that it has to tell."""
        if isinstance(value, str):
            if len(value) < _LONGEST_PATH:
                self.words[value] = None
        elif isinstance(value, os.PathLike):
            self.note(os.fsdecode(value))
        elif isinstance(value, np.ndarray):
            self.note(getattr(value, "filename", None))
            if value.dtype.kind in "OU" and value.size <= _LONGEST_PATH:
                self.walk(value.tolist())
        elif isinstance(value, np.ufunc) or id(value) in _OPERATORS:
            self.arithmetic = True
        elif isinstance(value, FillValue):
            self.guarded.add(value.what)
        elif isinstance(value, LazyArray):
            self.own_arrays[id(value)] = value
        elif is_a(value, "zarr", "Array") or is_a(value, "zarr", "AsyncArray"):
            self.zarr_arrays[id(value)] = value
            self.walk(value.store)
        elif is_a(value, "zarr.storage", "FsspecStore"):
            self.note(value.fs.unstrip_protocol(value.path))
        elif not isinstance(value, LockType | RLock) and not is_a(value, "zarr.storage", "MemoryStore"):
            return self._note_handle(value)
        return True

    def _note_handle(self, value: Any) -> bool:
        # Unsaved changes are flushed now, or they would pass for a change during the fit.
        if is_a(value, "h5py", "HLObject"):
            from streampca.readers.hdf5 import other_files

            value.file.flush()
            self.note(value.file.filename)
            if is_a(value, "h5py", "Dataset"):
                self.hdf5_arrays[id(value)] = value
                self.walk(other_files(value))
        elif is_a(value, "netCDF4", "Variable"):
            self.note(value.group())
        elif is_a(value, "netCDF4", "Dataset"):
            with netcdf_lock():
                value.sync()
                self.note(value.filepath())
        elif isinstance(value, io.IOBase) or is_a(value, "fsspec.core", "OpenFile"):
            self.note(getattr(value, "name", None))
            if hasattr(value, "fs") and is_url(url := value.fs.unstrip_protocol(value.path)):
                self._note_remote(value.fs, value.path, redact(url))
            else:
                self.note(getattr(value, "path", None))
        else:
            return False
        return True

    def _note_remote(self, fs: Any, path: str, name: str) -> None:
        from streampca.readers.serial_fs import for_threads

        self.note(name)
        with suppress(OSError):
            self.files[name] = describe(path, for_threads(fs), name)

    def walk(self, root: Any) -> None:
        import cloudpickle

        note, silent = self.note, set(_PLAIN)

        class Walker(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> int | None:
                if type(value) in silent:
                    return None
                if note(value):
                    return 0
                # Only operators are told by more than their type, and a graph repeats few types.
                if not isinstance(value, BuiltinFunctionType) and value.__class__ is type(value):
                    silent.add(type(value))
                return None

        try:
            Walker(SimpleNamespace(write=len)).dump(root)
        except InputError:
            raise
        except Exception:  # each object refuses in its own way
            self.complete = False

    def find_files(self) -> None:
        """Look up the words on the local disk: as they are, and within any folder among them."""
        names = [word for word in self.words if word and not is_url(word)]
        folders = [path for name in names if (path := self._add_file(local_path(name)))]
        for folder, name in product(folders[:_MOST_FOLDERS], (name for name in names if "." in name)):
            self._add_file(os.path.normpath(f"{folder}/{name}"))

    def _add_file(self, path: str) -> str | None:
        """Returns the path if it is an ordinary folder."""
        try:
            file = describe(path, None, path)
        except (OSError, ValueError):
            return None
        if file.is_folder and not (os.access(path, os.R_OK | os.X_OK) and is_store(file)):
            return path
        if file.is_folder or os.path.isfile(path):
            self.files[path] = file
        return None


_PLAIN = frozenset((int, float, bool, type(None), slice, tuple, list, dict))


def origins_of(array: Any) -> Origins:
    origins = Origins()
    origins.walk(array)
    origins.find_files()
    return origins
