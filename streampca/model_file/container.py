"""Format 2: where the tree and its arrays lie in the file, and their checksums.

A root attribute holds the digest of the description, which holds the checksum of every variable.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from deflate import crc32

import streampca
from streampca.errors import InputError
from streampca.layout.storage import columns_of
from streampca.locations import Location, Options, redact
from streampca.model_file import version1
from streampca.model_file.backends import Backend, opened
from streampca.model_file.records import Schema, UnknownName
from streampca.model_file.seal import append_seal
from streampca.model_file.tree import Node, from_json, to_json
from streampca.readers import read_stored
from streampca.typing import Array
from streampca.writers import write

FORMAT_VERSION = 2
CHECKSUM = "streampca_checksum"  # the root attribute that changes whenever the contents do
GROUP = "streampca_internal"
_DESCRIPTION, _POOL = "description", "small_arrays"
_SMALL_BYTES = 1 << 20  # a variable costs milliseconds, so smaller arrays share one
_ALIGNMENT = 16
_KINDS = "biufcmMSU"  # of dtypes whose bytes are their values


class Shown(NamedTuple):
    """An array of the tree that variables at the root hold already, and that is not stored again.

    It is the one variable; or with `columns`, those columns of the variables, flattened side by side.
    """

    array: Array
    variables: Sequence[str]
    columns: Array | None = None


def is_model(attrs: Mapping[Any, Any]) -> bool:
    return "streampca_model" in attrs


def _bytes_of(array: Array) -> Array:
    """Little-endian and in C order; a view where the array is so already."""
    if array.dtype.kind not in _KINDS:
        raise TypeError(f"an array of {array.dtype} cannot be stored")
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


def _form(array: Any) -> dict[str, Any]:
    return {"dtype": np.dtype(array.dtype).newbyteorder("<").str, "shape": list(array.shape)}


def _checksum(array: Array) -> int:
    return int(crc32(_bytes_of(array)))


class _ArrayWriter:
    """Gives each array a place in a variable of bytes. One that occurs twice is stored once."""

    def __init__(self, shown: Sequence[Shown]) -> None:
        self.large: dict[str, Array] = {}
        self.pool = bytearray()
        self.references: dict[int, Any] = {}  # by id, as the tree keeps its arrays alive
        for array, variables, columns in shown:
            selection = {} if columns is None else {"columns": self.store(columns)}
            self.references[id(array)] = {"results": list(variables), **selection}

    def store(self, array: Array) -> Any:
        if id(array) not in self.references:
            self.references[id(array)] = self._place(array)
        return self.references[id(array)]

    def _place(self, array: Array) -> dict[str, Any]:
        transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        content = _bytes_of(array.T if transposed else array)
        reference = _form(array) | ({"order": "F"} if transposed else {})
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
    """The arrays that references name, as views of the verified variables."""

    def __init__(self, variables: Mapping[str, Array]) -> None:
        self.variables = variables
        self.known: dict[str, Array] = {}

    def fetch(self, reference: Mapping[str, Any]) -> Array:
        if (key := repr(reference)) not in self.known:
            self.known[key] = self._shown(reference) if "results" in reference else self._placed(reference)
        return self.known[key]

    def _shown(self, reference: Mapping[str, Any]) -> Array:
        parts = [self.variables[name] for name in dict.fromkeys(reference["results"])]
        if "columns" not in reference:
            return parts[0]
        return columns_of(parts, self.fetch(reference["columns"]))

    def _placed(self, reference: Mapping[str, Any]) -> Array:
        dtype, shape = np.dtype(reference["dtype"]), reference["shape"]
        if dtype.kind not in _KINDS or not dtype.itemsize:
            raise TypeError(f"it has an array of {dtype}")
        content = self.variables[f"{GROUP}/{reference.get('variable', _POOL)}"]
        flat = np.frombuffer(content.data, dtype, prod(shape), reference.get("offset", 0))
        return flat.reshape(shape, order=reference.get("order", "C"))


def write_tree(
    tree: Node, results: xr.Dataset, shown: Sequence[Shown], path: Location, storage_options: Options
) -> None:
    """Write a model file, in place of whatever is there. `results` become its root."""
    arrays = _ArrayWriter(shown)
    document = to_json(tree, arrays.store)
    internal = arrays.variables()
    checked = {f"{GROUP}/{name}": content for name, content in internal.items()}
    for name in (*results.data_vars, *(name for each in shown for name in each.variables)):
        checked[str(name)] = results.variables[name].values
    checksums = {name: _form(array) | {"crc32": _checksum(array)} for name, array in checked.items()}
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
        groups={GROUP: {name: xr.Variable(f"{name}_byte", each) for name, each in internal.items()}},
        finish=append_seal,
    )


def _read_verified(file: Backend) -> Any:
    file.check_size([name := f"{GROUP}/{_DESCRIPTION}"])
    text = file.read(name).tobytes()
    if hashlib.sha256(text).hexdigest() != file.attrs.get(CHECKSUM):
        raise ValueError("its description fails its checksum")
    description = json.loads(text)
    file.check_size(description["variables"])
    variables = {}
    for name, expected in description["variables"].items():
        values = variables[name] = file.read(name)
        if _form(values) | {"crc32": _checksum(values)} != expected:
            raise ValueError(f"the variable {name!r} fails its checksum")
    return from_json(description["model"], _ArrayReader(variables).fetch)


def _read_once(path: Location, storage_options: Options, schema: Schema) -> tuple[Node, dict[str, Any]]:
    with opened(path, storage_options) as file:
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
        version1.check_whole(file)
    dataset = read_stored(path, storage_options)
    return version1.migrate(dataset, schema), dict(dataset.attrs)


def read_tree(path: Location, storage_options: Options, schema: Schema) -> tuple[Node, dict[str, Any]]:
    """The tree of a model file of any version, as format 2 has it, and the root's attributes.

    Call it within `reporting_damage`.
    """
    # A model that another process replaces while it is read looks damaged, but only once.
    with suppress(ValueError, LookupError):
        return _read_once(path, storage_options, schema)
    return _read_once(path, storage_options, schema)


@contextmanager
def reporting_damage(path: Location) -> Iterator[None]:
    """Turn what goes wrong in making sense of a file into an InputError that names it."""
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
