"""The hidden file beside an output, which holds what one append must tell the next and the output cannot."""

from __future__ import annotations

import hashlib
import io
import os
import zipfile
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.models.result import FitResult
from streampca.models.transforms.mapper import RowMapper
from streampca.models.waiting import Waiting, waiting_after
from streampca.typing import Array, PathLike, StorageOptions
from streampca.writers.target import Target, stage

_SKETCH_LENGTH = 256
_REVERSED = -0.5  # a cosine that unrelated sketches of this length do not reach by chance


def _beside(output: Target) -> Target:
    folder, name = os.path.split(output.path)
    path, shown = os.path.join(folder, f".{name}.state"), f".{name}.state beside {output.display_name}"
    return replace(output, path=path, display_name=shown)


def _features_digest(result: FitResult) -> str:
    """A digest of which features a model has, in their order, and of how it averages them."""
    layout, selection = result.layout, result.inputs.selection
    facts = (
        [(grid.name, grid.sizes) for grid in layout.grids],
        selection and (selection.months, selection.average),
    )
    digest = hashlib.blake2b(repr(facts).encode(), digest_size=8)
    for _, label in sorted(layout.labels.items()):
        numeric = label.values.dtype.kind in "fiu"
        digest.update(
            label.values.astype(float).tobytes() if numeric else repr(label.values.tolist()).encode()
        )
    return digest.hexdigest()


def _periods(result: FitResult) -> str:
    """Describe what each score is the mean of."""
    selection = result.inputs.selection
    if selection is None or selection.average is None:
        return "single steps"
    within = f" of the months {','.join(map(str, sorted(selection.months)))}" * bool(selection.months)
    return f"means by {selection.average}{within}"


def _sketch(result: FitResult) -> Array:
    """A count sketch of each mode, of unit length. It keeps the cosines between modes, roughly."""
    columns, vectors = result.preprocessor.columns, result.eigensystem.vectors
    if not result.has_components:
        return np.empty((0, _SKETCH_LENGTH))
    mixed = columns.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing
    signs = np.where(mixed >> np.uint64(63), -1.0, 1.0)
    sums = np.array([np.bincount(columns % _SKETCH_LENGTH, row * signs, _SKETCH_LENGTH) for row in vectors])
    sums = sums.reshape(-1, _SKETCH_LENGTH)
    return np.asarray(sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), np.finfo(float).tiny))


@dataclass(frozen=True, eq=False)
class Sidecar:
    """The steps of any unfinished periods, and a sketch of the modes that the last scores were of.

    Attributes
    ----------
    output : Target
        The file of scores.
    features : str
        The digest of the model's features. Nothing that was stored for other features is used.
    sketch : ndarray or None
        None while the output does not exist.
    waiting : Waiting or None
        The means so far.
    """

    output: Target
    features: str
    sketch: Array | None = None
    waiting: Waiting | None = None

    @classmethod
    def read(cls, output: Target, result: FitResult) -> Sidecar:
        blank = cls(output, _features_digest(result))
        if not (target := _beside(output)).exists():
            return blank
        try:
            with (target.filesystem or io).open(target.path, "rb") as file, np.load(file) as archive:
                stored = {name: item if item.ndim else item.item() for name, item in archive.items()}
            features, sketch = stored.pop("features"), stored.pop("sketch", None)
            periods = stored.pop("periods")
            waiting = Waiting(**stored) if stored else None
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise InputError(
                f"{target.display_name} is damaged: delete it, and pass all of any unfinished period"
            ) from None
        if sketch is not None and output.exists() and periods != _periods(result):
            raise InputError(
                f"cannot append to {output.display_name}, as its scores are of {periods}, and the model's of "
                f"{_periods(result)}: use the model that wrote it, or choose another output"
            )
        # An output that has been deleted is being started afresh.
        stale = features != blank.features or (sketch is not None and not output.exists())
        return blank if stale else replace(blank, sketch=sketch, waiting=waiting)

    def check_signs(self, result: FitResult) -> None:
        """Refuse a model with a mode that is the reverse of the one that the output has scores of."""
        if self.sketch is None or (sketch := _sketch(result)).shape != self.sketch.shape:
            return
        if modes := (np.flatnonzero(np.vecdot(sketch, self.sketch) < _REVERSED) + 1).tolist():
            raise InputError(
                f"cannot append to {self.output.display_name}, as its scores of mode {modes[0]} have the "
                f"other sign than this model's: `flip` {','.join(map(str, modes))}, or write a new output"
            )

    def save(self, result: FitResult, waiting: Waiting | None, added: bool) -> None:
        """Store what now waits, and the model's modes if they have `added` scores."""
        sketch = _sketch(result) if added or (self.sketch is None and self.output.exists()) else self.sketch
        if waiting is self.waiting and np.array_equal(sketch, self.sketch):  # type: ignore[arg-type]
            return
        stored: dict[str, Any] = {"features": self.features, "periods": _periods(result)}
        stored |= vars(waiting) if waiting else {}
        stored |= {} if sketch is None else {"sketch": sketch}
        with stage(_beside(self.output)) as temporary, temporary.open("wb") as file:
            np.savez(file, **stored)


def forget_appends(out: PathLike, storage_options: StorageOptions) -> None:
    """Remove any sidecar of an output that has been written afresh."""
    if (target := _beside(Target.of(out, storage_options))).exists():
        (target.filesystem.rm if target.filesystem else os.remove)(target.path)


def restart_appends(
    result: FitResult, rows: RowMapper, out: PathLike, storage_options: StorageOptions
) -> None:
    """Give an output that has been written afresh a sidecar with its unfinished periods, or else none."""
    forget_appends(out, storage_options)
    output = Target.of(out, storage_options)
    if (waiting := waiting_after(None, rows.source, rows.order, rows.executor)) is not None:
        Sidecar(output, _features_digest(result)).save(result, waiting, added=True)
