"""Turning objects into plain values and back, without pickling.

A `Schema` turns objects into a tree of `Node`s, by a table that names and types every field. `to_json` turns
that tree into JSON, with references to its arrays. `CompressedIntegers` holds long sequences compactly.
"""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np

from streampca.typing import Array

PAGE = 1 << 18  # integers that are compressed together; the format fixes it
_PLAIN = (NoneType, bool, int, float, str, np.ndarray)
# What may stand for each type: whole numbers serve as floats, and the file has one kind of sequence.
_ACCEPTED: dict[Any, Any] = {float: (float, int), list: (list, tuple), tuple: (list, tuple), dict: Mapping}


@dataclass
class Node:
    """One stored object, under the names that the file uses. A field that is absent is null."""

    record: str
    fields: dict[str, Any]


def to_json(tree: Any, store: Callable[[Array], Any]) -> Any:
    """Convert a tree to the types that JSON has. `store` keeps an array, and returns a reference to it."""

    def convert(value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Node):
            fields = {name: convert(item) for name, item in value.fields.items() if item is not None}
            return {"$record": value.record, **fields}
        if isinstance(value, np.ndarray):
            return {"$array": store(value)}
        if isinstance(value, dict):
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: convert(item) for key, item in value.items()}
            return {"$pairs": [[convert(key), convert(item)] for key, item in value.items()]}
        items = [convert(item) for item in value]
        return {"$tuple": items} if isinstance(value, tuple) else items

    return convert(tree)


def from_json(document: Any, fetch: Callable[[Any], Array]) -> Any:
    """Restore the tree that `to_json` was given. `fetch` returns the array of a reference."""

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [convert(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "$record" in value:
            fields = {name: convert(item) for name, item in value.items() if name != "$record"}
            return Node(value["$record"], fields)
        if "$array" in value:
            return fetch(value["$array"])
        if "$float" in value:
            return float(value["$float"])
        if "$tuple" in value:
            return tuple(convert(value["$tuple"]))
        if "$pairs" in value:
            return dict(convert(value["$pairs"]))
        return {key: convert(item) for key, item in value.items()}

    return convert(document)


def _identity(value: Any) -> Any:
    return value


class UnknownName(LookupError):
    """The tree has a record or a field that the schema lacks."""


@dataclass(frozen=True)
class RecordField:
    """How one attribute of an object is stored.

    Attributes
    ----------
    name
        What the file calls it.
    type
        An annotation built from None, bool, int, float, str, arrays, the classes of other records, `list`,
        `tuple`, `dict` and unions. `Any` is any of those.
    meaning
        Its description in docs/model-file.md.
    attribute
        Where the object holds it, if not under `name`. "part.name" reaches into one of `Record.parts`.
    store, restore
        Convert the attribute's value to `type` and back, where the two differ.
    """

    name: str
    type: Any
    meaning: str = ""
    attribute: str = ""
    store: Callable[[Any], Any] = _identity
    restore: Callable[[Any], Any] = _identity

    @property
    def path(self) -> str:
        return self.attribute or self.name


@dataclass(frozen=True)
class Record:
    """How the objects of one class are stored.

    Attributes
    ----------
    name
        What the file calls them.
    kind
        The class, whose constructor must take the attributes by name.
    parts
        The class of each attribute whose own fields this record holds, so that the file is flat.
    transient
        The attributes that are not stored, and take their defaults on loading.
    flush
        Is called before storing, to move whatever the transient attributes hold into the stored ones.
    """

    name: str
    kind: type
    meaning: str
    fields: Sequence[RecordField]
    parts: Mapping[str, type] = dataclasses.field(default_factory=dict)
    transient: Sequence[str] = ()
    flush: Callable[[Any], Any] = _identity

    @classmethod
    def mirroring(cls, kind: type) -> Record:
        """A record with the class's own names, for files that only the same code will read."""
        fields = [RecordField(name, Any) for name in attributes_of(kind)]
        return cls(f"{kind.__module__}.{kind.__qualname__}", kind, "", fields)

    def build(self, values: dict[str, Any]) -> Any:
        """Construct the object from a value for each field's path."""
        for part, kind in self.parts.items():
            paths = [path for path in values if path.startswith(f"{part}.")]
            values[part] = kind(**{path.removeprefix(f"{part}."): values.pop(path) for path in paths})
        return self.kind(**values)


def attributes_of(kind: Any) -> list[str]:
    """The fields of a dataclass or a named tuple."""
    return list(getattr(kind, "_fields", None) or (field.name for field in dataclasses.fields(kind)))


@cache
def alternatives(annotation: Any) -> tuple[tuple[Any, tuple[Any, ...]], ...]:
    """The class and the arguments of each member of a union, or of the one type."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return tuple((_class_of(member), get_args(member)) for member in members)


def _class_of(annotation: Any) -> Any:
    """The class that an annotation names, through any `type` alias, as `NDArray` is from NumPy 2.5."""
    origin = get_origin(annotation) or annotation
    return _class_of(origin.__value__) if hasattr(origin, "__value__") else origin


def _convert_items(value: Any, arguments: tuple[Any, ...], convert: Callable[[Any, Any], Any]) -> Any:
    """Convert the items of a container, whose annotation has these arguments, into a dict or a list."""
    if isinstance(value, Mapping):
        keys, items = arguments or (Any, Any)
        return {convert(key, keys): convert(item, items) for key, item in value.items()}
    if len(arguments) > 1 and arguments[1] is not ...:
        return [convert(item, annotation) for item, annotation in zip(value, arguments, strict=True)]
    return [convert(item, arguments[0] if arguments else Any) for item in value]


@cache
def _match(kind: Any, annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The first of the `alternatives` that accepts a value of this class."""
    for wanted, arguments in alternatives(annotation):
        if wanted is Any or issubclass(kind, _ACCEPTED.get(wanted, wanted)):
            return wanted, arguments
    raise TypeError(f"a {kind.__name__} is not a {annotation}")


class Schema:
    """A set of records. Only their classes are ever rebuilt, and types are checked in both directions."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.by_name = {record.name: record for record in records}
        self.by_class = {record.kind: record for record in self.by_name.values()}

    def encode(self, value: Any, annotation: Any = Any) -> Any:
        """Turn a value of the annotated type into a tree."""
        if isinstance(value, np.generic):
            value = value.item()
        kind: Any = type(value)
        wanted, arguments = _match(kind, annotation)
        if isinstance(value, _PLAIN):
            return value
        if (record := self.by_class.get(kind)) is not None:
            record.flush(value)
            values = {field.path: attrgetter(field.path)(value) for field in record.fields}
            return self.encode_fields(record.name, record.fields, values)
        if not isinstance(value, Mapping | list) and kind is not tuple:
            raise TypeError(f"a {type(value).__name__} cannot be stored")
        items = _convert_items(value, arguments, self.encode)
        return tuple(items) if wanted is Any and isinstance(value, tuple) else items

    def decode(self, tree: Any, annotation: Any = Any) -> Any:
        """Turn a tree into a value of the annotated type."""
        if isinstance(tree, Node) and tree.record not in self.by_name:
            raise UnknownName(f"the record {tree.record!r}")
        kind: Any = self.by_name[tree.record].kind if isinstance(tree, Node) else type(tree)
        wanted, arguments = _match(kind, annotation)
        if isinstance(tree, _PLAIN):
            return tree
        if isinstance(tree, Node):
            record = self.by_name[tree.record]
            return record.build(self.decode_fields(tree, record.fields))
        items = _convert_items(tree, arguments, self.decode)
        return tuple(items) if (kind if wanted is Any else wanted) is tuple else items

    def encode_fields(self, name: str, fields: Sequence[RecordField], values: Mapping[str, Any]) -> Node:
        """Encode values, given by each field's path, as the record `name`."""
        if unknown := values.keys() - {field.path for field in fields}:
            raise TypeError(f"the record {name!r} has no field for {sorted(unknown)}")
        encoded = {}
        for field in fields:
            try:
                encoded[field.name] = self.encode(field.store(values.get(field.path)), field.type)
            except TypeError as error:
                raise TypeError(f"{name}.{field.name}: {error}") from None
        return Node(name, encoded)

    def decode_fields(self, node: Node, fields: Sequence[RecordField]) -> dict[str, Any]:
        """Decode every field of a node, and return the values by their paths."""
        if unknown := node.fields.keys() - {field.name for field in fields}:
            raise UnknownName(f"the field {min(unknown)!r} of {node.record!r}")
        decoded = {}
        for field in fields:
            try:
                decoded[field.path] = field.restore(self.decode(node.fields.get(field.name), field.type))
            except TypeError as error:
                raise TypeError(f"{node.record}.{field.name}: {error}") from None
        return decoded


def _encode_page(values: Array) -> Array:
    differences = np.diff(values, prepend=0)
    starts = np.flatnonzero(np.append(True, differences[1:] != differences[:-1]))
    runs = np.concatenate([differences[starts], np.diff(starts, append=len(differences))]).astype("<i8")
    return np.frombuffer(zlib.compress(runs.tobytes(), 1), np.uint8)


def decode_page(page: Array) -> Array:
    """The integers in one page of a `CompressedIntegers`."""
    differences, repeats = np.frombuffer(zlib.decompress(page.tobytes()), "<i8").reshape(2, -1)
    return np.cumsum(np.repeat(differences, repeats))


@dataclass(frozen=True, eq=False)
class CompressedIntegers:
    """An immutable sequence of int64, which takes a few bytes if it is evenly spaced, as times often are.

    Each page holds the run-length coded differences, compressed by zlib. Iterating gives the decoded pages.
    """

    pages: tuple[Array, ...] = ()
    count: int = 0

    @classmethod
    def of(cls, values: Array) -> CompressedIntegers:
        pages = (_encode_page(values[start : start + PAGE]) for start in range(0, len(values), PAGE))
        return cls(tuple(pages), len(values))

    def extended(self, values: Array) -> CompressedIntegers:
        """This sequence followed by `values`. Only its last page is encoded again."""
        n_full, room = self.count // PAGE, -self.count % PAGE
        last = self.of(np.concatenate([*map(decode_page, self.pages[n_full:]), values[:room]]))
        pages = (*self.pages[:n_full], *last.pages, *self.of(values[room:]).pages)
        return CompressedIntegers(pages, self.count + len(values))

    def __iter__(self) -> Iterator[Array]:
        return map(decode_page, self.pages)

    def __getitem__(self, index: slice) -> Array:
        """Decode `start:stop`, both of which must be given."""
        first = index.start // PAGE
        pages = map(decode_page, self.pages[first : -(-index.stop // PAGE)])
        values = np.concatenate([np.empty(0, np.int64), *pages])
        return values[index.start - first * PAGE : index.stop - first * PAGE]

    def to_array(self) -> Array:
        return self[0 : self.count]
