"""States as JSON and named arrays, with no pickle: only listed dataclasses are ever rebuilt."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError


class Packer:
    """Attributes:
    arrays: the arrays met so far, by name.
    outside: objects that the caller stores itself, by name.
    """

    def __init__(self, outside: Mapping[str, Any]) -> None:
        self.arrays: dict[str, Array] = {}
        self._known = {id(value): {"outside": name} for name, value in outside.items()}

    def pack(self, value: Any, name: str) -> Any:
        if id(value) in self._known:
            return self._known[id(value)]
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.ndarray):
            if not value.size:
                return {"empty": [list(value.shape), value.dtype.name]}
            self.arrays[name] = value
            return self._known.setdefault(id(value), {"array": name})
        if is_dataclass(value):
            members = {
                field.name: self.pack(getattr(value, field.name), f"{name}_{field.name}")
                for field in fields(value)
            }
            return {type(value).__name__: members}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            members = {key: self.pack(getattr(value, key), f"{name}_{key}") for key in value._fields}
            return {type(value).__name__: members}
        if isinstance(value, Mapping):
            return {
                "dict": {
                    key: self.pack(item, f"{name}_{number}")
                    for number, (key, item) in enumerate(value.items())
                }
            }
        if isinstance(value, list | tuple):
            items = [self.pack(item, f"{name}_{number}") for number, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        raise TypeError(f"a {type(value).__name__} cannot be stored")


def unpack(
    packed: Any, array: Callable[[str], Array], outside: Mapping[str, Any], kinds: Iterable[type]
) -> Any:
    classes = {kind.__name__: kind for kind in kinds}

    def rebuild(node: Any) -> Any:
        if isinstance(node, list):
            return [rebuild(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        match tag:
            case "outside":
                return outside[content]
            case "float":
                return float(content)
            case "empty":
                return np.empty((*content[0],), content[1])
            case "array":
                return array(content)
            case "tuple":
                return tuple(rebuild(content))
        members = {key: rebuild(item) for key, item in content.items()}
        if tag != "dict" and tag not in classes:
            raise InputError(f"the file holds a {tag}, which this version does not know: upgrade streampca")
        return members if tag == "dict" else classes[tag](**members)

    return rebuild(packed)
