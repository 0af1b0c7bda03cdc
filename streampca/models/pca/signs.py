"""Choosing the signs of modes: by number, by their value at a point, or by likeness to other patterns."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.layout.patterns import on_features
from streampca.layout.points import Point, describe_nearest, features_at
from streampca.models.base import BaseEstimator, LinearModel
from streampca.models.lags.lagging import lagged_features
from streampca.models.pca.result import PCAResult
from streampca.readers.lagged import LAG
from streampca.typing import Array

Modes: TypeAlias = int | Iterable[int]

_NODE = 0.05  # below this share of a mode's largest loading, a feature says nothing of its sign
_STRONG = 0.5  # above this share it does, however small its units or its weight make its component
_UNLIKE = 0.2  # a pattern whose cosine with a mode is below this says nothing of its sign


def flipped(result: PCAResult, modes: Modes) -> PCAResult:
    """Return the result with these modes reversed."""
    return result.reversed(_positions(result, modes))


def oriented(result: PCAResult, modes: Modes | None, positive: Point | None, like: Any) -> PCAResult:
    """Return the result with the signs that `PCA.orient` describes."""
    if (positive is None) == (like is None):
        raise InputError("`orient` needs one rule: give either `positive` or `like`")
    chosen = np.arange(result.n_modes) if modes is None else _positions(result, modes)
    if like is not None:
        return result.reversed(_opposed_to(result, chosen, like, all_needed=modes is not None))
    if modes is None and result.n_modes > 1:
        raise InputError("`positive` needs a mode: give it first, as in orient(1, positive=...)")
    return result.reversed(_negative_at(result, chosen, positive))


def _positions(result: PCAResult, modes: Modes) -> Array:
    """The positions, from 0, of modes that are counted from 1."""
    plain: Any = modes.values.tolist() if isinstance(modes, xr.DataArray | xr.Variable) else modes
    numbers = list(plain) if np.iterable(plain) and not isinstance(plain, str) else [plain]
    for number in numbers:
        if (
            isinstance(number, bool)
            or not isinstance(number, Integral)
            or not 1 <= int(number) <= result.n_modes
        ):
            raise InputError(f"there is no mode {number!r}: give a number from 1 to {result.n_modes}")
    if len(set(numbers)) < len(numbers):
        raise InputError(f"the modes {modes!r} have a repeat: give each of them once")
    return np.array([number - 1 for number in numbers], int)


def _negative_at(result: PCAResult, modes: Array, point: Point) -> Array:
    """Those of the modes whose scores fall as the anomaly at the point rises."""
    layout = result.layout
    if result.lagging is None or (isinstance(point, Mapping) and LAG in point):
        features = features_at(layout, point)
    else:  # a point with no lag is at lag 0
        features = lagged_features(result.lagging.ends, len(result.lagging.lags))[0]
        features = features[features_at(result.inputs.layout, point)]
    # Correlations do not depend on a feature's units or weight.
    loadings = result.loading_values("covariance" if result.given else "correlation")
    negative = []
    for mode in modes:
        values, pattern = loadings[mode], result.unmask(result.eigensystem.vectors[mode])
        loading, component = (_relative_sizes(each) for each in (values, pattern))
        clear = (np.minimum(loading, component) > _NODE) | (loading > _STRONG)
        clear &= values * pattern > 0  # after promax, the two can differ in sign near their nodes
        signs = np.unique(np.sign(values[features[clear[features]]]))
        if len(signs) > 1:
            high, low = (features[end(values[features])] for end in (np.nanargmax, np.nanargmin))
            raise InputError(
                f"the point stands for {len(features)} features, and mode {mode + 1} has opposite signs in "
                f"{layout.describe(high)} and {layout.describe(low)}: give the coordinates of one"
                + ", and its name as 'variable'"
                * (len(layout.grids) > 1)
            )
        if not len(signs):
            raise _unclear_point(result, mode, values, features, np.flatnonzero(clear))
        negative.append(signs[0] < 0)
    return modes.compress(negative)


def _relative_sizes(values: Array) -> Array:
    sizes = np.nan_to_num(np.abs(values))
    return np.asarray(sizes / (sizes.max() or 1))


def _unclear_point(result: PCAResult, mode: int, values: Array, features: Array, clear: Array) -> InputError:
    if not len(clear):
        return InputError(f"mode {mode + 1} has no variance, and so no sign: choose another")
    layout, present = result.layout, features[~np.isnan(values[features])]
    strongest = layout.describe(clear[np.abs(values[clear]).argmax()])
    if len(present):
        return InputError(
            f"mode {mode + 1} is near zero in {layout.describe(present[0])}, so its sign may be chance: "
            f"choose a point where it is strong, such as {strongest}"
        )
    return InputError(
        f"{layout.describe(features[0])} is masked, constant or has no weight: choose a point that has data, "
        f"such as {describe_nearest(layout, features[0], clear) or strongest}"
    )


def _opposed_to(result: PCAResult, modes: Array, like: Any, *, all_needed: bool) -> Array:
    """Those of the modes that point against the pattern that they are paired with."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    cosines = _cosines(result.eigensystem.vectors[modes], _patterns(result, like))
    rows, columns = linear_sum_assignment(np.abs(cosines), maximize=True)
    paired = np.zeros(len(modes))
    paired[rows] = cosines[rows, columns]
    clear = np.abs(paired) >= _UNLIKE
    if not clear.any() or (all_needed and not clear.all()):
        raise InputError(
            f"`like` has no pattern for {_named(modes[~clear])}: a cosine of at least {_UNLIKE} is needed. "
            "Check that it is of the same quantity, or choose the sign with `positive` or `flip`"
        )
    if len(unlike := modes[rows[~clear[rows]]]):
        warnings.warn(f"`like` has no pattern that resembles {_named(unlike)}: left as before", stacklevel=5)
    return modes[clear & (paired < 0)]


def _named(modes: Array) -> str:
    return f"mode{'s' * (len(modes) > 1)} {', '.join(map(str, modes + 1))}"


def _patterns(result: PCAResult, like: Any) -> Array:
    """The patterns of `like`, over the model's unmasked features."""
    if isinstance(like, LinearModel):
        like = (
            like.components() if like._fitted.layout.labelled and result.layout.labelled else like.components_
        )
    elif isinstance(like, BaseEstimator):
        raise InputError(f"a {type(like).__name__} has no patterns: give `like` a model that has components")
    return on_features(result.layout, like, "`like`")[:, result.preprocessor.columns]


def _cosines(vectors: Array, patterns: Array) -> Array:
    """The cosine of each vector with each pattern, over the features that the pattern has."""
    present = ~np.isnan(patterns)
    patterns = np.where(present, patterns, 0)
    lengths = np.sqrt(np.square(vectors) @ present.T * np.vecdot(patterns, patterns))
    return np.asarray(np.divide(vectors @ patterns.T, lengths, out=np.zeros_like(lengths), where=lengths > 0))
