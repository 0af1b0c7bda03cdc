"""Joining two fields by sample: views of the samples that both have, in one order."""

from __future__ import annotations

import re
from dataclasses import replace
from math import prod

import numpy as np

from streampca.engine import SMALL, enough_memory
from streampca.engine.partition import smallest_block
from streampca.errors import InputError
from streampca.layout.labels import labels_along, sample_sizes
from streampca.layout.timeline import Series
from streampca.layout.times import find_time
from streampca.models.regression.index import IndexTable
from streampca.models.regression.lag import Lag
from streampca.models.regression.matching import Samples, matched
from streampca.readers import Source
from streampca.readers.subset import take
from streampca.typing import Array

_MATCHING_BYTES = 272  # for each sample
_LOADED_SHARE = 1 / 8  # of the budget, which a field may take to be put in the other's order
# The matching is that of `regress`, whose messages speak of an index and of its options.
_REWORDED = {
    r",? or pair other seasons with a `lag`.*": "",
    r"average the index to the data's steps.*": "bring both to the same steps with `months` and `average`",
    r",? so serial correlation cannot be measured": "",
    r"\bthe index\b": "y",
    r"\bthe (data|field)\b": "x",
}


def _same_labels(x: Source, y: Source) -> bool:
    """Whether the samples are labelled alike, which saves matching them one by one."""
    assert x.labels is not None and y.labels is not None
    if (x.sample_dims, x.sample_shape) != (y.sample_dims, y.sample_shape):
        return False
    # The same stamp may be the start of one field's step, and the end of the other's.
    if len({time and time.position for time in map(find_time, (x, y))}) > 1:
        return False
    ours, theirs = (
        {name: label for name, label in labels_along(labels, x.sample_dims).items() if label.dims}
        for labels in (x.labels, y.labels)
    )
    return ours.keys() == theirs.keys() and all(
        x.labels.variables[name].equals(y.labels.variables[name])  # type: ignore[no-untyped-call]
        for name in ours
    )


def _matching_rows(x: Source, y: Source, memory: int) -> tuple[Array, Array]:
    """Return the rows of x that y has too, and the row of y for each."""
    if (needed := _MATCHING_BYTES * max(x.n_samples, y.n_samples)) > memory:
        raise InputError(
            f"matching so many samples by label does not fit the budget: set memory={enough_memory(needed)}, "
            "or give x and y the same labels"
        )
    numbers = IndexTable(y, np.arange(y.n_samples, dtype=float)[:, None], None)
    try:
        found = matched(numbers, Samples(x, Series.of(x), x, None), Lag())[:, 0]
    except InputError as error:
        message = str(error)
        for pattern, words in _REWORDED.items():
            message = re.sub(pattern, words, message)
        raise InputError(f"x and y cannot be joined: {message}") from None
    rows = np.flatnonzero(~np.isnan(found))
    return rows, found[rows].astype(np.int64)


def _in_order_of(x: Source, y: Source) -> Source:
    """Order y's sample dimensions as x's. Those of other names go together in turn."""
    if len(x.sample_dims) != len(y.sample_dims):
        raise InputError(
            f"the samples of x run along {x.sample_dims}, and those of y along {y.sample_dims}: give both "
            "the same ones with `dim`, or select one member"
        )
    others = (dim for dim in y.sample_dims if dim not in x.sample_dims)
    return replace(
        y, sample_dims=tuple(dim if dim in y.sample_dims else next(others) for dim in x.sample_dims)
    )


def _reordered(source: Source, orders: dict[str, Array]) -> Source:
    """Load a source, with its samples in another order. Lazy views can only ascend."""
    fields = []
    for field in source.fields:
        values = np.asarray(field.array[tuple(slice(0, size) for size in field.array.shape)])
        for dim, order in orders.items():
            values = values.take(order, field.dims.index(dim))
        fields.append(replace(field, array=values, chunk_sizes=(1,) * values.ndim, unchecked=None))
    assert source.labels is not None
    return replace(source, fields=tuple(fields), labels=source.labels.isel(orders, missing_dims="ignore"))


def joined(x: Source, y: Source, memory: int) -> tuple[Source, Source, int]:
    """Return both with the same samples in the same rows, and the bytes that had to be loaded for that."""
    y = _in_order_of(x, y)
    if x.labels is None or y.labels is None:
        if x.sample_shape != y.sample_shape:
            raise InputError(
                f"x has {x.n_samples} samples and y {y.n_samples}, which with no labels to join them by must "
                "be as many: give both a time coordinate, or the same samples"
            )
        return x, y, 0
    if _same_labels(x, y):
        return x, y, 0
    rows = _matching_rows(x, y, memory)
    places = [np.unravel_index(own, source.sample_shape) for own, source in zip(rows, (x, y), strict=True)]
    # For each dimension, the (2, m) positions in x and in y that go together.
    pairs = [np.unique(np.stack(both), axis=1) for both in zip(*places, strict=True)]
    repeated = any(len(np.unique(own)) < len(own) for pair in pairs for own in pair)
    if repeated or prod(pair.shape[1] for pair in pairs) != len(rows[0]):
        raise InputError(
            f"the samples of x, {sample_sizes(x)}, and those of y, {sample_sizes(y)}, do not pair off along "
            "each dimension: drop repeated labels, or select the same samples from both"
        )
    sources = [
        take(source, {dim: np.sort(pair[field]) for dim, pair in zip(source.sample_dims, pairs, strict=True)})
        for field, source in enumerate((x, y))
    ]
    if all((np.diff(pair[1]) > 0).all() for pair in pairs):
        return sources[0], sources[1], 0
    sizes = [source.n_samples * source.n_features * source.item_size for source in sources]
    if (size := min(sizes)) > _LOADED_SHARE * memory:
        raise InputError(
            "x and y have their samples in different orders, and neither is small enough to load: sort them "
            f"alike, or set memory={enough_memory(size / _LOADED_SHARE)}"
        )
    small, orders = sizes.index(size), [np.argsort(pair[1]) for pair in pairs]
    orders = list(map(np.argsort, orders)) if small else orders
    sources[small] = _reordered(sources[small], dict(zip(sources[small].sample_dims, orders, strict=True)))
    return sources[0], sources[1], size


def _cut_like(narrow: Source, wide: Source) -> Source:
    """Let small chunks be read again for each block of the other field, so that those can stay thin."""
    thickness = [smallest_block(source, "rows") // source.n_features for source in (narrow, wide)]
    cheap = max(smallest_block(wide, "rows"), SMALL)
    if thickness[0] <= thickness[1] or smallest_block(narrow, "rows") > cheap:
        return narrow
    fields = []
    for field in narrow.fields:
        sizes = (
            1 if dim in narrow.sample_dims else own
            for dim, own in zip(field.dims, field.chunk_sizes, strict=True)
        )
        buffer = field.read_buffer + smallest_block(narrow, None) * narrow.item_size
        fields.append(replace(field, chunk_sizes=tuple(sizes), read_buffer=buffer))
    return replace(narrow, fields=tuple(fields))


def side_by_side(x: Source, y: Source) -> Source:
    """Return one unlabelled source that has the columns of x and then those of y, which are `joined`."""
    fields = []
    for name, source in (("x", _cut_like(x, y)), ("y", _cut_like(y, x))):
        shared = {dim: f"sample {number}" for number, dim in enumerate(source.sample_dims)}
        fields += [
            replace(
                field,
                name=f"{name} {field.name}",
                dims=tuple(shared.get(dim, f"{name} {dim}") for dim in field.dims),
            )
            for field in source.fields
        ]
    return Source(
        tuple(fields),
        tuple(shared.values()),
        None,
        "array",
        x.paths + y.paths,
        file_cache=max(x.file_cache, y.file_cache),
        external_inputs=x.external_inputs + y.external_inputs,
    )
