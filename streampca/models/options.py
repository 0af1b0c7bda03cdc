"""Checking a model's options, and resolving them against the labels of its first data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.layout import Layout, feature_weights, sample_groups
from streampca.layout.times import lack_of_dates
from streampca.models.time_settings import TimeSettings
from streampca.preprocess import Design, Scaling
from streampca.readers import Source
from streampca.selection import check_rule
from streampca.solvers import Problem
from streampca.solvers.problem import GAP_POLICIES, SOLVERS

_WHOLE = (int, Integral)  # the abstract class alone is slow to check
_MAX_DEGREE = 6
_DAY = 86400.0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, Real) and not isinstance(value, bool))


def _require(name: str, value: Any, valid: bool, wanted: str) -> None:
    if not valid:
        raise InputError(f"{name}={value!r} is not valid: give {wanted}")


def _one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, (str, bool, np.bool_)) or value not in choices:
        _require(name, value, False, f"one of {', '.join(map(repr, choices))}")
    return choices[choices.index(value)]


def checked_count(name: str, value: Any) -> int:
    _require(
        name,
        value,
        _is_number(value) and isinstance(value, _WHOLE) and int(value) >= 1,
        "a count of at least 1",
    )
    return int(value)


def checked_modes(value: Any) -> int | float | str | None:
    if isinstance(value, str):
        check_rule(value)
    if value is None or isinstance(value, str):
        return value
    whole = isinstance(value, _WHOLE)
    valid = _is_number(value) and (value >= 1 if whole else 0 < value <= 1)
    _require(
        "n_components", value, valid, "a count of at least 1, a fraction between 0 and 1, or a rule's name"
    )
    return int(value) if whole else float(value)


def checked_span(name: str, value: Any) -> tuple[float | None, bool]:
    """A length in samples or in seconds, and whether it is the latter."""
    if value is None:
        return None, False
    wanted = "a positive number of samples, or a duration such as '30D'"
    if _is_number(value) and not isinstance(value, np.timedelta64):
        _require(name, value, 0 < value < np.inf, wanted)
        return float(value), False
    try:
        # pandas would read bare digits as nanoseconds.
        seconds = np.nan if str(value).replace(".", "").isdigit() else pd.Timedelta(value).total_seconds()
    except (ValueError, TypeError):
        seconds = np.nan
    _require(name, value, seconds > 0, wanted)
    return seconds, True


def _seed(value: Any) -> int:
    if value is None or isinstance(value, np.random.RandomState | np.random.Generator):
        return int(np.random.default_rng(value).integers(1 << 62))
    _require(
        "random_state",
        value,
        isinstance(value, _WHOLE) and int(value) >= 0,
        "a non-negative integer or None",
    )
    return int(value)


def _clock(options: Mapping[str, Any], source: Source, degree: int) -> TimeSettings:
    durations = [name for name in ("half_life", "window") if checked_span(name, options.get(name))[1]]
    time_settings = TimeSettings.of(
        source, options.get("climatology"), durations[0] if durations else "detrend" if degree else ""
    )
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
    return float(np.finfo(dtype).eps) if dtype.kind == "f" and dtype.itemsize < 8 else 8 * 2.0**-52


def resolve(options: Mapping[str, Any], source: Source, layout: Layout) -> tuple[Problem, TimeSettings]:
    """Options that a model lacks take their defaults."""
    center = _one_of("center", options.get("center", True), (True, False))
    degree, ddof, tol = options.get("detrend", 0), options.get("ddof", 1), options.get("tol", 1e-6)
    _require(
        "detrend",
        degree,
        isinstance(degree, _WHOLE) and 0 <= int(degree) <= _MAX_DEGREE,
        "a degree from 0 to 6",
    )
    _require("ddof", ddof, _is_number(ddof) and 0 <= ddof < np.inf, "a number of at least 0")
    _require("tol", tol, _is_number(tol) and 0 < tol < 1, "a relative error between 0 and 1")
    _one_of("whiten", options.get("whiten", False), (True, False))
    climatology = options.get("climatology")
    _require(
        "climatology",
        climatology,
        isinstance(climatology, str | None) or climatology is False,
        "a name such as 'month'",
    )
    if not center and (degree or climatology):
        raise InputError("`climatology` and `detrend` remove the mean too: leave center=True")
    if options.get("half_life") is not None and options.get("window") is not None:
        raise InputError("`half_life` and `window` are two ways to forget: give one")

    time_settings = _clock(options, source, int(degree))
    design = Design(
        center,
        sample_groups(source, time_settings.climatology)[1] if time_settings.climatology else 0,
        int(degree),
    )
    if degree and (times := time_settings.samples(source).times) is not None and len(times):
        low, high = float(times.min()), float(times.max())
        design = replace(
            design,
            origin=(low + high) / 2,
            unit=(high - low) / 2 or (_DAY if time_settings.calendar else 1.0),
        )
    scaling = Scaling(
        _one_of("standardize", options.get("standardize", False), (False, True, "variable")),
        feature_weights(options.get("weights"), source),
        np.array([segment.stop for segment in layout.segments]),
        np.array([_epsilon(field.array.dtype) for field in source.fields]),
    )
    problem = Problem(
        checked_modes(options.get("n_components")),
        design,
        scaling,
        _one_of("missing", options.get("missing", "raise"), GAP_POLICIES),
        ddof if isinstance(ddof, int) else float(ddof),
        _one_of("solver", options.get("solver", "auto"), SOLVERS),
        float(tol),
        _seed(options.get("random_state", 0)),
    )
    return problem, time_settings
