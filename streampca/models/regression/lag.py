"""The option `lag`: how long an index leads the field."""

from __future__ import annotations

import re
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from streampca.errors import InputError

_MONTHS = re.compile(r"([+-]?\d+)\s*(?:(M[SE]?|(?i:months?))|Y[SE]?|(?i:years?))")


class Lag(NamedTuple):
    """A lag in one of three units. The other two are zero."""

    steps: int = 0
    months: int = 0
    seconds: float = 0.0

    @classmethod
    def of(cls, lag: Any) -> Lag:
        if isinstance(lag, np.timedelta64) and (unit := np.datetime_data(lag.dtype)[0]) in "MY":
            lag = f"{lag.astype(int)}{unit}"
        if isinstance(lag, Integral) and not isinstance(lag, bool | np.timedelta64):
            return cls(steps=int(lag))
        if isinstance(lag, str) and (match := _MONTHS.fullmatch(lag.strip())):
            return cls(months=int(match[1]) * (1 if match[2] else 12))
        # pandas would read a bare number as nanoseconds.
        if not re.fullmatch(r"[\d.+\s-]*|True|False", str(lag)):
            with suppress(ValueError, TypeError):
                if np.isfinite(seconds := pd.Timedelta(lag).total_seconds()):
                    return cls(seconds=seconds)
        raise InputError(
            f"lag={lag!r} is not valid: give a whole number of steps, or a duration like '10D' or '3 months'"
        )
