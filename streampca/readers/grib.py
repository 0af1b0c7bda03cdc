"""GRIB files, through cfgrib.

cfgrib's xarray engine leaves out any parameter whose levels or times differ from the first one's. So the
messages are indexed once, in memory, and each parameter is described by itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import cfgrib
import numpy as np
from cfgrib.xarray_plugin import ECCODES_LOCK  # indexing switches a process-wide mode of ecCodes

from streampca.errors import InputError
from streampca.readers.engines import LibraryVariable
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.lazy import SCRATCH_BYTES, ExpandedArray, LazyArray, Region, as_lazy, block_keys
from streampca.readers.variables import DictGroup, Group, refuse_group
from streampca.typing import Array

Variables = dict[str, LibraryVariable]


class _GribArray(LazyArray):
    """The messages of one parameter. The last `n_grid` axes lie within a message, which is decoded whole."""

    def __init__(self, file: File, messages: Any, n_grid: int) -> None:
        self.file, self.messages, self.n_outer = file, messages, len(messages.shape) - n_grid
        self.shape, self.dtype = tuple(messages.shape), np.dtype(messages.dtype)

    def read_into(self, region: Region, out: Array) -> None:
        self.file.check_unchanged()
        # cfgrib holds the whole of each message that it is asked for, however little of it is wanted.
        count = max(1, SCRATCH_BYTES // (prod(self.shape[self.n_outer :]) * self.dtype.itemsize))
        for key in block_keys(out.shape[: self.n_outer], count):
            part: list[Any] = list(region)
            for axis, item in enumerate(() if key == (...,) else key):
                taken = range(region[axis].start, region[axis].stop)[item]
                part[axis] = taken if isinstance(taken, int) else slice(taken.start, taken.stop)
            with wrap_io_errors(self.file.name), ECCODES_LOCK:
                out[key] = self.messages[tuple(part)]


def _hypercubes(index: Any, suffix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Describe one parameter's messages. If they are of several kinds, each has a suffix for its name."""
    try:
        dataset = cfgrib.open_from_index(index, errors="raise")
    except cfgrib.DatasetBuildError as error:
        key = error.args[1]
        for value in index[key]:
            yield from _hypercubes(index.subindex({key: value}), f"{suffix}_{value}")
    else:
        yield suffix, dataset, index


def _variables(file: File, dataset: Any) -> tuple[str, Variables]:
    """The name of a hypercube's parameter, and that variable with its coordinates."""
    variables = {}
    for name, variable in dataset.variables.items():
        dims, array, chunks = variable.dimensions, variable.data, None
        if "GRIB_paramId" in variable.attributes:
            parameter, n_grid = name, 1 if dims[-1] == "values" else 2
            array, chunks = (
                _GribArray(file, array, n_grid),
                (1,) * (len(dims) - n_grid) + array.shape[-n_grid:],
            )
        else:
            array = np.array(array)
        attrs = {
            key: value
            for key, value in variable.attributes.items()
            if key != "dtype" and not (isinstance(value, str) and value == "unknown")
        }
        variables[name] = LibraryVariable(f"{name!r} in {file.name}", dims, array, attrs, chunks)
    # cfgrib drops the time axis of a single step, which could then not be joined with a longer file.
    if {"time", "step"}.isdisjoint(variables[parameter].dims) and "time" in variables:
        for name in variables.keys() & {parameter, "time", "valid_time"}:
            one = variables[name]
            array, chunks = ExpandedArray(as_lazy(one.array)), one.chunks and (1, *one.chunks)
            variables[name] = LibraryVariable(one.what, ("time", *one.dims), array, one.attrs, chunks)
    return parameter, variables


class _GribGroup(DictGroup):
    """All the parameters of a file. Which coordinates hold is known only once some are chosen."""

    def __init__(self, file: File, index: Any) -> None:
        self.file, self.indexes = file, {}
        self.labels: dict[str, Variables] = {}
        data = {}
        for number in index["paramId"]:
            for suffix, dataset, messages in _hypercubes(index.subindex(paramId=number)):
                parameter, variables = _variables(file, dataset)
                name = parameter + suffix
                name += f"_{number}" if name in data else ""
                data[name] = variables.pop(parameter)
                self.labels[name], self.indexes[name] = variables, messages
        super().__init__({k: v for labels in self.labels.values() for k, v in labels.items()} | data)

    def _check_repeats(self, name: str) -> None:
        """Refuse messages that share all their coordinates and differ. cfgrib would take the first."""
        index = self.indexes[name]
        for _, (first, *others) in index.iter_index():
            for other in others:
                with ECCODES_LOCK:
                    ours, theirs = index.get_field(first), index.get_field(other)
                    if not np.array_equal(ours["values"], theirs["values"]):
                        raise InputError(
                            f"{self.file.name} has {name!r} twice for {ours['dataDate']} "
                            f"{ours['dataTime']:04}, with different values: keep one with grib_copy, or pass "
                            "xarray.open_dataset(path), which takes the first"
                        )

    def narrowed(self, names: Sequence[str]) -> Group:
        labels: Variables = {}
        own_scalars = set()
        for name in self.labels.keys() & names:
            self._check_repeats(name)
            for key, label in self.labels[name].items():
                known = labels.setdefault(key, label)
                if known.dims == label.dims and np.array_equal(known.load(), label.load()):
                    continue
                if known.dims or label.dims:
                    raise InputError(
                        f"the variables {list(names)} of {self.file.name} differ in {key!r}: "
                        "choose those that share it with variables="
                    )
                own_scalars.add(key)  # such as the heights of a temperature and a wind
        kept: Mapping[str, Any] = {key: label for key, label in labels.items() if key not in own_scalars}
        return DictGroup({**kept, **{name: self[name] for name in names}})


@contextmanager
def open_grib(file: File, group: str | None) -> Iterator[Group]:
    """Open a GRIB file. No index is written beside it."""
    refuse_group(file, "GRIB", group)
    if file.remote:
        raise InputError(f"{file.name} is GRIB, which cfgrib reads only from a disk: download or unpack it")
    # By default a damaged message is passed over, which would lose a step in silence.
    stream = cfgrib.FileStream(file.path, errors="raise")
    with wrap_io_errors(f"{file.name} as GRIB"), ECCODES_LOCK:
        index = cfgrib.FieldsetIndex.from_fieldset(stream, cfgrib.compute_index_keys(), cfgrib.COMPUTED_KEYS)
        variables = _GribGroup(file, index)
    yield variables
