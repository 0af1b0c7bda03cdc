"""What the caller asked of a reader, checked once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from streampca.errors import InputError

_MOST_LISTED = 30
_CHOICES: dict[str, tuple[Any, ...]] = {  # each with its default first
    "duplicates": ("raise", "first", "last", "keep"),
    "valid_range": (True, False),
    "absent_chunks": (None, "fill", "missing"),
    "header": (None, True, False),
}


class NoSuchVariable(InputError):
    """The data lacks a variable or column that was asked for."""


class SeveralVariables(InputError):
    """A file has several variables, and none was asked for."""


class NoRows(InputError):
    """A text file has a header at most."""


class AbsentChunks(InputError):
    """A store lacks chunks, and leaves unclear what they hold."""


class Request(NamedTuple):
    variables: tuple[Any, ...] | None
    dims: tuple[Any, ...] | None
    feature_dims: tuple[Any, ...] | None
    group: str | None
    duplicates: str
    valid_range: bool
    absent_chunks: str | None
    header: bool | None
    growing: bool = False

    def check(self) -> None:
        for option, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, option), Hashable) or value not in choices:
                raise InputError(f"{option}={value!r} is not known: use one of {listing(choices)}")

    @property
    def key(self) -> Any:
        """The column that labels a table's rows, and so is no feature."""
        return self.dims[0] if self.dims and len(self.dims) == 1 else None

    @property
    def options(self) -> Mapping[str, Any]:
        """The reader options that are not at their defaults."""
        defaults = {"group": None} | {option: choices[0] for option, choices in _CHOICES.items()}
        return {name: getattr(self, name) for name in defaults if getattr(self, name) != defaults[name]}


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


def listing(names: Iterable[Any]) -> str:
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + rest or "none"
