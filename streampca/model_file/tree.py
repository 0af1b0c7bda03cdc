"""A tree of named records, plain values and arrays, and its form in JSON. Nothing is pickled."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.typing import Array


@dataclass
class Node:
    """One record, under the names that the file uses. A field that is absent is null."""

    record: str
    fields: dict[str, Any]


def to_json(tree: Any, store: Callable[[Array], Any]) -> Any:
    """The tree in the types that JSON has. `store` keeps an array, and returns a reference to it."""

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
    """The tree that `to_json` was given. `fetch` returns the array of a reference."""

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
