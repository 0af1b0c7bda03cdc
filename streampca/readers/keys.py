"""The option `labels`, and columns of a file that look like keys but would be analysed as measurements."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.readers.source import Source, format_names
from streampca.readers.tables import HEAD_ROWS
from streampca.typing import Array

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_TIMES = ("year", "date", "timestamp")  # which may have a fraction
_LEAST_ROWS = 8  # fewer whole numbers may count upward by chance
_MOST_VALUES = 1 << 19


def _named_as_key(name: str, whole: bool) -> bool:
    """Whether a column has a name such as "year" or, if it holds `whole` numbers, such as "userId"."""
    words = [word.lower() for word in _WORD.findall(name)]
    if len(words) == 1:
        return words[0] in _TIMES or (whole and words[0] in ("id", "month", "day"))
    return whole and bool(words) and "per" not in words and (words[-1] in ("id", *_TIMES) or words[0] == "id")


def _count_upward(values: Array) -> Array:
    """For each column, whether it never repeats or falls, and mostly rises by one.

    A sorted measurement has ties, or else larger steps.
    """
    steps = np.diff(values, axis=0)
    counts = (steps > 0).all(axis=0) & (2 * (steps == 1).sum(axis=0) > len(steps))
    return np.asarray(counts & (len(values) >= _LEAST_ROWS))


def key_columns(source: Source) -> list[str]:
    """The features of a table in files that look like keys, going by its first rows."""
    field, labels = source.fields[0], source.labels
    if not (source.from_table_files and source.n_samples) or labels is None:
        return []
    names = labels.variables["feature"].values.tolist()
    if not isinstance(names[0], str):  # the items of embeddings
        return []
    values = np.asarray(field.array[: np.clip(_MOST_VALUES // len(names), _LEAST_ROWS, HEAD_ROWS)], float)
    values = np.where(np.isfinite(values), values, np.nan)
    whole = ~(values % 1 > 0).any(axis=0)
    counts = whole & _count_upward(values)
    return [name for i, name in enumerate(names) if counts[i] or _named_as_key(name, whole[i])]


def check_no_keys(keys: Sequence[str], labels: Collection[Any]) -> None:
    """Refuse to fit columns that look like keys. `labels` is the option as it was given."""
    if keys:
        advice = [*labels, *keys]
        subject, them = (
            ("column {} looks like a key", "it") if len(keys) == 1 else ("columns {} look like keys", "them")
        )
        raise InputError(
            f"the {subject.format(format_names(keys))}, and would be analysed as data: carry {them} "
            f"along with labels={advice if advice[1:] else advice[0]!r}, or name all the columns to analyse "
            "in variables="
        )


def with_labels(source: Source, names: Collection[Any], *, required: bool) -> Source:
    """Make labels of any annotations that are named, and check that the other names are labels already."""
    for name in names:
        labels, dim = source.labels, next(iter(source.sample_dims), "")
        if labels is not None and (
            name in labels.variables or {str(name), f"{name}_label"} & {*source.carried}
        ):
            continue
        if labels is not None and (read := source.annotations.get((dim, name))):
            source = replace(source, labels=labels.assign_coords({name: (dim, read())}))
        elif required:
            known = [] if labels is None else [label for label in labels.variables if label != "feature"]
            known += [other for along, other in source.annotations if along == dim]
            known += [] if labels is None or "feature" not in labels else labels["feature"].values.tolist()
            if name in known:  # as floats, its keys may have lost digits
                raise InputError(f"the column {name!r} was opened as data: give `labels` to sp.open too")
            raise InputError(
                f"the data has no column {name!r} to carry, only {format_names(known)}: correct `labels`"
            )
    return source
