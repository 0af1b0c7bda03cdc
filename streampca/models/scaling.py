"""The attribute `scaling`, in which a result says how it is scaled."""

from __future__ import annotations

from typing import Any, TypeVar

import xarray as xr

from streampca.models.fitted import FitResult

T = TypeVar("T")

PROJECTED = "not normalised: projections of {} on components of unit length"
ROTATED = "not normalised: rotated scores of {}, each with its mode's explained variance"
SCORES = {
    "KernelPCA": "not normalised: projections of {} on modes of unit length in the kernel's space",
    "ProbabilisticPCA": "posterior means, given {}, of latent variables of unit variance",
    "RobustPCA": "not normalised: projections of the low-rank part of {} on components of unit length",
}
_RESULTS = {
    "components": "unit length, over all the variables, in the space of {}",
    "explained_variance": "variance of {}",
    "whitened": "unit variance: scores of {}, divided by the square root of the explained variance",
    "correlation": "correlation of each anomaly with each score",
    "covariance": "covariance of each unweighted anomaly, in the data's units, with each unit-variance score",
}
_WEIGHTS = {"coslat": "the square root of cos(latitude)", "area": "the square root of the cell area"}


def _preprocessed(fitted: FitResult) -> str:
    if "standardised" not in fitted.cache:
        fitted.cache["standardised"] = bool((fitted.preprocessor.scale != 1).any())
    noun = "anomalies" if fitted.preprocessor.design.center else "uncentred values"
    noun = f"standardised {noun}" if fitted.cache["standardised"] else noun
    if not fitted.weighting:
        return f"the unweighted {noun}"
    name = _WEIGHTS.get(fitted.weighting)
    return f"the {noun} weighted by {name or 'the given multipliers'}"


def scaling(result: str, fitted: FitResult, scores: str) -> str:
    """A sentence on how a kind of result is scaled. `scores` is the one for scores that are not whitened."""
    text = (_RESULTS["whitened"] if fitted.whiten else scores) if result == "scores" else _RESULTS[result]
    return text.format(_preprocessed(fitted))


def stating(result: T, text: str) -> T:
    """Set the attribute on a new result, and on each variable of a Dataset."""
    parts: list[Any] = [result, *(result.data_vars.values() if isinstance(result, xr.Dataset) else ())]
    for part in parts:
        part.attrs["scaling"] = text
    return result
