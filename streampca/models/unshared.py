"""Variables that have no sample in common, as after an outer join of different times."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations

import numpy as np

from streampca.errors import InputError
from streampca.graph import Executor
from streampca.layout import describe_sample
from streampca.readers import Source
from streampca.readers.published import to_dataset


@contextmanager
def naming_unshared_samples(source: Source, executor: Executor) -> Iterator[None]:
    """Such data is refused for its gaps, but no way to treat gaps mends it. Finding out takes a pass."""
    try:
        yield
    except InputError as error:
        if len(source.fields) < 2 or " gap" not in str(error):
            raise
        data = to_dataset(source).reset_coords(drop=True)
        features = [dim for dim in data.dims if dim not in source.sample_dims]
        with executor.computing("count gaps"):
            held = data.notnull().any(features).transpose(*source.sample_dims).compute()
        rows = {name: np.flatnonzero(present.values) for name, present in held.items()}
        for (one, ours), (other, theirs) in combinations(rows.items(), 2):
            if len(ours) and len(theirs) and not np.isin(ours, theirs).any():
                raise InputError(
                    f"{one!r} and {other!r} share no {' and '.join(source.sample_dims)}: one starts at "
                    f"{describe_sample(source, ours[0])}, the other at {describe_sample(source, theirs[0])}, "
                    "and each has gaps wherever the other has values. Give them the same labels before "
                    "merging them, as with assign_coords or resample, or fit them apart"
                ) from None
        raise
