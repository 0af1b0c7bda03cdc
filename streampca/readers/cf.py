"""What names and attributes mean under the CF conventions: data or label, time, position, and units.

A label is any variable that describes the data: a coordinate, bounds, a grid mapping or a cell measure.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.readers.lazy import SCRATCH_BYTES
from streampca.readers.source import NoSuchVariable, ReadOptions, SeveralVariables, format_names
from streampca.typing import Array

# Stored or xarray variables: anything with `dims`, `shape`, `dtype` and `attrs`.
Variables: TypeAlias = Mapping[Any, Any]
_LABEL_LINKS = ("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures", "mesh")
_MESH_LINKS = ("node_coordinates", "edge_coordinates", "face_coordinates")
_OTHER_LINKS = ("ancillary_variables", "formula_terms", "geometry")
_TIME_NAMES = ("time", "valid_time", "times", "date", "datetime", "time_counter", "timestep", "xtime")
_LOOSE_TIME_NAMES = ("t", "timestamp", "year")
_START_NAMES = ("forecast_reference_time", "reference_time", "reftime", "init", "init_time", "initial_time")
_LEAD_NAMES = ("forecast_period", "step", "lead", "lead_time", "leadtime", "prediction_timedelta", "time")
_TIME_STANDARD_NAMES = ("time", "forecast_reference_time", "forecast_period")
VALID_TIME_NAMES = ("valid_time", "valid_time_centered")  # the second, where the first is taken
DURATIONS = {  # in seconds, by their units without a final "s"
    "nanosecond": 1e-9,
    "microsecond": 1e-6,
    "millisecond": 1e-3,
    "second": 1,
    "sec": 1,
    "minute": 60,
    "min": 60,
    "hour": 3600,
    "hr": 3600,
    "h": 3600,
    "day": 86400,
    "d": 86400,
    "week": 604800,
}
_DIGITS = re.compile(r".*(?:yyyymm|%y%m)(dd|%d)?(hh|%h)?(mm|%m)?(ss|%s)?(?:\.%f|\.f+)?\W*")
_ROTATED_LATITUDES = ("grid_latitude", "rlat")
_GRID_AXES = (
    *_ROTATED_LATITUDES,
    "grid_longitude",
    "rlon",
    "projection_x_coordinate",
    "projection_y_coordinate",
)
_ANGLE_UNITS = re.compile(r".*(deg|°|north|east).*|rad.*|[ne1-]?|none|unknown")
_AXIS_NAMES = {
    "latitude": {"lat", "latitude", "lats", "nav_lat", "xlat", "tlat", "clat", "latcell", "lat_rho"},
    "longitude": {"lon", "longitude", "lons", "long", "nav_lon", "xlong", "tlong", "clon", "lon_rho"},
}
_AXIS_UNITS = {
    "latitude": re.compile(r"degrees?[ _]?(north|n)", re.IGNORECASE),
    "longitude": re.compile(r"degrees?[ _]?(east|e)", re.IGNORECASE),
}
_LEVEL_NAME = re.compile(r"(.*_)?(p?lev|level|depth.?|height|altitude|pressure|z)|isobaric.*", re.IGNORECASE)
_DOWNWARD_NAME = re.compile(r"depth|plev|pressure|isobaric", re.IGNORECASE)
_PRESSURE_UNITS = ("pa", "hpa", "kpa", "mb", "mbar", "millibar", "millibars", "dbar")
_UNIT_SPELLINGS = {
    **dict.fromkeys(("kelvin", "degk", "deg_k", "degrees_k", "degreesk"), "K"),
    **dict.fromkeys(("celsius", "degc", "deg_c", "degree_c", "degrees_c", "degree_celsius", "°c"), "degC"),
    **dict.fromkeys(("m/s", "m s**-1", "m s^-1"), "m s-1"),
}
_MEASURES = {
    "cell_area": "area",
    "ocean_volume": "volume",
    "cell_volume": "volume",
    "cell_thickness": "thickness",
}
_MEASURE_UNITS = re.compile(r"(?:[ck]?m|(?:centi|kilo)?met(?:er|re)s?) ?(?:\^|\*\*)?([23])")
_THICKNESS_NAMES = ("thkcello", "dz", "dzt", "e3t", "e3t_0", "drf")
_BOUNDS_NAME = re.compile(r".*_(bnds|bounds)$")
# The CF parameters that place a grid. WKT spells one projection in many ways, so it is not compared.
_PARAMETER = re.compile(r"grid_mapping_name|standard_parallel|false_.*|.*(latitude|longitude).*")


def links(variable: Any, attributes: Iterable[str]) -> list[str]:
    """The names of the other variables that these attributes of a variable refer to."""
    encoding = getattr(variable, "encoding", {})
    names = []
    for attribute in attributes:
        text = variable.attrs.get(attribute, encoding.get(attribute))
        if isinstance(text, str):
            # Before a colon stands a role, except in grid_mapping, where it is a variable.
            names += re.sub(":" if attribute == "grid_mapping" else r"\S+:", " ", text).split()
    return names


def units_of(attrs: Mapping[Any, Any]) -> str:
    return str(attrs.get("units", "")).strip().lower()


def _standard_name(attrs: Mapping[Any, Any]) -> str:
    return str(attrs.get("standard_name", "")).strip().lower()


def has_time_units(variable: Any) -> bool:
    return " since " in units_of(variable.attrs)


def digits_in_units(attrs: Mapping[Any, Any]) -> int:
    """How many digits a date has, by units such as "YYYYMMDD" or CDO's "day as %Y%m%d.%f"; else 0."""
    match = _DIGITS.fullmatch(units_of(attrs))
    return 6 + 2 * sum(map(bool, match.groups())) if match else 0


def holds_dates(variable: Any) -> bool:
    """Whether a variable's values are date objects: NumPy's, pandas', cftime's or Python's."""
    if variable.dtype.kind == "O" and getattr(variable, "size", 0):
        first = variable[(0,) * variable.ndim].values  # as an item, a date in nanoseconds is an integer
        return first.dtype.kind == "M" or hasattr(first.item(), "year")
    return bool(variable.dtype.kind == "M")


def tells_dates(variable: Any) -> bool:
    """Whether a variable holds dates, or numbers with units such as "days since 2000"."""
    return has_time_units(variable) or holds_dates(variable)


def named_as_time(name: Any, attrs: Mapping[Any, Any], *, loosely: bool = False) -> bool:
    """Whether a name or its attributes mark a label as time.

    Names such as "year" count only if `loosely`: they can serve a trend, but never identify samples.
    """
    word = str(name).lower()
    named = word in _TIME_NAMES or (loosely and word in _LOOSE_TIME_NAMES)
    if not attrs:
        return named
    standard = _standard_name(attrs)
    overruled = str(attrs.get("axis")) in ("X", "Y", "Z") or standard not in ("", word, *_TIME_STANDARD_NAMES)
    return _marked_as_time(attrs) or (named and not overruled)


def _marked_as_time(attrs: Mapping[Any, Any]) -> bool:
    return str(attrs.get("axis")) == "T" or _standard_name(attrs) == "time" or bool(digits_in_units(attrs))


def is_start(name: Any, attrs: Mapping[Any, Any]) -> bool:
    """Whether a label is the start time of a forecast."""
    return (_standard_name(attrs) or str(name).lower()) in _START_NAMES


def is_lead(name: Any, variable: Any) -> bool:
    """Whether a label is the lead time of a forecast."""
    standard = _standard_name(variable.attrs)
    if variable.dtype.kind not in "fium" or (standard or str(name).lower()) not in _LEAD_NAMES:
        return False
    units = units_of(variable.attrs).removesuffix("s")
    return standard == "forecast_period" or variable.dtype.kind == "m" or units in (*DURATIONS, "month")


def is_time(name: Any, variable: Any) -> bool:
    """Whether a label is time, by its name, attributes or values. `variable` may be None."""
    if variable is None:
        return named_as_time(name, {})
    return named_as_time(name, variable.attrs) or tells_dates(variable)


def marked_as_axis(axis: str, attrs: Mapping[Any, Any]) -> bool:
    """Whether attributes say that a coordinate is the true "latitude" or "longitude"."""
    standard = _standard_name(attrs)
    by_units = standard not in _GRID_AXES and _AXIS_UNITS[axis].fullmatch(units_of(attrs))
    return standard == axis or bool(by_units)


def is_axis(axis: str, name: Any, attrs: Mapping[Any, Any]) -> bool:
    """Whether a coordinate is the "latitude" or the "longitude". A name counts unless attributes deny it."""
    if marked_as_axis(axis, attrs):
        return True
    return (
        str(name).lower() in _AXIS_NAMES[axis]
        and _standard_name(attrs) in ("", *_AXIS_NAMES[axis])
        and bool(_ANGLE_UNITS.fullmatch(units_of(attrs)))
        and not any(marked_as_axis(other, attrs) for other in _AXIS_NAMES)
    )


def is_rotated_latitude(name: Any, attrs: Mapping[Any, Any]) -> bool:
    return (_standard_name(attrs) or str(name).lower()) in _ROTATED_LATITUDES


def is_position(name: Any, attrs: Mapping[Any, Any]) -> bool:
    """Whether a label is a latitude, a longitude, or a coordinate of a rotated or projected grid."""
    on_grid = (_standard_name(attrs) or str(name).lower()) in _GRID_AXES
    return on_grid or is_axis("latitude", name, attrs) or is_axis("longitude", name, attrs)


def is_horizontal(name: Any, attrs: Mapping[Any, Any]) -> bool:
    return is_position(name, attrs) or str(attrs.get("axis", name)).upper() in ("X", "Y")


def is_identifier(attrs: Mapping[Any, Any]) -> bool:
    """Whether a label names a station, profile or trajectory."""
    return str(attrs.get("cf_role")).endswith("_id")


def is_level(name: Any, attrs: Mapping[Any, Any]) -> bool:
    """Whether a label is a vertical coordinate."""
    if "axis" in attrs:
        return str(attrs["axis"]).upper() == "Z"
    return "positive" in attrs or bool(_LEVEL_NAME.fullmatch(str(name)))


def points_down(name: Any, attrs: Mapping[Any, Any]) -> bool:
    """Whether a vertical coordinate grows downwards, as depth and pressure do."""
    if "positive" in attrs:
        return str(attrs["positive"]).lower() == "down"
    return units_of(attrs) in _PRESSURE_UNITS or bool(_DOWNWARD_NAME.search(str(name)))


def axis_meant(name: Any) -> str | None:
    """The axis, "latitude", "longitude" or "level", that a name such as "lat" stands for in any data."""
    horizontal = (axis for axis in _AXIS_NAMES if is_axis(axis, name, {}))
    return "level" if name == "level" else next(horizontal, None)


def axis_names(axis: str, labels: Mapping[Any, Any]) -> list[Any]:
    """The labels that are likeliest to be the "latitude", "longitude" or "level".

    Those that vary outrank a scalar, such as a reference point, and those with attributes a mere name.
    """
    ranks = {
        name: (bool(label.dims), marked_as_axis(axis, label.attrs) if axis in _AXIS_NAMES else False)
        for name, label in labels.items()
        if (is_axis(axis, name, label.attrs) if axis in _AXIS_NAMES else is_level(name, label.attrs))
    }
    return [name for name, rank in ranks.items() if rank == max(ranks.values())]


def measure_kind(name: Any, attrs: Mapping[Any, Any], *, by_units: bool = False) -> str | None:
    """Whether a variable is the "area", "volume" or "thickness" of cells.

    A name alone makes no area or volume, as a square root keeps its name. Units count only if `by_units`,
    which is for a file that the user has picked: among data, square metres may be those of a lake.
    """
    if (standard := _standard_name(attrs)) not in ("", "area", "volume"):
        return _MEASURES.get(standard)
    if by_units and (power := _MEASURE_UNITS.fullmatch(units_of(attrs))):
        return "area" if power[1] == "2" else "volume"
    return "thickness" if str(name).lower() in _THICKNESS_NAMES else None


def differing_units(*attrs: Mapping[Any, Any]) -> list[str]:
    """The units of these variables if they disagree, else an empty list. Absent units agree with any."""
    given = [units for own in attrs if (units := str(own.get("units") or "").strip())]
    return given if len({_UNIT_SPELLINGS.get(units.lower(), units) for units in given}) > 1 else []


def time_dim(dims: Sequence[Any], variables: Variables, labels: Iterable[Any] = ()) -> Any:
    """The time axis among `dims`, or None. It is known by its own coordinate, or by a label along it."""
    timed = [dim for dim in dims if is_time(dim, variables.get(dim))]
    if len(timed) > 1:
        own = {dim: variables[dim] for dim in timed if dim in variables}
        timed = [dim for dim, v in own.items() if tells_dates(v) or _marked_as_time(v.attrs)] or timed
    if timed:
        return "time" if "time" in timed else timed[0]
    others = (variables[name] for name in labels if name in variables)
    return next(
        (v.dims[0] for v in others if len(v.dims) == 1 and v.dims[0] in dims and tells_dates(v)), None
    )


def data_candidates(variables: Variables, coordinates: Iterable[Any]) -> list[Any]:
    """The names of the variables that could be data rather than labels."""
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
    variables: Variables, options: ReadOptions, where: str, *, several: bool, coordinates: Iterable[Any] = ()
) -> list[Any]:
    """The names of the variables to analyse: those asked for, or else the data variables.

    Unless `several`, raises if more than one variable qualifies.
    """
    if options.variables:
        for name in options.variables:
            if name not in variables:
                found = format_names(data_candidates(variables, coordinates))
                raise NoSuchVariable(f"{where} has no variable {name!r}: its data variables are {found}")
        return list(options.variables)
    names = data_candidates(variables, coordinates)
    sample_dims = set(options.dims or ())
    if sample_dims:
        names = [name for name in names if sample_dims <= set(variables[name].dims)] or names
    else:
        # A field on another time axis is no constant, so it is not left out in silence.
        dims = dict.fromkeys(dim for name in names for dim in variables[name].dims)
        times = {dim for dim in dims if is_time(dim, variables.get(dim))}
        names = [name for name in names if times & set(variables[name].dims)] or names
    names = [name for name in names if len(variables[name].dims) > max(1, len(sample_dims))] or names
    if not names:
        raise InputError(
            f"{where} has no numeric data variable: name one of {format_names(variables)} in variables="
        )
    if len(names) > 1 and not several:
        raise SeveralVariables(
            f"{where} has several data variables: choose from {format_names(names)} with variables="
        )
    return names


def _is_unlinked_label(name: Any, variables: Variables, dims: Sequence[Any], samples: Any) -> bool:
    """Whether a variable is a position, time, name or cell measure that no attribute refers to."""
    variable = variables[name]
    own, text = tuple(variable.dims), variable.dtype.kind in "SUTO"
    own = own[:-1] if variable.dtype == "S1" and own[-1:] != tuple(dims[-1:]) else own  # a run of characters
    if not getattr(variable, "named", True) or not set(own) <= set(dims):
        return False
    if is_position(name, variable.attrs) and not text:
        return len(own) < len(dims) or len(own) > 2  # the latter is a grid, repeated for each step
    if own and samples not in own and not text and measure_kind(name, variable.attrs):
        return True
    if len(own) > 1:
        return name in VALID_TIME_NAMES
    if tells_dates(variable) or is_lead(name, variable) or is_identifier(variable.attrs):
        return True
    if own != (samples,):
        return text and bool(own)
    spelled = str(name).lower() in (_TIME_NAMES if text else ("date",))
    undated = samples not in variables or not tells_dates(variables[samples])
    return undated and (spelled or bool(digits_in_units(variable.attrs)))


def label_names(variables: Variables, data: Sequence[Any], coordinates: Iterable[Any] = ()) -> list[Any]:
    """The variables that describe `data`: coordinates, bounds, grid mappings and cell measures."""
    found: dict[Any, None] = {}
    dims = [dim for name in data for dim in variables[name].dims]
    queue = [*dims, *(name for name in coordinates if set(variables[name].dims) <= set(dims))]
    for name in data:
        queue += links(variables[name], _LABEL_LINKS)
    if others := [name for name in variables if name not in queue and name not in data]:
        dims = list(dict.fromkeys(dims))
        samples = time_dim(dims, variables, queue) or next(iter(dims), None)
        queue += [name for name in others if _is_unlinked_label(name, variables, dims, samples)]
    for name in queue:
        if name not in found and name not in data and name in variables:
            found[name] = None
            queue += links(variables[name], ("bounds", "climatology", *_MESH_LINKS))
    return list(found)


def sample_dims(
    fields: Mapping[Any, Sequence[Any]], options: ReadOptions, variables: Variables, labels: Iterable[Any]
) -> tuple[Any, ...]:
    """Choose the sample dimensions. `fields` maps each data variable's name to its dimensions."""
    first = next(iter(fields.values()))
    features = options.feature_dims
    if features is not None and set(features) <= {dim for dims in fields.values() for dim in dims}:
        others = [dim for dim in first if dim not in features]
        asked = [dim for dim in options.dims or () if dim in others]
        chosen = (*(dim for dim in others if dim not in asked), *asked)
    elif options.dims and (features is None or set(options.dims) <= set(first)):
        chosen = options.dims
    else:
        shared = [dim for dim in first if all(dim in dims for dims in fields.values())] or list(first)
        time = time_dim(shared, variables, labels)
        if time is None and len(fields) > 1:  # one that they do not all have is refused below
            time = time_dim([dim for dims in fields.values() for dim in dims], variables)
        chosen = tuple(shared[:1]) if time is None else (time,)
    for name, dims in fields.items():
        if len(set(dims)) < len(dims):
            raise InputError(f"{name!r} has a dimension twice, in {tuple(dims)}: rename one of them")
        for dim in chosen:
            if dim in dims:
                continue
            if other := next((other for other, own in fields.items() if dim in own), None):
                raise InputError(
                    f"{other!r} lies along {dim!r}, but {name!r} along {format_names(dims)}, so they share "
                    "no samples: give both one sample dimension with the same labels, or fit them apart"
                )
            raise InputError(f"{name!r} has no dimension {dim!r}: set dim= to one of {format_names(dims)}")
    return chosen


def equal_values(ours: Array, theirs: Array) -> Array:
    """Elementwise equality, where missing values are equal and text equals its UTF-8 bytes."""
    if {ours.dtype.kind, theirs.dtype.kind} & set("OST"):
        ours, theirs = (_comparable(side) for side in (ours, theirs))
    return np.asarray((ours == theirs) | (pd.isna(ours) & pd.isna(theirs)))


def _comparable(values: Array) -> Array:
    items = np.where(pd.isna(values), None, values.astype(object)).flat  # type: ignore[call-overload]
    texts = (item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in items)
    return np.fromiter(texts, object, values.size).reshape(values.shape)


def all_distinct(values: Array) -> bool:
    """Whether at least two values are present, and none is repeated."""
    present = values[~pd.isna(values)]
    return len(present) > 1 and pd.Index(present, tupleize_cols=False).is_unique


def may_identify(name: Any, label: xr.Variable, samples: Collection[Any]) -> bool:
    """Whether a label over both samples and features may be a feature label, repeated for each sample."""
    own = [dim for dim in label.dims if dim not in samples]
    if not own or len(own) == label.ndim or not label.size:
        return False
    if is_position(name, label.attrs) or is_identifier(label.attrs):
        return True
    # In a single step, any measurement would pass for constant.
    return len(own) == 1 and (label.dtype.kind in "OSUT" or label.size > label.sizes[own[0]])


def within_a_cell(ours: Array, theirs: Array) -> bool:
    """Whether two grids are less than a tenth of a cell apart, as the steps of one WRF run can be."""
    if ours.ndim < 2 or min(ours.shape) < 2 or ours.shape != theirs.shape or ours.dtype.kind != "f":
        return False
    cell = max(np.median(np.abs(np.diff(ours, axis=axis))) for axis in range(ours.ndim))
    return bool(np.abs(ours - theirs).max() <= cell / 10)


def only_drifts(name: Any, ours: Array, theirs: Array) -> bool:
    """Whether these are WRF's positions on one grid, which its steps may not repeat exactly."""
    return str(name).startswith(("XLAT", "XLONG")) and within_a_cell(ours, theirs)


def unrepeated(name: Any, label: xr.Variable, samples: Collection[Any]) -> xr.Variable | None:
    """One step of a label that `may_identify` features, or None if the steps differ or it does not."""
    sample_dims = [dim for dim in label.dims if dim in samples]
    label = label.to_base_variable().transpose(*sample_dims, ...)
    first = label.isel(dict.fromkeys(sample_dims, 0)).compute()
    if not (is_position(name, label.attrs) or is_identifier(label.attrs) or all_distinct(first.values)):
        return None
    step = max(1, SCRATCH_BYTES * len(label) // max(1, label.nbytes))
    steps = (label[start : start + step].values for start in range(0, len(label), step))
    for values in steps:
        if not equal_values(values, first.values).all() and not all(
            only_drifts(name, first.values, grid) for grid in values.reshape(-1, *first.shape)
        ):
            return None
    return first


def is_grid_mapping(attrs: Mapping[Any, Any]) -> bool:
    return "grid_mapping_name" in attrs or "crs_wkt" in attrs or "spatial_ref" in attrs


def is_map(labels: Variables, dims: Collection[Any]) -> bool:
    """Whether these dimensions are horizontal, so that a grid mapping applies to them."""
    within = set(dims)
    return any(is_horizontal(dim, {}) for dim in dims if dim not in labels) or any(
        label.dims and within.issuperset(label.dims) and is_horizontal(name, label.attrs)
        for name, label in labels.items()
    )


def differing_parameter(ours: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> str | None:
    """The first parameter in which two grid mappings disagree."""
    for key in ours:
        if key in theirs and _PARAMETER.fullmatch(str(key)):
            first, second = np.ravel(ours[key]), np.ravel(theirs[key])
            if first.dtype.kind in "fiu" and second.dtype.kind in "fiu" and first.shape == second.shape:
                gap = (first - second + 180) % 360 - 180 if "longitude" in key else first - second
                if (np.abs(gap) > 1e-4 + 1e-6 * np.abs(first)).any():
                    return str(key)
            elif key == "grid_mapping_name" and ours[key] != theirs[key]:
                return str(key)
    return None
