"""Single-cell files: .h5ad, AnnData's Zarr stores, and the HDF5 matrices of 10x Genomics.

The matrix is read by `hdf5` and `zarr`, like any array. The names of the cells stay in the file until a
result needs them, since a million take 80 MB. anndata decodes the other columns of `obs` and `var`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from os.path import basename
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError, require
from streampca.locations import digest
from streampca.readers.cells import DIMS, MAIN, OBS, RAW, VAR, choose_layer, column_values, gene_labels
from streampca.readers.decoding import Coding
from streampca.readers.file_dataset import open_group
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.lazy import ConcatenatedArray, LazyArray, Region, as_lazy, chunk_lengths, thread_map
from streampca.readers.lazy_variable import lazy_variable
from streampca.readers.scratch import ScratchFile
from streampca.readers.source import Annotations, Field, ReadOptions, Source, SourceFile
from streampca.readers.sparse import CompressedArray, SparseArray, SparseStack, SparseSubset
from streampca.readers.sparse_formats import from_parts
from streampca.readers.variables import CellGroup, ChunkStoreArray, StoredVariable, to_field
from streampca.typing import Array

_NAMES_AT_ONCE = 1 << 16
_GENES = "Gene Expression"  # 10x's type of feature that is the variable X. The others are layers.
# The datasets of 10x's versions 3 and 2 that scanpy makes columns of.
_10X_COLUMNS = {
    "features/id": "gene_ids",
    "features/feature_type": "feature_types",
    "features/genome": "genome",
    "genes": "gene_ids",
}


@dataclass(frozen=True)
class _Place:
    """A group of a file, which is opened anew for each read."""

    file: File
    group: str | None

    @contextmanager
    def open(self) -> Iterator[CellGroup]:
        if self.file.format() in ("hdf5", "zarr"):
            with wrap_io_errors(self.file.name), open_group(self.file, self.group) as opened:
                if opened.cells is not None:
                    yield opened.cells
                    return
        raise InputError(f"{self.file.name} is not single-cell data, as the other files are: leave it out")


def _as_text(values: Array) -> Array:
    return np.array([v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values], object)


def _stored_names(node: Any) -> Any:
    """The array that has an item for each name. Categoricals, and text that may be missing, are groups."""
    return node if _is_array(node) else node["codes" if "codes" in node else "values"]


def _read_names(node: Any, span: slice = slice(None)) -> Array:
    """Text from an array or a categorical, or from the first field of records, as before anndata 0.7."""
    values = _stored_names(node)[span]
    if not _is_array(node) and "categories" in node:
        categories = np.append(_read_names(node["categories"]), "")  # the code of a missing name is -1
        return np.asarray(categories[values])
    return _as_text(values[values.dtype.names[0]] if values.dtype.names else values)


class _Names(LazyArray):
    """The names of the cells of one file."""

    def __init__(self, place: _Place, path: str, length: int) -> None:
        self.place, self.path, self.shape, self.dtype = place, path, (length,), np.dtype(object)

    def read_into(self, region: Region, out: Array) -> None:
        first, stop = region[0].start, region[0].stop
        with self.place.open() as group:
            for start in range(first, stop, _NAMES_AT_ONCE):
                names = _read_names(group.node[self.path], slice(start, min(start + _NAMES_AT_ONCE, stop)))
                out[start - first : start - first + len(names)] = names


def _is_array(node: Any) -> bool:
    return hasattr(node, "shape")


def _index_path(root: Any, table: str) -> str:
    """Where the names of a table's rows are."""
    return table if _is_array(root[table]) else f"{table}/{root[table].attrs['_index']}"


def _column_names(table: Any) -> Collection[str]:
    return list(table.dtype.names[1:] if _is_array(table) else table.attrs.get("column-order", ()))


def _read_column(place: _Place, path: str, name: str) -> Array:
    with place.open() as group:
        table = group.node[path]
        if _is_array(table):
            values, categories = table[name], group.node.get(f"uns/{name}_categories")
            if categories is not None:
                return column_values(pd.Categorical.from_codes(values, _read_names(categories)))
            return _as_text(values) if values.dtype.kind in "SO" else np.asarray(values)
        read = require("anndata.io", "anndata").read_elem
        # Before anndata 0.8, only the whole table says what a column's codes stand for.
        return column_values(read(table[name]) if "encoding-type" in table[name].attrs else read(table)[name])


@dataclass(eq=False)
class _CellFile:
    """One file's layer, and its labels.

    Attributes
    ----------
    file : File
        Of a store, the version covers the chunks too.
    cells : LazyArray or None
        The names, if it has any.
    genes : dict
        As `gene_labels` gives them; empty if they have no names.
    """

    file: File
    field: Field
    cells: LazyArray | None
    genes: dict[str, xr.Variable]
    annotations: Annotations


def _stored_vector(variable: StoredVariable, options: ReadOptions, *, needed: bool) -> LazyArray:
    """One vector of a sparse matrix. Its zeros are data, so a lost chunk would not show in its values."""
    vector = variable.values(Coding(variable.dtype.newbyteorder("="), variable.what))
    checked = needed and options.absent_chunks != "fill"
    if checked and isinstance(vector, ChunkStoreArray) and vector.absent().any():
        raise InputError(
            f"{variable.what} lacks chunks, which would read as zeros: copy the store again or, if they do "
            "hold only zeros, open it with absent_chunks='fill'"
        )
    return vector


def _sparse_field(
    group: CellGroup,
    path: str,
    layout: str,
    shape: Any,
    what: str,
    options: ReadOptions,
    scratch: ScratchFile,
) -> Field:
    stored = [group.variable(f"{path}{name}") for name in ("data", "indices", "indptr")]
    parts = [_stored_vector(variable, options, needed=stored[0].shape > (1,)) for variable in stored]
    array = from_parts(layout, parts, shape, what, scratch)
    chunk_bytes = sum(prod(variable.chunks or ()) * variable.dtype.itemsize for variable in stored)
    return Field(MAIN, DIMS, array, (1, max(1, array.shape[1])), read_buffer=chunk_bytes)


def _open_anndata(place: _Place, group: CellGroup, options: ReadOptions, scratch: ScratchFile) -> _CellFile:
    root, where = group.node, place.file.name
    # A web server lists no layers, but gives one that is asked for by name.
    layers = [
        *(root["layers"] if "layers" in root and place.file.listable else ()),
        *(options.variables or ()),
    ]
    places = [(MAIN, "X"), *((name, f"layers/{name}") for name in layers), (RAW, "raw/X"), (RAW, "raw.X")]
    # anndata writes an X that is None as an array with no shape.
    paths = {name: path for name, path in places if path in root and getattr(root[path], "shape", True)}
    name = choose_layer(options, paths, where)
    node = root[path := paths[name]]
    if _is_array(node):
        field, _ = to_field(name, group.variable(path), options)
        field = replace(field, dims=DIMS, attrs={})
    else:
        layout = node.attrs.get("h5sparse_format") or node.attrs["encoding-type"].removesuffix("_matrix")
        shape = node.attrs["h5sparse_shape" if "h5sparse_shape" in node.attrs else "shape"]
        field = _sparse_field(group, f"{path}/", layout, shape, f"{name!r} in {where}", options, scratch)
    tables = {OBS: "obs", VAR: f"{path[:-1]}var" if name == RAW else "var"}
    tables = {dim: table for dim, table in tables.items() if table in root}
    annotations = {
        (dim, column): partial(_read_column, place, table, column)
        for dim, table in tables.items()
        for column in _column_names(root[table])
    }
    names = {dim: _index_path(root, table) for dim, table in tables.items()}
    return _CellFile(
        place.file,
        replace(field, name=name),
        _Names(place, names[OBS], _stored_names(root[names[OBS]]).shape[0]) if OBS in names else None,
        gene_labels(_read_names(root[names[VAR]]), annotations) if VAR in names else {},
        annotations,
    )


def _open_10x(place: _Place, group: CellGroup, options: ReadOptions, scratch: ScratchFile) -> _CellFile:
    """The file holds genes by cells as CSC, which is cells by genes as CSR."""
    root, where = group.node, place.file.name
    field = _sparse_field(group, "", "csr", root["shape"][:][::-1], where, options, scratch)
    genes = _read_names(root["features/name" if "features" in root else "gene_names"])
    columns = {name: _read_names(root[path]) for path, name in _10X_COLUMNS.items() if path in root}
    types = columns.get("feature_types", np.full(len(genes), _GENES, object))
    layers = {MAIN if kind == _GENES or (types == kind).all() else kind: kind for kind in pd.unique(types)}
    name = choose_layer(options, layers, where)
    kept = np.flatnonzero(types == layers[name])
    if len(kept) < len(genes):
        assert isinstance(field.array, SparseArray)
        field = replace(field, array=SparseSubset(field.array, None, kept), chunk_sizes=(1, len(kept)))
    annotations = {(VAR, column): partial(np.take, values, kept) for column, values in columns.items()}
    cells = _Names(place, "barcodes", root["barcodes"].shape[0])
    return _CellFile(
        place.file, replace(field, name=name), cells, gene_labels(genes[kept], annotations), annotations
    )


def _open_file(file: File, options: ReadOptions, scratch: ScratchFile) -> _CellFile:
    place = _Place(file, options.group)
    with place.open() as group:
        opened = (_open_anndata if group.is_anndata else _open_10x)(place, group, options, scratch)
        array = as_lazy(opened.field.array)
        if stores := [part for part in array.walk() if isinstance(part, ChunkStoreArray)]:
            states = [store.stored_chunks(0, -1) for store in stores]
            version = digest([state.digests for state in states], array.shape) if states[0].listed else ""
            opened.file = replace(file, size=prod(array.shape), version=version, ctime=0)
    named = (opened.cells, opened.genes.get(VAR))
    if array.ndim != 2 or any(
        n is not None and n.shape != (k,) for n, k in zip(named, array.shape, strict=True)
    ):
        raise InputError(
            f"{opened.field.name!r} in {file.name} has the shape {array.shape}, which is not that of its "
            "cells and genes, so it is damaged or still being written: make or copy it again"
        )
    return opened


def _gene_order(first: _CellFile, other: _CellFile) -> Array | None:
    """Where another file has each gene of the first; None if they are in the same order."""
    remedy = "select the genes that they share in each, or join them with anndata.experimental.concat_on_disk"
    names = first.file.name, other.file.name
    if first.field.name != other.field.name:
        raise InputError(
            f"the layer is {first.field.name!r} in {names[0]}, but {other.field.name!r} in {names[1]}: "
            "choose one that all the files have"
        )
    if not (first.genes and other.genes):
        if first.genes or other.genes or first.field.sizes[VAR] != other.field.sizes[VAR]:
            raise InputError(f"{names[0]} and {names[1]} cannot be joined: name the genes in both")
        return None
    ours, theirs = (pd.Index(each.genes[VAR].values) for each in (first, other))
    if len(odd := ours.symmetric_difference(theirs)):
        raise InputError(
            f"{names[0]} has {len(ours):,} genes and {names[1]} has {len(theirs):,}, of which {len(odd):,} "
            f"are in only one, such as {odd[0]!r}: {remedy}"
        )
    order: Array = theirs.get_indexer(ours)
    for label in first.genes.keys() & other.genes.keys():
        if len(moved := ours[first.genes[label].values != other.genes[label].values[order]]):
            raise InputError(
                f"several genes are named {moved[0]!r}, and they do not lie alike in {names[0]} and "
                f"{names[1]}: give each gene a name of its own"
            )
    return None if ours.equals(theirs) else order


def _stacked(opened: Sequence[_CellFile]) -> Field:
    fields, orders = [each.field for each in opened], [_gene_order(opened[0], each) for each in opened]
    arrays, first = [as_lazy(field.array) for field in fields], fields[0]
    if not any(isinstance(array, SparseArray) for array in arrays) and all(order is None for order in orders):
        steps = [(field.chunk_sizes[0], field.sizes[OBS]) for field in fields]
        rows = (
            tuple(n for pair in steps for n in chunk_lengths(*pair)) if any(s != 1 for s, _ in steps) else 1
        )
        chunk_sizes = (rows or 1, first.sizes[VAR])
        return replace(first, array=ConcatenatedArray(arrays, 0), chunk_sizes=chunk_sizes)
    pieces = (array if isinstance(array, SparseArray) else CompressedArray(array) for array in arrays)
    pairs = zip(pieces, orders, strict=True)
    return replace(
        first,
        array=SparseStack(
            [piece if order is None else SparseSubset(piece, None, order) for piece, order in pairs]
        ),
        chunk_sizes=(1, first.sizes[VAR]),
        read_buffer=max(field.read_buffer for field in fields),
    )


def _joined_column(opened: Sequence[_CellFile], key: tuple[str, str]) -> Array:
    """A column of the cells of all the files; or one of the genes, on which they must agree."""
    for each in opened:
        if key not in each.annotations:
            raise InputError(
                f"{each.file.name} has no column {key[1]!r} in `{key[0]}`: select by name instead"
            )
    if key[0] == OBS:
        return np.concatenate([each.annotations[key]() for each in opened])
    first = pd.Index(opened[0].annotations[key]())
    for each in opened[1:]:
        values, order = each.annotations[key](), _gene_order(opened[0], each)
        if not first.equals(pd.Index(values if order is None else values[order])):
            raise InputError(
                f"{key[1]!r} differs between {opened[0].file.name} and {each.file.name}: give one list of "
                "genes for all the files, as in sel={'var': names}"
            )
    return np.asarray(first)


def _cell_labels(opened: Sequence[_CellFile]) -> dict[str, xr.Variable]:
    """The cells' names and, since barcodes repeat from file to file, the file of each."""
    labels, names = {}, [each.cells for each in opened if each.cells is not None]
    if len(names) == len(opened):
        labels[OBS] = lazy_variable((OBS,), ConcatenatedArray(names, 0))
    if len(opened) > 1:
        paths = [each.file.name for each in opened]
        short = list(map(basename, paths))
        pieces = [
            as_lazy(np.broadcast_to(np.array(path, object), each.field.sizes[OBS]))
            for path, each in zip(short if len(set(short)) == len(short) else paths, opened, strict=True)
        ]
        labels["file"] = lazy_variable((OBS,), ConcatenatedArray(pieces, 0))
    return labels


def read_cell_files(files: Sequence[File], options: ReadOptions) -> Source:
    """Stack the cells of some files, whose genes are matched by name."""
    opened = thread_map(partial(_open_file, options=options, scratch=ScratchFile()), files, files[0].remote)
    first, edges = opened[0], np.cumsum([0, *(each.field.sizes[OBS] for each in opened)]).tolist()
    field = _stacked(opened) if opened[1:] else first.field
    labels = xr.Dataset(coords=xr.Coordinates(_cell_labels(opened), indexes={})).assign_coords(first.genes)
    return Source(
        (field,),
        (OBS,),
        labels,
        "path",
        paths=tuple(file.name for file in files),
        options=options.non_default,
        files=tuple(SourceFile.of(each.file, *edges[n : n + 2]) for n, each in enumerate(opened)),
        annotations={key: partial(_joined_column, opened, key) for key in first.annotations},
    )
