"""Options that may be a pair, with one value for each field."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streampca.errors import InputError
from streampca.models.options import ModelOptions, is_number

NAMES = ("x", "y")
_PLAIN = (type(None), str, int, float, list, tuple)
PAIRED = (
    "n_pca",
    "dim",
    "variables",
    "labels",
    "sel",
    "months",
    "average",
    "center",
    "standardize",
    "weights",
    "climatology",
    "harmonics",
    "base_period",
    "detrend",
    "missing",
)
_NEVER_LISTS = ("n_pca", "sel", "average", "center", "standardize", "harmonics", "detrend", "missing")


@contextmanager
def naming(field: int) -> Iterator[None]:
    """Say which field an error is about."""
    try:
        yield
    except InputError as error:
        error.args = (f"in {NAMES[field]}, {error}",)
        raise


def _is_ambiguous(name: str, first: Any, second: Any) -> bool:
    """Whether a model of one field would take the two as one value."""
    names = name in ("dim", "labels", "climatology") and isinstance(first, str) and isinstance(second, str)
    return (names or (name == "months" and is_number(first) and is_number(second))) and first != second


def _is_pair(name: str, value: Any) -> bool:
    if name in _NEVER_LISTS and isinstance(value, list):
        raise InputError(f"{name}={value!r} is a list: give one value for both fields, or a tuple of two")
    if name not in PAIRED or not isinstance(value, tuple) or len(value) != 2:
        return False
    if name == "base_period":  # one period is itself a tuple of two
        return any(isinstance(part, tuple | list | slice) for part in value)
    first, second = value
    if _is_ambiguous(name, first, second):
        raise InputError(
            f"{name}={value!r} may be for both fields, or one for each: write {list(value)!r} for both, or "
            f"{([first], [second])!r} for one each"
        )
    return True


def split_options(options: ModelOptions) -> list[dict[str, Any]]:
    """Return the options of x, and those of y."""
    pairs = {name: value if _is_pair(name, value) else (value, value) for name, value in options.items()}
    return [{name: pair[field] for name, pair in pairs.items()} for field in range(2)]


def merge_options(x: ModelOptions, y: ModelOptions) -> dict[str, Any]:
    """Undo `split_options`. `y` may hold only some of the options, and shares the others with x."""
    merged = {}
    for name, value in x.items():
        values = [value, y.get(name, value)]
        if name != "base_period":
            values = [list(own) if isinstance(own, tuple) else own for own in values]
        if all(isinstance(own, _PLAIN) for own in values) and repr(values[0]) == repr(values[1]):
            merged[name] = values[0]
        else:
            merged[name] = tuple([own] for own in values) if _is_ambiguous(name, *values) else tuple(values)
    return merged
