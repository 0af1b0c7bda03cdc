"""The lock around the NetCDF library, which is not safe in threads, even on different files."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from xarray.backends import NetCDF4DataStore

# The lock that xarray takes for its own reads, so that ours exclude those too.
_LOCK = inspect.signature(NetCDF4DataStore).parameters["lock"].default
_this_thread = threading.local()


@contextmanager
def netcdf_lock() -> Iterator[None]:
    """Keep every other thread out of the NetCDF library, xarray's reads included.

    Hold it for every call to netCDF4, even one for an attribute or a shape. It may be nested.

    Notes
    -----
    xarray's own lock is not reentrant. So inside, open files with ``lock=False``, and never load or
    compute data that came from the caller.
    """
    if getattr(_this_thread, "holds", False):
        yield
        return
    with _LOCK:
        try:
            _this_thread.holds = True
            yield
        finally:
            _this_thread.holds = False
