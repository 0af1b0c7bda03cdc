"""Writing and reading a model file: where the tree and its arrays lie in it, and the checks against damage.

The tree is stored as JSON, the *description*. A root attribute holds the digest of the description, which
holds the checksum of every variable.

A NetCDF file also has a *trailer*: a checksum of all its bytes, after its end, where HDF5 does not look. HDF5
may crash or hang on a damaged file, so that is verified before the library sees a byte. A tool that edits or
copies the file drops the trailer, and the other checksums still apply.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
import numpy as np
import psutil
import xarray as xr
from deflate import crc32

import streampca
from streampca.engine import Executor
from streampca.engine.ordered import blocks_in_order
from streampca.errors import InputError
from streampca.layout.labels import ResultArray
from streampca.layout.storage import columns_of
from streampca.locations import redact
from streampca.model_file import version1
from streampca.model_file.records import Node, Schema, UnknownName, from_json, to_json
from streampca.netcdf_lock import netcdf_lock
from streampca.readers import locate_dataset, read_stored
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.shared_settings import keeping_warning_filters
from streampca.typing import Array, PathLike, StorageOptions
from streampca.writers import write

FORMAT_VERSION = 2
CHECKSUM = "streampca_checksum"  # the root attribute that changes whenever the contents do
GROUP = "streampca_internal"
_DESCRIPTION, _POOL = "description", "small_arrays"
_SMALL_BYTES = 1 << 20  # a variable costs milliseconds, so smaller arrays share one
_ALIGNMENT = 16
_KINDS = "biufcmMSU"  # of dtypes whose bytes are their values
_TRAILER_MARK = b"streampca crc32 "
_TRAILER_BYTES = len(_TRAILER_MARK) + 8
_READ_BYTES = 1 << 20
# So little is read quickly whatever it is, and its size need not be checked against a listing of the store.
_FEW_BYTES, _FEW_CHUNKS = 1 << 26, 1000


def _trailer_of(file: IO[bytes], size: int) -> bytes:
    """The trailer for the first `size` bytes of a file."""
    file.seek(0)
    checksum = 0
    for start in range(0, size, _READ_BYTES):
        checksum = crc32(file.read(min(_READ_BYTES, size - start)), checksum)
    return _TRAILER_MARK + b"%08x" % checksum


def _hdf5_size(file: IO[bytes]) -> int:
    """The end-of-file address in the superblock, which moved in its version 2."""
    file.seek(0)
    head = file.read(48)
    start = 40 if head[8:9] == b"\0" else 28
    return int.from_bytes(head[start : start + 8], "little")


def _append_trailer(path: Path) -> None:
    with path.open("r+b") as file:
        file.write(_trailer_of(file, path.stat().st_size))


def _check_trailer(file: IO[bytes]) -> None:
    size = max(file.seek(0, os.SEEK_END) - _TRAILER_BYTES, 0)
    file.seek(size)
    found = file.read()
    # Either sign of a trailer will do, so that a damaged one does not pass for an absent one.
    if (found.startswith(_TRAILER_MARK) or _hdf5_size(file) == size) and found != _trailer_of(file, size):
        raise ValueError("its bytes fail their checksum")


class RawFile:
    """An open NetCDF file or Zarr store, which gives its numbers undecoded, by paths such as "group/name"."""

    best_compression: int  # the greatest ratio that the format's codec can reach

    def __init__(self, file: File, root: Any, attrs: dict[str, Any]) -> None:
        self.file, self.root, self.attrs = file, root, attrs
        self._variables: dict[str, Any] = {}

    def names(self) -> list[str]:
        """The names of the variables at the root."""
        raise NotImplementedError

    def stored_size(self) -> tuple[float, float]:
        """The most bytes, and the most chunks, that the file can be holding."""
        raise NotImplementedError

    def count_chunks(self, variable: Any) -> int:
        return 1

    def lacks_chunks(self, name: str) -> bool:
        """Whether a variable of which our writer stored every chunk has lost some."""
        return False

    def variable(self, name: str) -> Any:
        if name not in self._variables:
            with wrap_io_errors(self.file.name):
                try:
                    self._variables[name] = self.root[name]
                except LookupError:
                    self._variables[name] = None
        if self._variables[name] is None:
            raise ValueError(f"it lacks the variable {name!r}")
        return self._variables[name]

    def read(self, name: str) -> Array:
        variable = self.variable(name)
        with wrap_io_errors(self.file.name):
            return np.asarray(variable[...])

    def check_size(self, names: Iterable[str]) -> None:
        """Refuse, before any is read, variables that are larger than the file or the memory could hold."""
        variables = [self.variable(name) for name in names]
        size = sum(prod(array.shape) * (np.dtype(array.dtype).itemsize or 8) for array in variables)
        chunks = sum(map(self.count_chunks, variables))
        if size <= _FEW_BYTES and chunks <= _FEW_CHUNKS:
            return
        with wrap_io_errors(self.file.name):
            stored_bytes, stored_chunks = self.stored_size()
        if size > self.best_compression * stored_bytes or chunks > stored_chunks + _FEW_CHUNKS:
            raise ValueError(f"it declares {size:,} bytes in {chunks:,} chunks, more than it can hold")
        if size > psutil.virtual_memory().total:
            raise ValueError(f"it declares {size:,} bytes, more than this machine's memory")


class _RawNetCDF(RawFile):
    best_compression = 1032  # of deflate, which `nccopy -d` may have applied

    def names(self) -> list[str]:
        return list(self.root.variables)

    def stored_size(self) -> tuple[float, float]:
        return self.file.size, np.inf


class _RawZarr(RawFile):
    best_compression = 32768  # of Zstandard

    def names(self) -> list[str]:
        with wrap_io_errors(self.file.name):
            arrays = dict(self.root.arrays())
        self._variables |= arrays
        return list(arrays)

    def stored_size(self) -> tuple[float, float]:
        if not self.file.listable:
            return np.inf, 100 * _FEW_CHUNKS
        files = (self.file.fs or fsspec.filesystem("file")).find(self.file.path, detail=True)
        sizes = [info["size"] for path, info in files.items() if not path.endswith("zarr.json")]
        return sum(sizes), len(sizes)

    def count_chunks(self, variable: Any) -> int:
        return prod(
            -(-size // max(step, 1)) for size, step in zip(variable.shape, variable.chunks, strict=True)
        )

    def lacks_chunks(self, name: str) -> bool:
        array = self.variable(name)
        # The others went through zarr's own writer, which leaves out chunks that hold only the fill value.
        ours = array.metadata.chunk_key_encoding.to_dict().get("configuration") == {"separator": "."}
        with wrap_io_errors(self.file.name):
            return bool(ours and self.file.listable and array.nchunks_initialized < array.nchunks)


def _open_zarr(file: File) -> RawFile:
    import zarr

    from streampca.readers.zarr import open_store

    consolidated = False if file.listable else None
    with wrap_io_errors(file.name):
        # Never Zarr's version 2, whose codecs include pickle.
        root = zarr.open_group(open_store(file), mode="r", zarr_format=3, use_consolidated=consolidated)
        return _RawZarr(file, root, dict(root.attrs))


def _open_netcdf(file: File, stack: ExitStack) -> RawFile:
    import netCDF4

    with wrap_io_errors(file.name):
        content = file.fs.cat_file(file.path) if file.remote else None
        handle = open(file.path, "rb") if content is None else io.BytesIO(content)  # noqa: SIM115
    with handle:
        _check_trailer(handle)
    stack.enter_context(netcdf_lock())
    with wrap_io_errors(file.name):
        # The library would take a URL for a server of its own to ask.
        root = stack.enter_context(netCDF4.Dataset("model" if file.remote else file.path, memory=content))
        root.set_auto_maskandscale(False)
        return _RawNetCDF(file, root, {name: root.getncattr(name) for name in root.ncattrs()})


@contextmanager
def _open_raw(path: PathLike, storage_options: StorageOptions) -> Iterator[RawFile]:
    file, kind = locate_dataset(path, storage_options)
    with keeping_warning_filters(), ExitStack() as stack:
        yield _open_zarr(file) if kind == "zarr" else _open_netcdf(file, stack)


class RootArray(NamedTuple):
    """An array of the tree that variables at the file's root hold already, so that it is not stored again.

    It is the single variable; or with `columns`, those columns of the variables flattened side by side.
    """

    array: Array
    variables: Sequence[str]
    columns: Array | None = None


def is_model(attrs: Mapping[Hashable, Any] | Mapping[str, Any]) -> bool:
    """Whether these are the root attributes of a model file."""
    return "streampca_model" in attrs


def _bytes_of(array: Array) -> Array:
    """An array's bytes, little-endian and in C order. They are a view if it is so already."""
    if array.dtype.kind not in _KINDS:
        raise TypeError(f"an array of {array.dtype} cannot be stored")
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


def _dtype_and_shape(array: ResultArray) -> dict[str, Any]:
    return {"dtype": np.dtype(array.dtype).newbyteorder("<").str, "shape": list(array.shape)}


def _one_thread() -> Executor:
    """The executor for lazy variables. They are made from a model's arrays, which stay in this process."""
    return replace(Executor.detect(None, False, local=True), cores=1, threads=1)


def _checksum(array: ResultArray) -> int:
    """The CRC-32 of an array's bytes. The chunks of a lazy one must be contiguous in C order."""
    if isinstance(array, np.ndarray):
        return int(crc32(_bytes_of(array)))
    checksum = 0
    for *_, slab in blocks_in_order(_one_thread(), [array], "checksum"):
        checksum = crc32(_bytes_of(slab), checksum)
    return int(checksum)


class _ArrayWriter:
    """Gives each array a place in a variable of bytes. One that occurs twice is stored once."""

    def __init__(self, root_arrays: Sequence[RootArray]) -> None:
        self.large: dict[str, Array] = {}
        self.pool = bytearray()
        self.references: dict[int, Any] = {}  # by id, as the tree keeps its arrays alive
        for array, variables, columns in root_arrays:
            selection = {} if columns is None else {"columns": self.store(columns)}
            self.references[id(array)] = {"results": list(variables), **selection}

    def store(self, array: Array) -> Any:
        if id(array) not in self.references:
            self.references[id(array)] = self._place(array)
        return self.references[id(array)]

    def _place(self, array: Array) -> dict[str, Any]:
        transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        content = _bytes_of(array.T if transposed else array)
        reference = _dtype_and_shape(array) | ({"order": "F"} if transposed else {})
        if len(content) >= _SMALL_BYTES:
            self.large[name := f"array_{len(self.large)}"] = content
            return reference | {"variable": name}
        self.pool += bytes(-len(self.pool) % _ALIGNMENT)
        reference["offset"] = len(self.pool)
        self.pool += content.data
        return reference

    def variables(self) -> dict[str, Array]:
        return {_POOL: np.frombuffer(self.pool or bytes(1), np.uint8), **self.large}


class _ArrayReader:
    """Resolves the references of `_ArrayWriter` to views of the verified variables."""

    def __init__(self, variables: Mapping[str, Array]) -> None:
        self.variables = variables
        self.known: dict[str, Array] = {}

    def fetch(self, reference: Mapping[str, Any]) -> Array:
        if (key := repr(reference)) not in self.known:
            self.known[key] = (
                self._from_root(reference) if "results" in reference else self._from_bytes(reference)
            )
        return self.known[key]

    def _from_root(self, reference: Mapping[str, Any]) -> Array:
        parts = [self.variables[name] for name in dict.fromkeys(reference["results"])]
        if "columns" not in reference:
            return parts[0]
        return columns_of(parts, self.fetch(reference["columns"]))

    def _from_bytes(self, reference: Mapping[str, Any]) -> Array:
        dtype, shape = np.dtype(reference["dtype"]), reference["shape"]
        if dtype.kind not in _KINDS or not dtype.itemsize:
            raise TypeError(f"it has an array of {dtype}")
        content = self.variables[f"{GROUP}/{reference.get('variable', _POOL)}"]
        flat = np.frombuffer(content.data, dtype, prod(shape), reference.get("offset", 0))
        return flat.reshape(shape, order=reference.get("order", "C"))


def write_tree(
    tree: Node,
    results: xr.Dataset,
    root_arrays: Sequence[RootArray],
    path: PathLike,
    storage_options: StorageOptions,
) -> None:
    """Write a model file, in place of whatever is there. `results` become its root."""
    arrays = _ArrayWriter(root_arrays)
    document = to_json(tree, arrays.store)
    internal = arrays.variables()
    checked: dict[str, ResultArray] = {f"{GROUP}/{name}": content for name, content in internal.items()}
    for name in (*results.data_vars, *(name for shared in root_arrays for name in shared.variables)):
        variable = results.variables[name]
        checked[str(name)] = variable.values if variable.chunks is None else variable.data
    checksums = {
        name: _dtype_and_shape(array) | {"crc32": _checksum(array)} for name, array in checked.items()
    }
    text = json.dumps({"variables": checksums, "model": document}, separators=(",", ":")).encode()
    internal = {_DESCRIPTION: np.frombuffer(text, np.uint8), **internal}
    attrs = {
        "format_version": FORMAT_VERSION,
        "streampca_version": streampca.__version__,
        "streampca_model": tree.fields["estimator"],
        CHECKSUM: hashlib.sha256(text).hexdigest(),
    }
    write(
        results.assign_attrs(attrs),
        path,
        overwrite=True,
        storage_options=storage_options,
        default_format="netcdf",
        groups={GROUP: {name: xr.Variable(f"{name}_byte", content) for name, content in internal.items()}},
        finish=_append_trailer,
        executor=_one_thread(),
    )


def _read_verified(file: RawFile) -> Any:
    """Read the tree of a format-2 file, and verify every checksum."""
    file.check_size([name := f"{GROUP}/{_DESCRIPTION}"])
    text = file.read(name).tobytes()
    if hashlib.sha256(text).hexdigest() != file.attrs.get(CHECKSUM):
        raise ValueError("its description fails its checksum")
    description = json.loads(text)
    file.check_size(description["variables"])
    variables = {}
    for name, expected in description["variables"].items():
        values = variables[name] = file.read(name)
        if _dtype_and_shape(values) | {"crc32": _checksum(values)} != expected:
            raise ValueError(f"the variable {name!r} fails its checksum")
    return from_json(description["model"], _ArrayReader(variables).fetch)


def _read_once(
    path: PathLike, storage_options: StorageOptions, schema: Schema
) -> tuple[Node, dict[str, Any]]:
    with _open_raw(path, storage_options) as file:
        if not is_model(file.attrs):
            raise InputError(
                f"{redact(path)} is not a streampca model: give a file written by `save` or `streampca fit`"
            )
        version = file.attrs.get("format_version")
        if not isinstance(version, int | np.integer) or version < 1:
            raise ValueError("its format_version is not a version")
        if version > FORMAT_VERSION:
            raise InputError(f"{redact(path)} has format_version {version}: upgrade streampca to read it")
        if version == FORMAT_VERSION:
            return _read_verified(file), file.attrs
        # Version 1 has no checksums, but it shows if a file is oversized, or if a store has lost a chunk.
        file.check_size(names := file.names())
        for name in names:
            if file.lacks_chunks(name):
                raise ValueError(f"the variable {name!r} has lost a chunk")
    dataset = read_stored(path, storage_options)
    return version1.migrate(dataset, schema), dict(dataset.attrs)


def read_tree(path: PathLike, storage_options: StorageOptions, schema: Schema) -> tuple[Node, dict[str, Any]]:
    """Read a model file of any version, and return its tree as format 2 has it, and its root attributes.

    Call it within `reporting_damage`.
    """
    # A model that another process replaces while it is read looks damaged, but only once.
    with suppress(ValueError, LookupError):
        return _read_once(path, storage_options, schema)
    return _read_once(path, storage_options, schema)


@contextmanager
def reporting_damage(path: PathLike) -> Iterator[None]:
    """Turn any error in decoding a model file into an InputError that names it."""
    try:
        yield
    except InputError:
        raise
    except UnknownName as error:
        raise InputError(
            f"{redact(path)} holds {error}, which this version does not know: upgrade streampca"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        reason = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise InputError(
            f"the model file {redact(path)} is damaged ({reason[:200]}): restore a copy, or fit it again"
        ) from error
