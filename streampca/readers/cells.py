"""Single-cell data as a source: cells ("obs") by genes ("var"), with their names as labels.

The variable is one layer. The other columns of `obs` and `var` are no labels, as each data set has its own,
and one named "time" would pass for the samples' time. They are `Source.annotations`, which `sel` can read.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError, require
from streampca.readers.arrays import read_array
from streampca.readers.lazy import is_instance
from streampca.readers.source import Annotations, NoSuchVariable, ReadOptions, Source, format_names
from streampca.readers.subset import take
from streampca.typing import Array

OBS, VAR = DIMS = "obs", "var"
MAIN, RAW = "X", "raw.X"  # the variables that are not in `layers`
_REPEATED = "repeated_gene"


def is_anndata(data: object) -> bool:
    return is_instance(data, "anndata", "AnnData")


def choose_layer(options: ReadOptions, has: Collection[str], where: str) -> str:
    """The variable that is asked for, among those that the data `has`."""
    if options.dims not in (None, (OBS,)) and options.feature_dims is None:
        raise InputError(f"the samples of {where} are its cells, {OBS!r}: leave out dim=")
    name, *others = options.variables or (MAIN,)
    name = RAW if name == "raw" and name not in has else name
    if name in has and not others:
        return str(name)
    if others:
        raise InputError(f"one layer of {where} is analysed at a time: choose one with layer=")
    fault = f"{where} has no layer {name!r}, only {format_names(has)}"
    if options.feature_dims == (VAR,):  # a model would answer NoSuchVariable by trying the default
        raise InputError(
            f"{fault}, and the model was fitted on that: if another holds the same quantity, pick it, as in "
            "sp.open(data, layer='X')['X'] or with --layer"
        )
    raise NoSuchVariable(f"{fault}: choose one with layer=")


def gene_labels(names: Any, annotations: Annotations) -> dict[str, xr.Variable]:
    """The coordinates of the genes. Repeated names are numbered, as by `AnnData.var_names_make_unique`.

    That goes by their order. So a second coordinate holds their IDs, or else their positions, and data in
    which they have changed places is refused.
    """
    index = pd.Index(np.asarray(names, object))
    if index.is_unique:
        return {VAR: xr.Variable(VAR, index.to_numpy())}
    read_ids = annotations.get((VAR, "gene_ids"), partial(np.arange, len(index)))
    ids = np.where(index.duplicated(keep=False), read_ids().astype(str), "").astype(object)
    unique = require("anndata.utils", "anndata").make_index_unique(index)
    return {
        VAR: xr.Variable(VAR, np.asarray(unique, object)),
        _REPEATED: xr.Variable(VAR, ids, {"cf_role": "gene_id"}),
    }


def with_cell_names(labels: xr.Dataset) -> xr.Dataset:
    """The labels with the cells' names read and indexed, where a reader has left them in their files."""
    if OBS not in labels.variables or labels.variables[OBS].dims != (OBS,) or OBS in labels.xindexes:
        return labels
    return labels.compute().set_xindex(OBS)


def column_values(column: Any) -> Array:
    """A column of `obs` or `var` in NumPy's types. A boolean that is missing is false."""
    if isinstance(column, xr.DataArray):
        column = column.compute().data
    series = pd.Series(column)
    if series.dtype.kind == "b":
        return np.asarray(series.to_numpy(bool, na_value=False))
    return np.asarray(series)


def _column_of(frame: Any, name: str) -> Array:
    return column_values(frame[name])


def _annotations(frames: Mapping[str, Any]) -> Annotations:
    return {
        (dim, name): partial(_column_of, frame, name)
        for dim, frame in frames.items()
        for name in frame.columns
    }


def genes_of(adata: Any) -> dict[str, xr.Variable]:
    """The `gene_labels` of an AnnData object, or of its `raw`."""
    return gene_labels(adata.var_names, _annotations({VAR: adata.var}))


def read_anndata(adata: Any, options: ReadOptions) -> Source:
    """An AnnData object as a source, whether it is in memory, backed or lazy."""
    layers = [name for name in adata.layers if name is not None]
    # A view's matrix is copied whenever it is asked for, so whether it has one shows only below.
    name = choose_layer(options, [MAIN, *layers, *[RAW] * (adata.raw is not None)], "the AnnData object")
    owner, bare = adata.raw if name == RAW else adata, ReadOptions(absent_chunks=options.absent_chunks)
    if name in (MAIN, RAW) and adata.isbacked and adata.is_view:
        source = _read_backed_view(adata, name, bare)
    elif (matrix := owner.X if name in (MAIN, RAW) else adata.layers[name]) is None:
        raise InputError(f"the AnnData object has no X: choose one of {format_names(layers)} with layer=")
    else:
        source = read_array(matrix, bare)
    cells = pd.Index(adata.obs_names, name=OBS)
    return replace(
        source,
        fields=(replace(source.fields[0], name=name, dims=DIMS),),
        sample_dims=(OBS,),
        labels=xr.Dataset(coords={OBS: cells, **genes_of(owner)}),
        kind="dataset",
        annotations=_annotations({OBS: adata.obs, VAR: owner.var}),
    )


def _read_backed_view(view: Any, name: str, options: ReadOptions) -> Source:
    """Find a view's cells and genes in its file by their names. anndata would load the view whole."""
    whole = require("anndata", "anndata").read_h5ad(view.filename, backed="r")
    try:
        genes = (
            (view.raw.var_names, whole.raw.var_names) if name == RAW else (view.var_names, whole.var_names)
        )
        found = [
            known.get_indexer(wanted) if known.is_unique else np.array([-1])
            for wanted, known in ((view.obs_names, whole.obs_names), genes)
        ]
    finally:
        whole.file.close()
    if any((np.diff(index, prepend=-1) <= 0).any() for index in found):
        raise InputError(
            "cannot stream this view of a backed AnnData object, as its names are not those of the file, "
            "once each and in order: pass the whole object and select with sel=, or pass view.to_memory()"
        )
    stored = view.file["raw/X" if name == RAW and "raw" in view.file else name]
    source = read_array(stored if hasattr(stored, "shape") else _sparse_dataset(stored), options)
    return take(source, dict(zip(source.fields[0].dims, found, strict=True)))


def _sparse_dataset(group: Any) -> Any:
    return require("anndata.io", "anndata").sparse_dataset(group)
