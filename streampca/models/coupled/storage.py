"""What MCA and CCA add to the model file."""

from __future__ import annotations

from typing import Any

from streampca.model_file.records import Record, RecordField
from streampca.models.coupled.pairs import PAIRED, merge_options, split_options
from streampca.models.coupled.result import CoupledResult, Coupling
from streampca.models.coupled.stamps import Stamping
from streampca.models.options import ModelOptions
from streampca.models.result import FitResult
from streampca.models.schema import ModelFormat
from streampca.models.storage import plain_options, restored_options
from streampca.typing import Array

# fmt: off
_FIELDS = [RecordField("coupling", Coupling | None, "MCA and CCA, whose `result` is that of x.")]
_RECORDS = [
    Record("coupling", Coupling, "The second field of MCA or CCA, and what ties it to the first.", [
        RecordField("y", FitResult, "As for x, its eigenvectors are weights, and its eigenvalues variances."),
        RecordField("homogeneous", tuple[Array, ...], "(k, p) and (k, q) covariances with their own scores."),
        RecordField("heterogeneous", tuple[Array, ...], "The same with the other field's scores."),
        RecordField("total_squares", float, "Of all the singular values.", "total"),
        RecordField("total_error", float, "Its relative standard error; 0 if it is exact."),
        RecordField("rotated", bool, "Whether the modes have been rotated."),
        RecordField("stampings", tuple[Stamping | None, ...], "From the dates of x to those of y, and back."),
    ]),
    Record("stamping", Stamping, "How one field dates the other's samples, where that matters.", [
        RecordField("calendar", str | None, "Its calendar; null for NumPy's."),
        RecordField("months", int, "By how many its months are later."),
        RecordField("anchor", float | None, "The share of the month to count from; null keeps day and hour."),
        RecordField("seconds", float, "What is added to that."),
    ]),
]
# fmt: on


def _store_options(options: ModelOptions, result: CoupledResult) -> dict[str, Any]:
    x, y = (plain_options(*own, None) for own in zip(split_options(options), result.fields, strict=True))
    return x | {"y": {name: value for name, value in y.items() if name in PAIRED}}


def _restore_options(stored: dict[str, Any], result: CoupledResult) -> dict[str, Any]:
    y = stored.pop("y")
    return merge_options(*map(restored_options, (stored, y), result.fields))


def coupled_format(name: str) -> ModelFormat:
    """Return the format of a model whose stored options are those of x, with those of y under "y"."""
    return ModelFormat(name, CoupledResult, _FIELDS, _RECORDS, _store_options, _restore_options)
