"""Variables that lie in separate files, as in CMIP archives, into one source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

from streampca.errors import InputError
from streampca.readers.archive import held_variables
from streampca.readers.joining import read_arrays
from streampca.readers.labels import Label, same
from streampca.readers.lazy import thread_map
from streampca.readers.request import Request, listing
from streampca.readers.source import Source
from streampca.readers.storage import File


def read_variables(files: Sequence[File], kinds: Sequence[str], request: Request) -> Source:
    """Where the first file lacks some of the variables, each is joined from the files that hold it."""
    names = request.variables or ()
    if len(files) < 2 or len(names) < 2 or set(names) <= held_variables(files[0], kinds[0], request):
        return read_arrays(files, kinds, request)
    held = thread_map(
        lambda pair: held_variables(*pair, request), zip(files, kinds, strict=True), files[0].remote
    )
    for file, found in zip(files, held, strict=True):
        if found.isdisjoint(names):
            raise InputError(f"{file.name} has none of the variables {listing(names)}: leave it out")
    sources = []
    for name in names:
        if not (own := [number for number, found in enumerate(held) if name in found]):
            raise InputError(f"no file has the variable {name!r}: add its files, or leave it out")
        alone = request._replace(variables=(name,))
        sources.append(read_arrays([files[i] for i in own], [kinds[i] for i in own], alone))
    return replace(
        sources[0],
        fields=tuple(source.fields[0] for source in sources),
        labels=_shared_labels(sources),
        paths=tuple(file.name for file in files),
        notes=sum((Counter(source.notes) for source in sources), Counter[str]()),
        parts=(),  # no one file holds a whole sample
    )


def _shared_labels(sources: Sequence[Source]) -> xr.Dataset:
    """All the labels, less scalars that differ, such as each variable's height."""
    dims = sources[0].sample_dims
    coords: dict[Any, xr.Variable] = {}
    sizes: dict[Any, int] = {}
    own_scalars = set()
    for source in sources:
        labels = xr.Dataset() if source.labels is None else source.labels
        clashes = [*dims, *source.sample_dims] if source.sample_dims != dims else []
        for dim, size in (*labels.sizes.items(), *source.fields[0].sizes.items()):
            if sizes.setdefault(dim, size) != size:
                clashes.append(str(dim))
        for name, label in labels.variables.items():
            if same(_plain(coords.setdefault(name, label)), _plain(label)):
                continue
            if label.dims or coords[name].dims:
                clashes.append(str(name))
            own_scalars.add(name)
        if clashes and (clashes[0] in dims or clashes[0] in source.sample_dims):
            raise InputError(
                f"{clashes[0]!r} differs between the files of {sources[0].fields[0].name!r} and those of "
                f"{source.fields[0].name!r} ({_span(sources[0])}, against {_span(source)}): pass files of "
                "the same times, or open each variable and give both the same labels"
            )
        if clashes:
            raise InputError(
                f"{clashes[0]!r} differs between the files of {source.fields[0].name!r} and those of the "
                "variables before it: give all the same samples, and each grid its own dimension names"
            )
    return xr.Dataset(coords={name: label for name, label in coords.items() if name not in own_scalars})


def _span(source: Source) -> str:
    dim = source.sample_dims[0]
    if source.labels is None or dim not in source.labels.indexes or not source.n_samples:
        return f"{source.n_samples} along {dim!r}"
    index = source.labels.indexes[dim]
    return f"{len(index)} from {index[0]} to {index[-1]}"


def _plain(label: xr.Variable) -> Label:
    return Label(tuple(map(str, label.dims)), label.values, label.attrs)
