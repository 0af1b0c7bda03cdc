"""Which variables are data, which are labels, and which dimensions hold samples, by the CF conventions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from streampca.errors import InputError
from streampca.readers.request import Request, listing

# Stored or xarray variables: anything with `dims`, `shape`, `dtype` and `attrs`.
Variables: TypeAlias = Mapping[Any, Any]

_LABEL_LINKS = ("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures", "mesh")
_MESH_LINKS = ("node_coordinates", "edge_coordinates", "face_coordinates")
_OTHER_LINKS = ("ancillary_variables", "formula_terms", "geometry")
_TIME_NAMES = ("time", "valid_time", "times", "date", "datetime", "time_counter", "timestep")
_DEGREES = re.compile(r"degrees?[ _]?(north|east|n|e)$", re.IGNORECASE)
_BOUNDS_NAME = re.compile(r".*_(bnds|bounds)$")


def links(variable: Any, attributes: Iterable[str]) -> list[str]:
    """The names of other variables that these attributes mention."""
    encoding = getattr(variable, "encoding", {})
    names = []
    for attribute in attributes:
        text = variable.attrs.get(attribute, encoding.get(attribute))
        if isinstance(text, str):
            # Before a colon stands a role, except in grid_mapping, where it is a variable.
            names += re.sub(":" if attribute == "grid_mapping" else r"\S+:", " ", text).split()
    return names


def has_time_units(variable: Any) -> bool:
    return " since " in str(variable.attrs.get("units", "")).lower()


def holds_dates(variable: Any) -> bool:
    if variable.dtype.kind == "O" and getattr(variable, "size", 0):
        return hasattr(variable[(0,) * variable.ndim].values.item(), "calendar")
    return variable.dtype.kind == "M" or has_time_units(variable)


def is_time(name: Any, variable: Any) -> bool:
    if str(name).lower() in _TIME_NAMES:
        return True
    if variable is None:
        return False
    marks = str(variable.attrs.get("axis")), str(variable.attrs.get("standard_name"))
    return marks[0] == "T" or marks[1] == "time" or holds_dates(variable)


def is_horizontal(name: Any, variable: Any) -> bool:
    if str(name).lower() in ("lat", "lon", "latitude", "longitude"):
        return True
    return variable is not None and bool(_DEGREES.match(str(variable.attrs.get("units", ""))))


def time_dim(dims: Sequence[Any], variables: Variables, labels: Iterable[Any] = ()) -> Any:
    """The time axis among `dims`: known by its own coordinate, or else by a label along it."""
    timed = [dim for dim in dims if is_time(dim, variables.get(dim))]
    if timed:
        return "time" if "time" in timed else timed[0]
    others = (variables[name] for name in labels if name in variables)
    return next(
        (v.dims[0] for v in others if len(v.dims) == 1 and v.dims[0] in dims and holds_dates(v)), None
    )


def _candidates(variables: Variables, coordinates: Iterable[Any]) -> list[Any]:
    described = set(coordinates)
    for variable in variables.values():
        connectivity = [name for name in variable.attrs if str(name).endswith("_connectivity")]
        described.update(links(variable, (*_LABEL_LINKS, *_MESH_LINKS, *_OTHER_LINKS, *connectivity)))
    return [
        name
        for name, variable in variables.items()
        if name not in described
        and variable.dims
        and name not in variable.dims
        and variable.dtype.kind in "fiubc"
        and not {"cf_role", "grid_mapping_name"} & set(variable.attrs)
        and not (is_horizontal(name, variable) or has_time_units(variable) or _BOUNDS_NAME.match(str(name)))
    ]


def choose_data(
    variables: Variables, request: Request, where: str, *, several: bool, coordinates: Iterable[Any] = ()
) -> list[Any]:
    """The names of the variables to analyse. Unless `several`, the choice must be asked for or be plain."""
    if request.variables:
        for name in request.variables:
            if name not in variables:
                found = listing(_candidates(variables, coordinates))
                raise InputError(f"{where} has no variable {name!r}: its data variables are {found}")
        return list(request.variables)
    names = _candidates(variables, coordinates)
    sample_dims = set(request.dims or ())
    if not sample_dims:
        dims = list(dict.fromkeys(dim for name in names for dim in variables[name].dims))
        sample_dims = {time_dim(dims, variables)}
    names = [name for name in names if sample_dims <= set(variables[name].dims)] or names
    names = [name for name in names if len(variables[name].dims) > len(sample_dims)] or names
    if not names:
        raise InputError(
            f"{where} has no numeric data variable: name one of {listing(variables)} in variables="
        )
    if len(names) > 1 and not several:
        raise InputError(f"{where} has several data variables: choose from {listing(names)} with variables=")
    return names


def label_names(variables: Variables, data: Sequence[Any], coordinates: Iterable[Any] = ()) -> list[Any]:
    """The variables that describe `data`: coordinates, bounds, grid mappings and cell measures."""
    found: dict[Any, None] = {}
    dims = [dim for name in data for dim in variables[name].dims]
    queue = [*dims, *(name for name in coordinates if set(variables[name].dims) <= set(dims))]
    for name in data:
        queue += links(variables[name], _LABEL_LINKS)
    for name in queue:
        if name not in found and name not in data and name in variables:
            found[name] = None
            queue += links(variables[name], ("bounds", "climatology", *_MESH_LINKS))
    return list(found)


def sample_dims(
    fields: Mapping[Any, Sequence[Any]], request: Request, variables: Variables, labels: Iterable[Any]
) -> tuple[Any, ...]:
    """The sample dimensions of variables that have these dimensions."""
    first = next(iter(fields.values()))
    features = request.feature_dims
    if features is not None and set(features) <= {dim for dims in fields.values() for dim in dims}:
        others = [dim for dim in first if dim not in features]
        asked = [dim for dim in request.dims or () if dim in others]
        chosen = (*(dim for dim in others if dim not in asked), *asked)
    elif request.dims and (features is None or set(request.dims) <= set(first)):
        chosen = request.dims
    else:
        shared = [dim for dim in first if all(dim in dims for dims in fields.values())] or list(first)
        time = time_dim(shared, variables, labels)
        chosen = tuple(shared[:1]) if time is None else (time,)
    for name, dims in fields.items():
        if len(set(dims)) < len(dims):
            raise InputError(f"{name!r} has a dimension twice, in {tuple(dims)}: rename one of them")
        for dim in chosen:
            if dim not in dims:
                raise InputError(f"{name!r} has no dimension {dim!r}: set dim= to one of {listing(dims)}")
    return chosen
