"""Turning data that is chunked the wrong way on a cluster, by Dask's peer-to-peer rechunk."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from itertools import groupby
from uuid import uuid4

import numpy as np

from streampca.graph.tiling import Cut, Side, cut
from streampca.readers import Source


@dataclass(frozen=True, eq=False)
class Shuffled(Cut):
    """`stored` has the tiles as they lie, for a pass that needs no turning."""

    _: KW_ONLY
    stored: Cut


def _chunks(tiling: Cut) -> list[tuple[tuple[int, ...], ...]]:
    """Each variable's tiles, as Dask's chunks."""
    tiles = sorted((tile for strip in tiling.strips for tile in strip.tiles), key=lambda t: t.first_column)
    return [
        tuple(
            tuple(np.diff([0, *sorted({part.stop for part in axis})]).tolist())
            for axis in zip(*(tile.slices for tile in group), strict=True)
        )
        for _, group in groupby(tiles, lambda tile: tile.first_column)
    ]


def shuffled(source: Source, side: Side, elements: int) -> Shuffled:
    """Strips of about `elements` values. Each pass over them reads the source once, and turns it anew."""
    import dask.array

    stored = cut(source, "rows" if side == "columns" else "columns", elements, whole=False)
    free = tuple(replace(field, chunk_sizes=(1,) * len(field.dims)) for field in source.fields)
    wanted = _chunks(cut(replace(source, fields=free), side, elements))
    fields = []
    for field, before, after in zip(source.fields, _chunks(stored), wanted, strict=True):
        array = field.array
        if not dask.is_dask_collection(array):
            meta = np.empty((0,) * len(field.dims), array.dtype)
            array = dask.array.from_array(array, before, name=f"read-{uuid4().hex}", fancy=False, meta=meta)
        # Without a limit, Dask first joins the chunks into much larger ones.
        array = array.rechunk(after, block_size_limit=elements * array.dtype.itemsize, method="p2p")
        fields.append(replace(field, array=array, chunk_sizes=after))
    turned = cut(replace(source, fields=tuple(fields)), side, elements)
    return Shuffled(turned.strips, turned.graph, stored=stored)
