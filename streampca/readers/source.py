"""`Source`, which every reader returns, and `ReadOptions`, which every reader takes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from numbers import Real
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.readers.decoding import Coding, codings_in
from streampca.readers.filesystem import File
from streampca.readers.lazy import (
    LazyArray,
    StoredInput,
    is_dask,
    thread_map,
)
from streampca.readers.sparse import SparseArray
from streampca.readers.sparse_dask import SparseChunks
from streampca.typing import Array

BLANKS = r"\s+"  # as `sep`, any run of spaces and tabs
TABLE_OPTIONS = ("header", "sep", "encoding", "skip_rows", "sheet")
_MOST_LISTED = 30
_CHOICES: dict[str, tuple[Any, ...]] = {
    "duplicates": ("raise", "first", "last", "keep"),
    "valid_range": (True, False),
    "absent_chunks": (None, "fill", "missing"),
    "header": (None, True, False),
}
Kind: TypeAlias = Literal["path", "dataset", "dataarray", "dataframe", "dask", "array"]
ChunkSizes: TypeAlias = tuple[int | tuple[int, ...], ...]
Annotations: TypeAlias = Mapping[tuple[str, str], Callable[[], Array]]


class FieldArray(Protocol):
    """The values of a field: a NumPy array, a `LazyArray`, or a Dask array of NumPy blocks.

    A tuple of slices selects a NumPy array, or from a Dask array another Dask array. It is safe in threads.
    Values are decoded, real and in native byte order, with NaN where they are missing.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, key: Any, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class Field:
    """One variable of a source.

    Attributes
    ----------
    name : str
        "data" for a table or an array that has no name.
    dims : tuple of str
        One name for each axis of `array`.
    array : FieldArray
        The values, still unread.
    chunk_sizes : tuple
        The chunks in which the values are stored or computed; reading less than a chunk saves nothing.
        For each axis, either one length or the length of every chunk.
    attrs : mapping
        The attributes that still hold after decoding.
    packed : bool
        Whether the values were stored in 16 bits or fewer, so that float32 can hold their anomalies.
    unwritten : float
        For a store that another library opened, the value that it shows where nothing was written.
    unchecked : FieldArray or None
        Where `array` raises on meeting that value, the same array without the check.
    remote : bool
        Whether another library reads the values over a network.
    read_buffer : int
        For a view of part of the stored values, or of their means, the bytes that a read decodes at once.
    read_ratio : float
        For such a view, the bytes that are decoded for each that it gives.
    sparse_chunks : SparseChunks or None
        For a Dask array that was given with sparse chunks, those chunks.
    """

    name: str
    dims: tuple[str, ...]
    array: FieldArray
    chunk_sizes: ChunkSizes
    attrs: Mapping[str, Any] = field(default_factory=dict)
    packed: bool = False
    unwritten: float = np.nan
    unchecked: FieldArray | None = None
    remote: bool = False
    read_buffer: int = 0
    read_ratio: float = 1.0
    sparse_chunks: SparseChunks | None = None

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.array.shape, strict=True))


@dataclass(frozen=True)
class SourceFile:
    """One file or store of a source, and the samples that it supplies.

    Attributes
    ----------
    path : str
        Its path, or its URL without credentials.
    size : int
        The bytes in a file, or in the decoded variables of a Zarr store.
    version : str
        A modification time or ETag: of the file, or of a store's array metadata.
    start, stop : int
        The range of the first sample dimension that it supplies.
    ctime : int
        On a local disk, the status change time. It changes even if a writer preserves the modification time.
    has_unterminated_line : bool
        Whether the last sample comes from a line of text with no line end.
    skipped_unterminated_line : bool
        Whether such a line was left out.
    """

    path: str
    size: int
    version: str
    start: int
    stop: int
    ctime: int = 0
    has_unterminated_line: bool = False
    skipped_unterminated_line: bool = False

    @classmethod
    def of(cls, file: File, start: int, stop: int, *unterminated: bool) -> SourceFile:
        return cls(file.name, file.size, file.version, start, stop, file.ctime, *unterminated)


class Unfinished(NamedTuple):
    """The means of some runs of steps along `dim`, and for each run the columns of `layout.periods.Steps`."""

    means: Source
    dim: str
    intervals: Array
    calendar: str


@dataclass(frozen=True, eq=False)
class Source:
    """The data to analyse: unread variables, their labels, and where they come from.

    A source stands for a matrix. The rows are the sample dimensions, flattened in C order. The columns are
    the fields in turn, each with its other dimensions flattened in C order.

    Attributes
    ----------
    fields : tuple of Field
        The variables. Each has all the sample dimensions, in any position.
    sample_dims : tuple of str
        The dimensions that make the rows.
    labels : xarray.Dataset or None
        Coordinates, bounds, grid mappings and cell measures. None for an unlabelled array.
    kind : str
        The type of the caller's data, which decides the type of results.
    paths : tuple of str
        The files and stores behind the data. No output may overwrite them.
    options : mapping
        The reader options that were not at their defaults. They never include credentials.
    notes : mapping
        Counts for the report, such as absent chunks and repeated times.
    files : tuple of SourceFile
        If the data was given as paths, each file or store in sample order.
    file_cache : int
        The bytes of chunks that the NetCDF library may cache for each file that xarray has open.
    external_inputs : tuple
        The files and Zarr arrays that were found behind another library's arrays.
    codings : tuple of Coding
        The codings that are applied inside Dask graphs, where `lazy_arrays` cannot reach them.
    provenance : {"known", "partial", "opaque"}
        Whether `paths` is everything that is read, is all that a complete search found, or comes from a
        search that could not finish.
    cut : mapping
        For each feature dimension that `sel` has shortened, its length before and the positions taken.
    unfinished : Unfinished or None
        After averaging, the steps that do not yet make up a period.
    annotations : mapping
        For a dimension and a name, a function that reads a column which `sel` may go by but is no label.
    carried : tuple of str
        The coordinates that the option `labels` names.
    library : {"pandas", "pyarrow", "polars"}
        Whose table the caller's data is, if its `kind` is "dataframe".
    from_table_files : bool
        Whether the features are columns of files, and not of a table that the caller has seen in memory.
    """

    fields: tuple[Field, ...]
    sample_dims: tuple[str, ...]
    labels: xr.Dataset | None
    kind: Kind
    paths: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    notes: Mapping[str, int] = field(default_factory=dict)
    files: tuple[SourceFile, ...] = ()
    file_cache: int = 0
    external_inputs: tuple[StoredInput, ...] = ()
    codings: tuple[Coding, ...] = ()
    provenance: Literal["known", "partial", "opaque"] = "known"
    cut: Mapping[str, tuple[int, Array]] = field(default_factory=dict)
    unfinished: Unfinished | None = None
    annotations: Annotations = field(default_factory=dict)
    carried: tuple[str, ...] = ()
    library: str = "pandas"
    from_table_files: bool = False

    @cached_property
    def lazy_arrays(self) -> list[LazyArray]:
        """Every lazy array that the fields are made from."""
        roots = (variable.array for variable in self.fields if isinstance(variable.array, LazyArray))
        return [array for root in roots for array in root.walk()]

    @cached_property
    def inputs(self) -> list[StoredInput]:
        """The files and Zarr arrays that are read."""
        own = (item for array in self.lazy_arrays for item in array.inputs)
        return list(dict.fromkeys((*self.external_inputs, *own)))

    @property
    def all_paths(self) -> tuple[str, ...]:
        """`paths`, and any other files that they link to."""
        return tuple(dict.fromkeys((*self.paths, *(item.name for item in self.inputs))))

    @property
    def wrapped_arrays(self) -> list[Any]:
        """The arrays that the fields are or wrap, which include any that the caller holds."""
        return [
            *(field.array for field in self.fields),
            *(getattr(array, "array", None) for array in self.lazy_arrays),
        ]

    @cached_property
    def change_guard(self) -> Callable[[], None]:
        """A function that raises if a file has changed since it was opened, or a store since this call."""
        size, remote = self.n_samples * self.n_features * self.item_size, any(i.remote for i in self.inputs)
        snapshots = thread_map(lambda item: item.snapshot(size), self.inputs, remote)

        def check_unchanged() -> None:
            thread_map(lambda snapshot: snapshot.check_unchanged(), snapshots, remote)

        return check_unchanged

    @property
    def gap_hint(self) -> str:
        """A sentence for the error about missing values, if decoding may have caused them; else empty."""
        codings = (*self.codings, *codings_in(self.lazy_arrays))
        return next(filter(None, (coding.gap_hint for coding in codings)), "")

    @cached_property
    def local(self) -> bool:
        """Whether only this process can read the values."""
        return self.in_memory or not all(array.portable for array in self.lazy_arrays)

    @cached_property
    def sample_shape(self) -> tuple[int, ...]:
        sizes = self.fields[0].sizes
        return tuple(sizes[dim] for dim in self.sample_dims)

    @cached_property
    def n_samples(self) -> int:
        return prod(self.sample_shape)

    def feature_sizes(self, variable: Field) -> dict[str, int]:
        """The lengths of a field's dimensions, other than the sample dimensions."""
        return {dim: size for dim, size in variable.sizes.items() if dim not in self.sample_dims}

    @cached_property
    def in_memory(self) -> bool:
        """Whether all the values are in this process's memory, with nothing to read or compute."""
        return all(
            getattr(field.array, "in_memory", type(field.array) is np.ndarray) for field in self.fields
        )

    @cached_property
    def sparse(self) -> SparseArray | SparseChunks | None:
        """The matrix, if it is stored as sparse rows."""
        first = self.fields[0]
        if len(self.fields) > 1 or first.dims[:-1] != self.sample_dims:
            return None
        if first.sparse_chunks is not None and first.sparse_chunks.dense is first.array:
            return first.sparse_chunks
        return first.array if isinstance(first.array, SparseArray) else None

    @cached_property
    def from_dask(self) -> bool:
        return any(is_dask(field.array) for field in self.fields)

    @cached_property
    def item_size(self) -> int:
        """The bytes in one value of the widest field."""
        return max(int(field.array.dtype.itemsize) for field in self.fields)

    @cached_property
    def read_buffer(self) -> int:
        return max(field.read_buffer for field in self.fields)

    @cached_property
    def read_ratio(self) -> float:
        return max(field.read_ratio for field in self.fields)

    @cached_property
    def n_features(self) -> int:
        return sum(prod(self.feature_sizes(variable).values()) for variable in self.fields)


def check_selection(source: Source, *, samples: bool = False) -> None:
    """Raise if a feature dimension is empty or, with `samples`, if a sample dimension is."""
    if samples and source.unfinished is not None and not source.n_samples:
        raise InputError(
            "the data has no period that is complete, so `average` leaves no samples (n_samples=0): give all "
            "the steps of some, or check `months` and the range of time in `sel`"
        )
    for variable in source.fields:
        for dim, size in variable.sizes.items():
            if size or (dim in source.sample_dims and not samples):
                continue
            found = "no samples (n_samples=0)" if dim in source.sample_dims else "0 feature(s)"
            causes = "a slice must run in the order of the coordinate and lie within its range"
            if dim in source.sample_dims:
                causes += ", and variables that are combined must share some of its values"
            raise InputError(f"{dim!r} of {variable.name!r} is empty, which leaves {found}: {causes}")


class NoSuchVariable(InputError):
    """The data lacks a variable or column that was asked for."""


class SeveralVariables(InputError):
    """A file has several variables, and none was asked for."""


class HoldsCells(InputError):
    """A file that was opened as plain arrays holds single-cell data."""


class NoRows(InputError):
    """A text file has no data rows."""


class AbsentChunks(InputError):
    """A store lacks chunks, and it is unclear what they hold."""


class ReadOptions(NamedTuple):
    """The options of `read`. `dims` is its `dim`, and names are always in tuples."""

    variables: tuple[Any, ...] | None = None
    dims: tuple[Any, ...] | None = None
    feature_dims: tuple[Any, ...] | None = None
    group: str | None = None
    duplicates: str = "raise"
    valid_range: bool = True
    absent_chunks: str | None = None
    header: bool | None = None
    growing: bool = False
    missing_values: tuple[float | str, ...] | None = None
    sep: str | None = None
    encoding: str | None = None
    skip_rows: int = 0
    sheet: str | int | None = None
    labels: tuple[Any, ...] = ()
    total_bytes: int = 0  # of all the table files that are being joined

    def check(self) -> None:
        """Raise if an option has an unknown value."""
        for option, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, option), Hashable) or value not in choices:
                raise InputError(f"{option}={value!r} is not known: use one of {format_names(choices)}")
        if self.sep not in (None, BLANKS) and not (
            isinstance(self.sep, str)
            and len(self.sep) == 1
            and self.sep.isascii()
            and self.sep not in '"\r\n'
        ):
            raise InputError(
                f"{self.sep!r} cannot be `sep`: give one ASCII character, or sep=r'{BLANKS}' for spaces"
            )
        if type(self.skip_rows) is not int or self.skip_rows < 0:
            raise InputError(f"skip_rows={self.skip_rows!r} is no number of lines: give 0 or more")
        if self.sheet is not None and not isinstance(self.sheet, str) and type(self.sheet) is not int:
            raise InputError(f"sheet={self.sheet!r} is not one sheet: give its name, or its position from 0")
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, TypeError):
                raise InputError(
                    f"encoding={self.encoding!r} is not known: use one such as 'cp1252' or 'utf-16'"
                ) from None

    @property
    def key(self) -> Any:
        """The column that labels a table's rows, and so is not a feature; or None."""
        return self.dims[0] if self.dims and len(self.dims) == 1 else None

    @property
    def carried(self) -> tuple[Any, ...]:
        """The columns that are labels, whatever they hold."""
        return self.labels if self.key is None else (self.key, *self.labels)

    def carrying(self, names: Iterable[Any]) -> ReadOptions:
        """These options with more labels. A name in `variables` stays a feature."""
        more = (name for name in names if name not in (self.variables or ()))
        return self._replace(labels=tuple(dict.fromkeys((*self.labels, *more))))

    @property
    def non_default(self) -> Mapping[str, Any]:
        """The options that change what is read and are not at their defaults. A model stores them."""
        defaults = ReadOptions()
        values = {name: getattr(self, name) for name in ("group", *_CHOICES, *TABLE_OPTIONS)}
        return {name: value for name, value in values.items() if value != getattr(defaults, name)}


def as_markers(value: Any) -> tuple[float | str, ...] | None:
    """The option `missing_values` as a tuple of numbers and words. NaN is missing as it is."""
    if value is None:
        return None
    markers = list[float | str]()
    for marker in value if np.iterable(value) and not isinstance(value, str) else [value]:
        if isinstance(marker, str):
            with suppress(ValueError):
                marker = float(marker)
        if (
            isinstance(marker, bool)
            or not isinstance(marker, str | Real)
            or isinstance(value, Mapping | bytes)
        ):
            raise InputError(
                f"`missing_values` cannot be {value!r}: give a number, a word, or a list of them"
            )
        if marker == marker:
            markers.append(marker if isinstance(marker, str) else float(marker))
    return tuple(sorted(set(markers), key=str)) or None


def plain_integer(value: Any) -> Any:
    """A NumPy integer as Python's, which a model file can hold. Anything else is unchanged."""
    return int(value) if isinstance(value, np.integer) else value


def as_names(value: Any, option: str) -> tuple[Any, ...] | None:
    """One name or several, as a tuple."""
    if value is None:
        return None
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, Hashable) for name in names):
        raise InputError(
            f"{option}={value!r} holds something other than names: give a name, or a list of them"
        )
    if not names or len(set(names)) < len(names):
        raise InputError(f"{option}={value!r} is empty or repeats a name: give each name once")
    return names


def format_names(names: Iterable[Any]) -> str:
    """Names quoted for an error message, with a long list cut short."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + rest or "none"
