"""Values packed for the journey between workers, without what every worker holds already."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np

from streampca.typing import Array

_LARGE_BYTES = 1 << 14


class Shared:
    """Objects that a parcel only refers to, as its receiver has the same ones in the same order."""

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        self.objects = list({id(value): value for value in objects}.values())
        self.places = {id(value): place for place, value in enumerate(self.objects)}

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (self.objects,)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, shared: Shared) -> None:
        super().__init__(file)
        self.places, self.first_own = dict(shared.places), len(shared.objects)
        self.arrays: list[Array] = []

    def persistent_id(self, value: Any) -> int | None:
        place = self.places.get(id(value))
        if place is None and type(value) is np.ndarray and value.nbytes >= _LARGE_BYTES:
            place = self.places[id(value)] = self.first_own + len(self.arrays)
            self.arrays.append(value)
        return place


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: Parcel, shared: Shared) -> None:
        super().__init__(io.BytesIO(parcel.header))
        self.shared, self.arrays = shared.objects, parcel.arrays

    def persistent_load(self, place: int) -> Any:
        return self.shared[place] if place < len(self.shared) else self.arrays[place - len(self.shared)]


class Parcel:
    """Its large arrays are never copied. The scheduler need not open it, and no log shows what it holds."""

    def __init__(self, value: Any, shared: Shared | None = None) -> None:
        packer = _Packer(file := io.BytesIO(), shared or Shared())
        packer.dump(value)
        self.header, self.arrays = file.getvalue(), packer.arrays

    def open(self, shared: Shared | None = None) -> Any:
        return _Unpacker(self, shared or Shared()).load()

    @cached_property
    def contents(self) -> Any:
        """For a parcel that many tasks read: opened once in each process."""
        return self.open()

    def __getstate__(self) -> dict[str, Any]:
        return {"header": self.header, "arrays": self.arrays}

    def __sizeof__(self) -> int:
        return len(self.header) + sum(array.nbytes for array in self.arrays)
