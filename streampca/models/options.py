"""Checking a model's options, and resolving them against its first data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from streampca.engine import Executor
from streampca.errors import InputError
from streampca.layout import Layout, feature_weights
from streampca.layout.climatology import checked_period, split_names
from streampca.layout.given import GivenClimatology, is_given
from streampca.layout.labels import to_coordinates
from streampca.layout.measures import is_named
from streampca.layout.times import lack_of_dates
from streampca.layout.weights import deferred_weights
from streampca.models.lags.lagging import checked_lags
from streampca.models.time_settings import TimeSettings
from streampca.preprocess import Design, Scaling
from streampca.preprocess.preprocessor import DeferredVector
from streampca.readers import Field, Source
from streampca.solvers import Problem
from streampca.solvers.fit import solver_names
from streampca.solvers.problem import GAP_POLICIES
from streampca.solvers.state import check_design_fits
from streampca.stats.selection import check_rule
from streampca.typing import Array, StorageOptions, Weights

# The arguments of an estimator's constructor, by name and unchecked.
ModelOptions: TypeAlias = Mapping[str, Any]

_WHOLE = (int, Integral)  # the abstract class alone is slow to check
_MAX_DEGREE = 6
_MAX_HARMONICS = 182  # which daily samples resolve
_DAY = 86400.0
GIVEN = "an array"  # what a model file has in place of a given climatology, which its model holds
# The options that shape sufficient statistics, and so cannot change between batches.
_FIXED = (
    "center",
    "standardize",
    "weights",
    "climatology",
    "harmonics",
    "base_period",
    "detrend",
    "missing",
    "ddof",
    "half_life",
    "window",
)


def executor_for(options: ModelOptions, source: Source | None = None) -> Executor:
    """Return the executor for passes over `source`, or without one for work in this process."""
    return Executor.detect(options["memory"], options["progress"], source, local=source is None)


def is_number(value: Any) -> bool:
    """Whether the value is a real number other than a bool."""
    return type(value) in (int, float) or (isinstance(value, Real) and not isinstance(value, bool))


def require(name: str, value: Any, valid: bool, wanted: str) -> None:
    """Refuse an option unless it is `valid`, and say what is `wanted` instead."""
    if not valid:
        raise InputError(f"{name}={value!r} is not valid: give {wanted}")


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    """Return the choice that the option equals."""
    if not isinstance(value, (str, bool, np.bool_)) or value not in choices:
        require(name, value, False, f"one of {', '.join(map(repr, choices))}")
    return choices[choices.index(value)]


def checked_count(name: str, value: Any) -> int:
    """Return an option that must be a whole number of at least 1."""
    require(
        name,
        value,
        is_number(value) and isinstance(value, _WHOLE) and int(value) >= 1,
        "a count of at least 1",
    )
    return int(value)


def checked_modes(value: Any) -> int | float | str | None:
    """Return `n_components` as a count, a fraction, a rule's name or None."""
    if isinstance(value, str):
        check_rule(value)
    if value is None or isinstance(value, str):
        return value
    whole = isinstance(value, _WHOLE)
    valid = is_number(value) and (value >= 1 if whole else 0 < value <= 1)
    require(
        "n_components", value, valid, "a count of at least 1, a fraction between 0 and 1, or a rule's name"
    )
    return int(value) if whole else float(value)


def checked_tol(value: Any) -> float:
    """Return `tol` as a float."""
    require("tol", value, is_number(value) and 0 < value < 1, "a relative error between 0 and 1")
    return float(value)


def checked_span(name: str, value: Any) -> tuple[float | None, bool]:
    """Return a length in samples or in seconds, and whether it is in seconds."""
    if value is None:
        return None, False
    wanted = "a positive number of samples, or a duration such as '30D'"
    if is_number(value) and not isinstance(value, np.timedelta64):
        require(name, value, 0 < value < np.inf, wanted)
        return float(value), False
    try:
        # pandas would read bare digits as nanoseconds.
        seconds = np.nan if str(value).replace(".", "").isdigit() else pd.Timedelta(value).total_seconds()
    except (ValueError, TypeError):
        seconds = np.nan
    require(name, value, seconds > 0, wanted)
    return seconds, True


def checked_seed(value: Any) -> int:
    """Return `random_state` as an integer. None or a generator gives a random one."""
    if value is None or isinstance(value, np.random.RandomState | np.random.Generator):
        return int(np.random.default_rng(value).integers(1 << 62))
    require(
        "random_state",
        value,
        isinstance(value, _WHOLE) and int(value) >= 0,
        "a non-negative integer or None",
    )
    return int(value)


def _baseline_options(
    options: ModelOptions, source: Source, layout: Layout, storage_options: StorageOptions
) -> tuple[dict[str, Any], GivenClimatology | None]:
    """Check `climatology`, `harmonics` and `base_period`. Return their settings, and any given means."""
    option, harmonics = options.get("climatology"), options.get("harmonics") or 0
    valid = is_number(harmonics) and isinstance(harmonics, _WHOLE) and 0 <= int(harmonics) <= _MAX_HARMONICS
    require("harmonics", harmonics, valid, f"a count from 0 to {_MAX_HARMONICS}")
    period = checked_period(options.get("base_period"))
    if period and (forgets := [name for name in ("window", "half_life") if options.get(name) is not None]):
        raise InputError(
            f"`{forgets[0]}` forgets old samples, and would forget the `base_period`: leave one out, or give "
            "the means of that period as `climatology`"
        )
    settings: dict[str, Any] = {"harmonics": int(harmonics), "base_period": period}
    given = None
    if not is_given(option):
        dated, names = split_names(option, source)
    elif harmonics or period:
        name = "harmonics" if harmonics else "base_period"
        raise InputError(
            f"a given `climatology` is subtracted as it is, and leaves `{name}` nothing to fit: leave one out"
        )
    else:
        given = GivenClimatology.of(option, layout, storage_options)
        given.check_average(options.get("average"))
        dated, names = given.date_groups, given.member_names
        settings |= {"members": given.members, "given_groups": ()}
    return settings | {
        "climatology": dated[0] if len(dated) == 1 else dated or None,
        "member_names": names,
    }, given


def _time_settings(
    options: ModelOptions, source: Source, degree: int, baseline: dict[str, Any]
) -> TimeSettings:
    durations = [name for name in ("half_life", "window") if checked_span(name, options.get(name))[1]]
    purpose = durations[0] if durations else "detrend" if degree else ""
    time_settings = TimeSettings.of(source, purpose=purpose, **baseline)
    if durations and not time_settings.calendar:
        name = time_settings.purpose
        raise InputError(
            f"{name}={options[name]!r} is a duration, which data with no dates cannot "
            f"measure, and {lack_of_dates(source)}; or give a count"
        )
    if degree and time_settings.calendar is None and len(source.sample_dims) > 1:
        raise InputError(f"`detrend` needs a time coordinate along one of {source.sample_dims}: add one")
    return time_settings


def _epsilon(dtype: np.dtype[Any]) -> float:
    """The relative precision of values that are stored in this dtype."""
    return float(np.finfo(dtype).eps) if dtype.kind == "f" and dtype.itemsize < 8 else 8 * 2.0**-52


def resolve(
    options: ModelOptions, source: Source, layout: Layout, storage_options: StorageOptions = None
) -> tuple[Problem, TimeSettings]:
    """Check the options, and turn them into a solver's problem. Those that a model lacks take defaults."""
    center = one_of("center", options.get("center", True), (True, False))
    degree, ddof, tol = options.get("detrend", 0), options.get("ddof", 1), options.get("tol", 1e-6)
    require(
        "detrend",
        degree,
        isinstance(degree, _WHOLE) and 0 <= int(degree) <= _MAX_DEGREE,
        "a degree from 0 to 6",
    )
    require("ddof", ddof, is_number(ddof) and 0 <= ddof < np.inf, "a number of at least 0")
    tol = checked_tol(tol)
    one_of("whiten", options.get("whiten", False), (True, False))
    baseline, given = _baseline_options(options, source, layout, storage_options)
    if not center and (degree or given or any(baseline.values())):
        raise InputError(
            "`climatology`, `harmonics`, `base_period` and `detrend` remove the mean too: leave center=True"
        )
    if options.get("half_life") is not None and options.get("window") is not None:
        raise InputError("`half_life` and `window` are two ways to forget: give one")

    time_settings = _time_settings(options, source, int(degree), baseline)
    design = Design(
        center,
        time_settings.n_groups,
        int(degree),
        harmonics=time_settings.harmonics,
        n_members=max(len(time_settings.members), 1),
        has_base=time_settings.base_period is not None,
    )
    if degree and source.n_samples:
        low, high = time_settings.times(time_settings.read(source)).extremes
        design = replace(
            design,
            origin=(low + high) / 2,
            unit=(high - low) / 2 or (_DAY if time_settings.calendar else 1.0),
        )
    scaling = Scaling(
        one_of("standardize", options.get("standardize", False), (False, True, "variable")),
        deferred_weights(options.get("weights"), source),
        np.array([segment.stop for segment in layout.column_slices]),
        np.array([_epsilon(field.array.dtype) for field in source.fields]),
    )
    problem = Problem(
        checked_modes(options.get("n_components")),
        design,
        scaling,
        one_of("missing", options.get("missing", "raise"), GAP_POLICIES),
        ddof if isinstance(ddof, int) else float(ddof),
        one_of("solver", options.get("solver", "auto"), solver_names()),
        tol,
        checked_seed(options.get("random_state", 0)),
    )
    if given is None:
        return problem, time_settings
    check_design_fits(problem, source.n_samples, source.n_features, executor_for(options).memory)
    means, groups = given.read()
    return replace(problem, given=means), replace(time_settings, given_groups=groups)


def fixed_options(options: ModelOptions) -> dict[str, Any]:
    """Return the options that cannot change between batches, as a model file holds them."""
    fixed = {name: options.get(name) for name in _FIXED}
    fixed |= {name: checked_span(name, fixed[name]) for name in ("half_life", "window")}
    if not is_named(fixed["weights"]):
        fixed["weights"] = "an array"
    if is_given(climatology := fixed["climatology"]) or not (climatology is None or np.isscalar(climatology)):
        fixed["climatology"] = tuple(climatology) if isinstance(climatology, tuple | list) else GIVEN
    return fixed | {
        "harmonics": fixed["harmonics"] or None,
        "base_period": checked_period(fixed["base_period"]),
        "lags": checked_lags(options.get("lags")),
    }


def same_climatology(option: Any, layout: Layout, known: Array | None, columns: Array | None) -> bool:
    """Whether a given climatology comes to the means `known`, at these unmasked features."""
    if known is None:
        return True
    try:
        found = GivenClimatology.of(option, layout).read()[0]
    except InputError:
        return False
    return same_means(found, known, columns)


def same_means(ours: Array, theirs: Array, columns: Array | None) -> bool:
    """Compare two (groups, features) climatologies. One from a loaded model has been rounded, and masked."""
    if ours.shape != theirs.shape:
        return False
    ours, theirs = (means if columns is None else means[:, columns] for means in (ours, theirs))
    slack = 1e-12 * np.abs(np.nan_to_num(ours)).max(initial=0)
    return np.allclose(ours, theirs, rtol=0, atol=slack, equal_nan=True)


def option_changed(name: str) -> InputError:
    """The error for a fixed option that has been changed."""
    return InputError(
        f"`{name}` was changed after the model's first samples, to which it cannot apply: "
        "set it back, or `fit` afresh"
    )


def same_weights(given: Weights, layout: Layout, known: Array | DeferredVector | None) -> bool:
    """Whether `given` comes to the multipliers `known`, however it is shaped or ordered."""
    fields = tuple(
        Field(grid.name, grid.dims, np.broadcast_to(0.0, grid.shape), grid.shape) for grid in layout.grids
    )
    labels = to_coordinates(layout.labels).to_dataset() if layout.labelled else None
    features = Source(fields, (), labels, layout.kind)
    try:
        found = feature_weights(given, features)
    except InputError:
        return False
    assert found is not None and known is not None
    return np.allclose(found, known, rtol=1e-12, atol=0, equal_nan=True)
