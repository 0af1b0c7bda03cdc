"""What names and attributes mean, by the CF conventions: data or label, time, position, and units."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from streampca.errors import InputError
from streampca.readers.request import NoSuchVariable, Request, SeveralVariables, listing

# Stored or xarray variables: anything with `dims`, `shape`, `dtype` and `attrs`.
Variables: TypeAlias = Mapping[Any, Any]

_LABEL_LINKS = ("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures", "mesh")
_MESH_LINKS = ("node_coordinates", "edge_coordinates", "face_coordinates")
_OTHER_LINKS = ("ancillary_variables", "formula_terms", "geometry")
_TIME_NAMES = ("time", "valid_time", "times", "date", "datetime", "time_counter", "timestep")
_LOOSE_TIME_NAMES = ("t", "timestamp", "year")
_AXIS_NAMES = {
    "latitude": {"lat", "latitude", "lats", "nav_lat", "xlat", "tlat", "clat", "latcell", "lat_rho"},
    "longitude": {"lon", "longitude", "lons", "long", "nav_lon", "xlong", "tlong", "clon", "lon_rho"},
}
_AXIS_UNITS = {
    "latitude": re.compile(r"degrees?[ _]?(north|n)", re.IGNORECASE),
    "longitude": re.compile(r"degrees?[ _]?(east|e)", re.IGNORECASE),
}
_LEVEL_NAME = re.compile(r"(.*_)?(p?lev|level|depth.?|height|altitude|pressure|z)|isobaric.*", re.IGNORECASE)
_UNIT_SPELLINGS = {
    **dict.fromkeys(("kelvin", "degk", "deg_k", "degrees_k", "degreesk"), "K"),
    **dict.fromkeys(("celsius", "degc", "deg_c", "degree_c", "degrees_c", "degree_celsius", "°c"), "degC"),
    **dict.fromkeys(("m/s", "m s**-1", "m s^-1"), "m s-1"),
}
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
    """Whether the values are dates already: NumPy's, pandas', cftime's or Python's."""
    if variable.dtype.kind == "O" and getattr(variable, "size", 0):
        return hasattr(variable[(0,) * variable.ndim].values.item(), "year")
    return bool(variable.dtype.kind == "M")


def tells_dates(variable: Any) -> bool:
    """Dates, or numbers that count from one."""
    return has_time_units(variable) or holds_dates(variable)


def named_as_time(name: Any, attrs: Mapping[Any, Any], *, loosely: bool = False) -> bool:
    """Names such as "year" count only `loosely`: they serve a trend, but never choose or identify samples."""
    word = str(name).lower()
    marked = str(attrs.get("axis")) == "T" or str(attrs.get("standard_name")) == "time"
    return marked or word in _TIME_NAMES or (loosely and word in _LOOSE_TIME_NAMES)


def is_time(name: Any, variable: Any) -> bool:
    if variable is None:
        return named_as_time(name, {})
    return named_as_time(name, variable.attrs) or tells_dates(variable)


def is_axis(axis: str, name: Any, attrs: Mapping[Any, Any]) -> bool:
    """Whether a coordinate is the "latitude" or the "longitude"."""
    return (
        str(attrs.get("standard_name")) == axis
        or str(name).lower() in _AXIS_NAMES[axis]
        or bool(_AXIS_UNITS[axis].fullmatch(str(attrs.get("units"))))
    )


def is_position(name: Any, attrs: Mapping[Any, Any]) -> bool:
    return is_axis("latitude", name, attrs) or is_axis("longitude", name, attrs)


def is_level(name: Any, attrs: Mapping[Any, Any]) -> bool:
    return "positive" in attrs or str(attrs.get("axis")) == "Z" or bool(_LEVEL_NAME.fullmatch(str(name)))


def differing_units(*attrs: Mapping[Any, Any]) -> list[str]:
    """The units of these variables if they disagree, else nothing. Absent units agree with any."""
    given = [units for each in attrs if (units := str(each.get("units") or "").strip())]
    return given if len({_UNIT_SPELLINGS.get(units.lower(), units) for units in given}) > 1 else []


def time_dim(dims: Sequence[Any], variables: Variables, labels: Iterable[Any] = ()) -> Any:
    """The time axis among `dims`: known by its own coordinate, or else by a label along it."""
    timed = [dim for dim in dims if is_time(dim, variables.get(dim))]
    if timed:
        return "time" if "time" in timed else timed[0]
    others = (variables[name] for name in labels if name in variables)
    return next(
        (v.dims[0] for v in others if len(v.dims) == 1 and v.dims[0] in dims and tells_dates(v)), None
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
        and not (has_time_units(variable) or _BOUNDS_NAME.match(str(name)))
        and not is_position("" if name == "long" else name, variable.attrs)  # an ordinary word too
    ]


def choose_data(
    variables: Variables, request: Request, where: str, *, several: bool, coordinates: Iterable[Any] = ()
) -> list[Any]:
    """The names of the variables to analyse. Unless `several`, the choice must be asked for or be plain."""
    if request.variables:
        for name in request.variables:
            if name not in variables:
                found = listing(_candidates(variables, coordinates))
                raise NoSuchVariable(f"{where} has no variable {name!r}: its data variables are {found}")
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
        raise SeveralVariables(
            f"{where} has several data variables: choose from {listing(names)} with variables="
        )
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
