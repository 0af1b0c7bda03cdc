"""The interface between the array formats and the rest: a `Group` of `StoredVariable` objects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streampca.errors import InputError
from streampca.readers import cf
from streampca.readers.decoding import Coding, DecodedArray, coding_of, plain_attrs
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.lazy import ExpandedArray, LazyArray, Region, WrappedArray
from streampca.readers.source import Field, ReadOptions, Source
from streampca.readers.sparse import SparseArray
from streampca.readers.unwritten import FillCheckedArray, FillValue
from streampca.typing import Array


def bare_dims(ndim: int) -> tuple[str, ...]:
    """Names for the axes of an array that has none."""
    if ndim <= 2:
        return ("sample", "feature")[:ndim]
    return ("sample", *(f"feature_{axis}" for axis in range(ndim - 1)))


class StoredVariable:
    """A variable as a file holds it, before decoding. It is valid only while the file is open.

    A subclass sets the attributes and implements `raw`. The other methods have defaults.

    Attributes
    ----------
    what : str
        The variable and its file, for messages.
    dims, shape, dtype, attrs
        As in xarray. The dtype is that of the stored numbers.
    chunks : tuple of int or None
        None if the values are contiguous.
    named : bool
        Whether the file names the dimensions.
    netcdf : bool
        Whether unwritten values hold NetCDF's default fill.
    """

    what: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: Mapping[str, Any]
    chunks: tuple[int, ...] | None = None
    named = True
    netcdf = False

    @property
    def may_be_short(self) -> bool:
        """Whether it may be shorter than the other variables on an unlimited dimension."""
        return False

    def raw(self) -> LazyArray:
        """The stored numbers, as an array that can be read after the file is closed."""
        raise NotImplementedError

    def load(self) -> Array:
        """All the stored values, read now. This is for labels, which may be text."""
        return self.raw()[...]

    def coding(self, valid_range: bool) -> Coding:
        return coding_of(self.dtype, self.attrs, self.what, valid_range=valid_range, netcdf=self.netcdf)

    def values(self, coding: Coding) -> LazyArray:
        """The decoded values, as an array that can be read after the file is closed."""
        return DecodedArray(self.raw(), coding)

    def fill_value(self, values: LazyArray, coding: Coding, sample_axis: int) -> FillValue | None:
        """The value of unwritten parts, if there may be any and it could be mistaken for data."""
        return None

    def version(self) -> str:
        """Text that changes when the variable is rewritten, if the file's own time does not."""
        return ""


class CellGroup(NamedTuple):
    """A group that is laid out by anndata, or else by 10x Genomics.

    Attributes
    ----------
    node : h5py.Group or zarr.Group
        The group as its library shows it.
    variable : callable
        Opens the array at a path within the group.
    """

    node: Any
    variable: Callable[[str], StoredVariable]
    is_anndata: bool = True


class Group(Mapping[str, StoredVariable]):
    """The variables of a file, or of one group in it, by name. Subclasses may open them on first use.

    Attributes
    ----------
    pixel_dims : tuple of str
        The axes of a raster, which are its sample dimensions by default.
    cells : CellGroup or None
        The group itself, if it holds single-cell data.
    """

    pixel_dims: tuple[str, ...] = ()
    cells: CellGroup | None = None

    def narrowed(self, names: Sequence[str]) -> Group:
        """A group that has these variables and their own labels. In most formats, all share their labels."""
        return self

    @property
    def attrs(self) -> Mapping[str, Any]:
        return {}

    def __len__(self) -> int:
        return sum(1 for _ in self)


class DictGroup(Group):
    """A group whose variables are all known on opening."""

    def __init__(
        self, variables: Mapping[str, StoredVariable], attrs: Mapping[str, Any] | None = None
    ) -> None:
        self.variables, self.own_attrs = variables, attrs or {}

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.own_attrs

    def __getitem__(self, name: str) -> StoredVariable:
        return self.variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)


def refuse_group(file: File, kind: str, group: str | None) -> None:
    """Refuse the option `group` for a format that has none."""
    if group and group != "/":
        raise InputError(f"{file.name} is {kind}, which has no groups: leave out group={group!r}")


class LibraryArray(WrappedArray):
    """An array that another library reads from storage. Its errors become InputErrors that name `what`."""

    def __init__(self, array: Any, what: str, *, portable: bool = True) -> None:
        super().__init__(array)
        self.what, self.portable = what, portable

    def read(self, region: Region) -> Array:
        with wrap_io_errors(self.what):
            return super().read(region)


def sample_axis(dims: Sequence[str], options: ReadOptions) -> int:
    """The likely sample axis of a variable, judged from its dimensions' names alone."""
    asked = [dim for dim in options.dims or () if dim in dims]
    dim = cf.time_dim(asked or dims, {}) or next(iter(asked), None)
    return 0 if dim is None else dims.index(dim)


def checked_values(variable: StoredVariable, options: ReadOptions) -> tuple[LazyArray, int]:
    """The decoded values under the `absent_chunks` option, and the number of chunks that are absent."""
    coding = variable.coding(options.valid_range)
    array = variable.values(coding)
    fill = variable.fill_value(array, coding, sample_axis(variable.dims, options))
    if fill is None:
        return array, 0
    if options.absent_chunks is None and fill.conflicting:
        raise fill.error()
    if options.absent_chunks != "fill":
        array = FillCheckedArray(array, fill, missing=options.absent_chunks == "missing")
    return array, fill.n_absent


def to_field(
    name: str, variable: StoredVariable, options: ReadOptions, *, all_attrs: bool = True
) -> tuple[Field, int]:
    """A stored variable as a field, and the number of its chunks that are absent.

    Without `all_attrs` only the units are kept, as reading attributes is slow.
    """
    array, n_absent = checked_values(variable, options)
    chunks = variable.chunks or (1,) * len(variable.shape)
    chunk_sizes = tuple(max(1, min(pair)) for pair in zip(chunks, variable.shape, strict=True))
    attrs = plain_attrs(variable.attrs) if all_attrs else {"units": variable.attrs.get("units")}
    return Field(name, variable.dims, array, chunk_sizes, attrs, variable.dtype.itemsize <= 2), n_absent


@dataclass(frozen=True, eq=False)
class StoredChunks:
    """The state of the chunk files of one variable in one store.

    Attributes
    ----------
    field : int
        The variable's position among the source's fields.
    fill : float
        The decoded value of whatever has not been written.
    length : int
        The number of steps in one file.
    digests : list of int
        Item `i` is a digest of the metadata, and of the sizes and times of the files that hold the first
        ``i * length`` steps.
    listed : bool
        False if the server cannot list files, so that the digests cover only the metadata.
    """

    field: int
    fill: float
    length: int
    digests: list[int]
    listed: bool


class ChunkStoreArray(LazyArray):
    """An array whose chunks are separate files, so that a rewrite shows without reading any values."""

    store_name: str

    def absent(self) -> Array:
        """For each chunk, whether it is absent."""
        raise NotImplementedError

    def stored_chunks(self, field: int, axis: int) -> StoredChunks:
        """The state of the files along `axis`, which is negative if the whole array is one step."""
        raise NotImplementedError


def _store_arrays(array: object, axis: int) -> Iterator[tuple[ChunkStoreArray, int]]:
    """The chunk stores behind an array, each with its own number for the array's `axis`."""
    if isinstance(array, ChunkStoreArray):
        yield array, axis
    elif isinstance(array, LazyArray) and not isinstance(array, SparseArray):  # whose chunks are not rows
        for child in array.children:
            yield from _store_arrays(child, axis - isinstance(array, ExpandedArray))


def stored_chunks(source: Source, dim: str) -> dict[str, list[StoredChunks]]:
    """For each Zarr store behind a source, the state of its variables' files along `dim`."""
    stores = defaultdict(list)
    for number, field in enumerate(source.fields):
        for array, axis in _store_arrays(field.array, field.dims.index(dim)):
            stores[array.store_name].append(array.stored_chunks(number, axis))
    return dict(stores)
