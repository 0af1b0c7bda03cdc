"""Joining two fields by sample: views of the samples that both have, in one order."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from dataclasses import replace
from math import prod

import numpy as np
import pandas as pd
import xarray as xr

from streampca.engine import SMALL, enough_memory
from streampca.engine.partition import smallest_block
from streampca.errors import InputError
from streampca.layout.labels import UNNAMED, describe_sample, sample_sizes, values_of
from streampca.layout.timeline import Series
from streampca.layout.times import find_time, time_units
from streampca.models.regression.index import IndexTable
from streampca.models.regression.lag import Lag
from streampca.models.regression.matching import Samples, matched
from streampca.readers import Source
from streampca.readers.label_columns import STREAMED, is_streamed
from streampca.readers.subset import take
from streampca.typing import Array

_MATCHING_BYTES = 272  # for each sample
_KEYS_TRIED = 1000  # which stand for all those of a table
_LOADED_SHARE = 1 / 8  # of the budget, which a field may take to be put in the other's order
# The matching is that of `regress`, whose messages speak of an index and of its options.
_REWORDED = {
    r",? or pair other seasons with a `lag`.*": "",
    r"average the index to the data's steps.*": "bring both to the same steps with `months` and `average`",
    r",? so serial correlation cannot be measured": "",
    r"name the data's dimension for those in `dim`": "give their dimension one name in x and in y",
    r"\bthe index\b": "y",
    r"\bthe (data|field)\b": "x",
}


def _row_labels(source: Source) -> dict[Hashable, xr.Variable]:
    """The coordinates that run along the samples, loaded or not."""
    variables = {} if source.labels is None else source.labels.variables
    return {
        name: label
        for name, label in variables.items()
        if label.dims and set(label.dims) <= set(source.sample_dims)
    }


def _batches(*labels: xr.Variable) -> Iterator[list[Array]]:
    """Yield the same part of equally long labels, as some may be too large to load."""
    height = min(label.encoding.get(STREAMED, SMALL) for label in labels)
    for start in range(0, len(labels[0]), height):
        yield [values_of(label[start : start + height]) for label in labels]


def _equal(ours: xr.Variable, theirs: xr.Variable) -> bool:
    if ours.shape == theirs.shape and (is_streamed(ours) or is_streamed(theirs)):
        return all(pd.Index(own).equals(pd.Index(other)) for own, other in _batches(ours, theirs))
    return bool(ours.equals(theirs))  # type: ignore[no-untyped-call]


def _same_labels(x: Source, y: Source) -> bool:
    """Whether the samples are labelled alike, which saves matching them one by one."""
    if (x.sample_dims, x.sample_shape) != (y.sample_dims, y.sample_shape) or time_units(x) != time_units(y):
        return False
    # Bounds and lead times give the same stamp another meaning.
    first, second = find_time(x), find_time(y)
    if (first or second) and not (first and second and _equal(first.valid, second.valid)):
        return False
    ours, theirs = _row_labels(x), _row_labels(y)
    return ours.keys() == theirs.keys() and all(_equal(ours[name], theirs[name]) for name in ours)


def _only_numbered(source: Source) -> bool:
    """Whether the samples have no times, and no index but that which pandas gives by default."""
    labels = _row_labels(source)
    index = labels.get(UNNAMED)
    if index is not None and index.dtype.kind == "i" and np.array_equal(index, np.arange(index.size)):
        del labels[UNNAMED]
    return find_time(source) is None and not labels.keys() & set(source.sample_dims)


def _refuse_moved_keys(x: Source, y: Source) -> None:
    """Refuse to pair rows by position if a label that both have shows that they are in other orders."""
    theirs = _row_labels(y)
    for name, own in _row_labels(x).items():
        if (
            name in x.sample_dims
            or name not in theirs
            or not own.shape == theirs[name].shape == (x.n_samples,)
        ):
            continue
        text = ([pd.Index(part).astype(str) for part in parts] for parts in _batches(own, theirs[name]))
        keys = next((a[a != b][:_KEYS_TRIED] for a, b in text if not a.equals(b)), None)
        if keys is None:
            continue
        # Translations of a text are not found in other rows, and a flag is found in many.
        found = sum(int(pd.Index(part).astype(str).isin(keys).sum()) for (part,) in _batches(theirs[name]))
        if keys.is_unique and len(keys) / 2 < found <= len(keys):
            raise InputError(
                f"x and y have the same values of {name!r} in different rows, such as {keys[0]!r}: join them "
                f"by it with dim={name!r}, and leave it out of `labels`"
            )


def _matching_rows(x: Source, y: Source, memory: int) -> tuple[Array, Array]:
    """Return the rows of x that y has too, and the row of y for each."""
    needed = _MATCHING_BYTES * max(x.n_samples, y.n_samples)
    for source in x, y:
        for name, keys in _row_labels(source).items():
            if name in source.sample_dims and is_streamed(keys):  # they are loaded for this
                head = pd.Index(keys[:_KEYS_TRIED].values)
                needed += keys.size * head.memory_usage(deep=True) // len(head)
    if needed > memory:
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
    if not len(rows := np.flatnonzero(~np.isnan(found))):
        raise InputError(f"y has none of the samples of x, such as {describe_sample(x, 0)}: label both alike")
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
    if not (_row_labels(x) and _row_labels(y)) or (_only_numbered(x) and _only_numbered(y)):
        if x.sample_shape != y.sample_shape:
            raise InputError(
                f"x has {x.n_samples} samples and y {y.n_samples}, which with no labels to join them by must "
                "be as many: give both a time coordinate, name a table's key in `dim`, or give the same "
                "samples"
            )
        _refuse_moved_keys(x, y)
        return x, y, 0
    if _same_labels(x, y):
        return x, y, 0
    if _only_numbered(x) or _only_numbered(y):
        _refuse_moved_keys(x, y)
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
