"""The steps of `transform(append=True)`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from streampca.engine import RowMap, enough_memory
from streampca.errors import InputError
from streampca.layout import describe_sample, label_samples
from streampca.layout.times import sample_times, time_units
from streampca.models.appending.files import GridFile, NewScores, ScoreFile, TableFile
from streampca.models.appending.samples import Samples, plain_values
from streampca.models.appending.sidecar import Sidecar
from streampca.models.appending.unwritten import unwritten_tail
from streampca.models.options import ModelOptions, executor_for
from streampca.models.result import FitResult
from streampca.models.transforms.gaps import N_GAPS, PROJECT, CountingGaps, GappySample
from streampca.models.transforms.mapper import RowMapper
from streampca.models.waiting import keeping_steps_of, waiting_after
from streampca.readers import Source
from streampca.readers.subset import take_along
from streampca.shared_settings import keeping_warning_filters
from streampca.typing import Array, DataLike, PathLike, StorageOptions
from streampca.writers.appending import appendable_target, output_lock

_BYTES_PER_SCORE = 32  # as computed, as selected, on the file's grid, and in order of time


@dataclass(frozen=True)
class Appended:
    """How many samples were added, how many must wait, and a description of the last that was added."""

    added: int = 0
    waiting: int = 0
    last: str = ""


@keeping_warning_filters()
def append_scores(
    result: FitResult,
    options: ModelOptions,
    score_map: Callable[[RowMapper], RowMap],
    counts_gaps: bool,
    data: DataLike,
    out: PathLike,
    storage_options: StorageOptions,
) -> Appended:
    """Add to `out` the scores of the samples that it lacks. `counts_gaps` says that `score_map` can."""
    target, file_format = appendable_target(out, storage_options)
    with output_lock(target):
        sidecar = Sidecar.read(target, result)
        sidecar.check_signs(result)
        source, order = result.inputs.open_growing(data, storage_options, waiting=sidecar.waiting)
        target.check_not_input(source.all_paths)
        result.inputs.time_settings.check_units(time_units(source))
        defaults = {name: label.values for name, label in result.layout.labels.items() if not label.dims}
        file: ScoreFile
        if file_format in ("netcdf", "zarr"):
            file = GridFile(out, target, file_format, storage_options)
        else:
            resolution = result.inputs.time_settings.resolution
            file = TableFile(out, target, file_format, storage_options, defaults, resolution)
        if N_GAPS in file.names and not counts_gaps:
            raise InputError(
                f"cannot append to {target.display_name}, as it counts gaps, which only PCA does: use the "
                "model that wrote it, or choose another output"
            )
        rows = RowMapper(source, order, executor_for(options, source))
        waiting = waiting_after(sidecar.waiting, source, order, rows.executor)
        lacking, added, last = _add_lacking(result, rows, score_map, file)
        pending = np.setdiff1d(lacking, added)
        waiting = keeping_steps_of(pending, source, result.inputs.selection, sidecar.waiting, waiting)
        sidecar.save(result, waiting, bool(len(added)))
        unended = sum(part.skipped_unterminated_line for part in source.files)
        return Appended(len(added), len(pending) + unended + _unfinished(source), last)


def _unfinished(source: Source) -> int:
    """How many series end in a period that is not complete."""
    if source.unfinished is None or not (runs := source.unfinished.means).n_samples:
        return 0
    last = sample_times(source) if source.n_samples else None
    ends_unfinished = last is None or source.unfinished.intervals[-1, 0] > last.extremes[1]
    return runs.n_samples // len(source.unfinished.intervals) * bool(ends_unfinished)


def _add_lacking(
    result: FitResult, rows: RowMapper, score_map: Callable[[RowMapper], RowMap], file: ScoreFile
) -> tuple[Array, Array, str]:
    """Return the rows that the file lacked, those that were added to it, and a description of the last."""
    source, none = rows.source, np.empty(0, int)
    if not source.n_samples:
        return none, none, ""
    blank = np.broadcast_to(np.zeros((), rows.dtype), (*source.sample_shape, result.n_modes))
    scores = result.with_scaling(label_samples(source, blank, result.mode_coords, "scores"), "scores")
    samples = Samples.of(source, scores, file.names)
    if not len(dated := samples.dated_rows()):
        return np.arange(source.n_samples), none, ""
    lacking = dated[~file.holds(samples, dated)]
    absent = np.union1d(lacking, np.setdiff1d(np.arange(source.n_samples), dated))

    # A time that is announced but not written may read as an earlier one, so repeats are looked at too.
    own = samples.numbered(dated, dict.fromkeys(samples.keys, np.empty(0)))[0]
    wanted = np.zeros(source.n_samples, bool)
    wanted[lacking] = wanted[dated[pd.Index(own).duplicated()]] = True
    if not wanted.any():
        return absent, none, ""
    _check_budget(len(lacking) + file.n_loaded(), result, rows)
    written = ~unwritten_tail(result.unlagged, rows, wanted)
    if (repeats := pd.Index(own[written[dated]]).duplicated()).any():
        raise InputError(
            f"several samples have {samples.describe(dated[written[dated]][repeats.argmax()])}, so "
            "append=True cannot tell them apart: keep one, as duplicates='last' does for files, "
            "or give ensemble members a `member` coordinate"
        )
    if not len(lacking := lacking[written[lacking]]):
        return absent, none, ""

    lacking = lacking[np.argsort(plain_values(samples.at(lacking, samples.time)), kind="stable")]
    new = _scores(rows.lagged(result), lacking, score_map, result.missing == PROJECT or N_GAPS in file.names)
    if not len(new.rows):
        return absent, none, ""
    if new.counts is not None and file.exists and N_GAPS not in file.names:
        if (gappy := np.flatnonzero(new.counts)).size:
            warnings.warn(
                f"{len(gappy)} new sample(s) have gaps, such as {new.counts[gappy[0]]} at "
                f"{samples.describe(new.rows[gappy[0]])}. {file.target.display_name} was started without "
                f"missing='project', so it has no {N_GAPS} to record that",
                stacklevel=6,
            )
        new.counts = None
    file.add(samples, new, rows.executor.local())
    return absent, new.rows, samples.describe(new.rows[-1])


def _check_budget(n_samples: int, result: FitResult, rows: RowMapper) -> None:
    if (needed := _BYTES_PER_SCORE * n_samples * (result.n_modes + 1)) > rows.executor.memory:
        raise InputError(
            f"appending holds the scores of {n_samples:,} samples, which do not fit the budget: give "
            f"memory={enough_memory(needed)}"
        )


def _scores(
    rows: RowMapper, wanted: Array, score_map: Callable[[RowMapper], RowMap], count: bool
) -> NewScores:
    """Read and score these rows, and leave out those that get no scores."""
    source = rows.source
    check_unchanged, index = source.change_guard, []
    for dim, at in zip(
        source.sample_dims, np.unravel_index(wanted, source.sample_shape or (1,)), strict=False
    ):
        positions, inverse = np.unique(at, return_inverse=True)
        source = take_along(source, dim, positions)
        index.append(inverse)
    rows = replace(rows, source=source)
    row_map = CountingGaps(score_map(rows)) if count else score_map(rows)
    try:
        values = rows.compute(row_map, "transform")[tuple(index)].reshape(len(wanted), -1)
    except GappySample as error:  # its number counts only the new samples
        row, fault = error.args
        raise GappySample(f"at {describe_sample(source, row)}", fault) from None
    check_unchanged()
    scored = ~np.isnan(values).any(axis=1)
    if isinstance(row_map, CountingGaps):
        return NewScores(wanted[scored], *map(np.asarray, row_map.split(values[scored])))
    return NewScores(wanted[scored], values[scored], None)
