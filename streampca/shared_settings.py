"""Process-wide settings that concurrent calls change, and that the last call to end must restore."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedSetting(Generic[T]):
    """A reference-counted setting: the first caller saves its value, and the last one restores it.

    Parameters
    ----------
    read : callable
        Returns the present value.
    write : callable
        Sets a value, from any thread.
    """

    def __init__(self, read: Callable[[], T], write: Callable[[T], object]) -> None:
        self._read, self._write = read, write
        self._lock = threading.Lock()
        self._requests: dict[object, T] = {}

    @contextmanager
    def set(self, value: T) -> Iterator[None]:
        """Ask for `value` while inside. The newest request that has not ended is in force."""
        request = object()
        try:
            with self._lock:
                if not self._requests:
                    self._original = self._read()
                self._requests[request] = value
                self._write(value)
            yield
        finally:
            with self._lock:
                if request in self._requests:
                    del self._requests[request]
                    self._write(next(reversed(self._requests.values()), self._original))


class _WarningFilters:
    """The threads that are inside `keeping_warning_filters`, and the filters from before the first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.threads: list[int] = []
        self.original = warnings.filters
        self.overlapped = False


_filters = _WarningFilters()


@contextmanager
def keeping_warning_filters() -> Iterator[None]:
    """Put the warning filters back once calls that overlapped have all ended. It is a decorator too.

    pandas, xarray and Dask use `warnings.catch_warnings`, which swaps the process's list of filters. Two
    threads that leave it in the wrong order make a temporary list permanent.
    """
    thread = threading.get_ident()
    with _filters.lock:
        if not _filters.threads:
            _filters.original, _filters.overlapped = warnings.filters, False
        _filters.threads.append(thread)
        _filters.overlapped |= thread != _filters.threads[0]
    try:
        yield
    finally:
        with _filters.lock:
            _filters.threads.remove(thread)
            # A lone call leaves the list alone, as the program's other threads may be swapping it.
            if _filters.overlapped and not _filters.threads:
                warnings.filters = _filters.original
