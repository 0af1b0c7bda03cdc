"""Finding the last samples of a growing source, which a writer has announced but not yet filled."""

from __future__ import annotations

from contextlib import ExitStack

import numpy as np

from streampca.manifest.keys import FileSignatures, SampleKeys, growth_axis_mask
from streampca.manifest.scan import GROUP_AT_FILL, FeatureMoments, scan_samples, unwritten_rows
from streampca.models.result import FitResult
from streampca.models.transforms.mapper import RowMapper
from streampca.readers.unwritten import with_unwritten
from streampca.typing import Array

_WIDENING = 4


def unwritten_tail(result: FitResult, rows: RowMapper, wanted: Array) -> Array:
    """Mask those of the wanted rows that are unwritten, and that no complete time step follows.

    It reads back from the end only as far as it must, which is usually one step.
    """
    keys = SampleKeys.of(with_unwritten(rows.source))
    signatures, shape = FileSignatures.read(keys), rows.source.sample_shape or (1,)
    features = slice(None) if rows.order is None else rows.order
    mean, variance = (
        result.unmask(moment)[features]
        for moment in (result.preprocessor.mean, result.eigensystem.feature_variance)
    )
    step = np.unravel_index(np.arange(len(wanted)), shape)[keys.axis]
    steps, count = np.flatnonzero(growth_axis_mask(keys, wanted)), 1
    with ExitStack() as stack:
        while True:
            last = steps[-count:]
            scanned = wanted & (step >= last[0])
            scan = scan_samples(
                keys, signatures, scanned, [], FeatureMoments(mean, variance), rows.executor, stack
            )
            unwritten = scanned & unwritten_rows(keys, rows.source, signatures, scan, rows.executor)
            complete = np.setdiff1d(last, step[unwritten])
            if len(complete) or count >= len(steps):
                break
            count *= _WIDENING
        unwritten &= step > complete.max(initial=-1)
        # A member with no values at all holds up no other. One that is half written cannot be read with them.
        partly = (scan.table[:][:, 0] > 0) | (scan.flags & GROUP_AT_FILL > 0)
    return np.asarray(unwritten | (wanted & np.isin(step, step[unwritten & partly])))
