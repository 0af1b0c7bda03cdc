"""Turning objects into a tree of records and back, by a table that names and types every field."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np

from streampca.model_file.tree import Node

_PLAIN = (NoneType, bool, int, float, str, np.ndarray)
# What may stand for each type: whole numbers serve as floats, and the file has one kind of sequence.
_ACCEPTED: dict[Any, Any] = {float: (float, int), list: (list, tuple), tuple: (list, tuple), dict: Mapping}


def _same(value: Any) -> Any:
    return value


class UnknownName(LookupError):
    """The tree has a record or a field that the schema lacks."""


@dataclass(frozen=True)
class Field:
    """One field of a record.

    Attributes:
        name: what the file calls it.
        type: built from None, bool, int, float, str, arrays, the classes of other records, `list`, `tuple`,
            `dict` and unions. `Any` is any of those.
        attribute: where the object holds it, if not under `name`. "part.name" reaches into a part.
        store, restore: between the attribute's value and one of `type`, where they differ.
    """

    name: str
    type: Any
    meaning: str = ""
    attribute: str = ""
    store: Callable[[Any], Any] = _same
    restore: Callable[[Any], Any] = _same

    @property
    def path(self) -> str:
        return self.attribute or self.name


@dataclass(frozen=True)
class Record:
    """How the objects of one class are stored.

    Attributes:
        name: what the file calls them.
        parts: the class of each attribute whose own fields this record holds, so that the file is flat.
        transient: attributes that are not stored, and take their defaults on loading.
        flush: moves into the stored attributes whatever the transient ones hold.
    """

    name: str
    kind: type
    meaning: str
    fields: Sequence[Field]
    parts: Mapping[str, type] = field(default_factory=dict)
    transient: Sequence[str] = ()
    flush: Callable[[Any], Any] = _same

    @classmethod
    def mirroring(cls, kind: type) -> Record:
        """A record with the class's own names, for files that only the same code will read."""
        fields = [Field(name, Any) for name in attributes_of(kind)]
        return cls(f"{kind.__module__}.{kind.__qualname__}", kind, "", fields)

    def build(self, values: dict[str, Any]) -> Any:
        """The object, from a value for each field's path."""
        for part, kind in self.parts.items():
            paths = [path for path in values if path.startswith(f"{part}.")]
            values[part] = kind(**{path.removeprefix(f"{part}."): values.pop(path) for path in paths})
        return self.kind(**values)


def attributes_of(kind: Any) -> list[str]:
    """The fields of a dataclass or a named tuple."""
    return list(getattr(kind, "_fields", None) or (each.name for each in dataclasses.fields(kind)))


@cache
def alternatives(annotation: Any) -> tuple[tuple[Any, tuple[Any, ...]], ...]:
    """The class and the arguments of each member of a union, or of the one type."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return tuple((get_origin(member) or member, get_args(member)) for member in members)


def _convert_items(value: Any, arguments: tuple[Any, ...], convert: Callable[[Any, Any], Any]) -> Any:
    """A dict or a list of the converted items."""
    if isinstance(value, Mapping):
        keys, items = arguments or (Any, Any)
        return {convert(key, keys): convert(item, items) for key, item in value.items()}
    if len(arguments) > 1 and arguments[1] is not ...:
        return [convert(item, each) for item, each in zip(value, arguments, strict=True)]
    each = arguments[0] if arguments else Any
    return [convert(item, each) for item in value]


@cache
def _match(kind: Any, annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The alternative that a value of this class takes."""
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
        if isinstance(value, np.generic):
            value = value.item()
        kind: Any = type(value)
        wanted, arguments = _match(kind, annotation)
        if isinstance(value, _PLAIN):
            return value
        if (record := self.by_class.get(kind)) is not None:
            record.flush(value)
            values = {each.path: attrgetter(each.path)(value) for each in record.fields}
            return self.encode_fields(record.name, record.fields, values)
        if not isinstance(value, Mapping | list) and kind is not tuple:
            raise TypeError(f"a {type(value).__name__} cannot be stored")
        items = _convert_items(value, arguments, self.encode)
        return tuple(items) if wanted is Any and isinstance(value, tuple) else items

    def decode(self, tree: Any, annotation: Any = Any) -> Any:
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

    def encode_fields(self, name: str, fields: Sequence[Field], values: Mapping[str, Any]) -> Node:
        """A record of the values, which are given by each field's path."""
        if unknown := values.keys() - {each.path for each in fields}:
            raise TypeError(f"the record {name!r} has no field for {sorted(unknown)}")
        encoded = {}
        for each in fields:
            try:
                encoded[each.name] = self.encode(each.store(values.get(each.path)), each.type)
            except TypeError as error:
                raise TypeError(f"{name}.{each.name}: {error}") from None
        return Node(name, encoded)

    def decode_fields(self, node: Node, fields: Sequence[Field]) -> dict[str, Any]:
        """The value of every field, by its path."""
        if unknown := node.fields.keys() - {each.name for each in fields}:
            raise UnknownName(f"the field {min(unknown)!r} of {node.record!r}")
        decoded = {}
        for each in fields:
            try:
                decoded[each.path] = each.restore(self.decode(node.fields.get(each.name), each.type))
            except TypeError as error:
                raise TypeError(f"{node.record}.{each.name}: {error}") from None
        return decoded
