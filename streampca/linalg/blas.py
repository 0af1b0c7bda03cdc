"""Matrix products that work in place, and limits on the threads that BLAS may use.

SciPy's Python wrappers of BLAS and LAPACK hold the GIL, so threads that call them run one at a time. The
routines here are called through ctypes, which releases it, at the addresses that SciPy exports for Cython.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack
from threadpoolctl import LibController, ThreadpoolController

from streampca.shared_settings import SharedSetting
from streampca.typing import Array

COLUMNS_AT_ONCE = 8192  # of a wide product, so that its temporary is small
_QR_BLOCK_ROWS = 256  # keeps a block of rows and its reflectors in the cache
_CACHED_VALUES = 1 << 19  # in a block of columns


def _has_limit_per_thread(library: LibController) -> bool:
    openmp = getattr(library, "threading_layer", "") == "openmp"
    return openmp or "MKL_Set_Num_Threads_Local" in getattr(library, "check_symbols", ())


def _thread_limits(libraries: list[LibController]) -> SharedSetting[list[int]]:
    def write(counts: list[int]) -> None:
        for library, count in zip(libraries, counts, strict=True):
            library.set_num_threads(count)
            # Otherwise threadpoolctl ignores every other thread, and one of those may be the last to end.
            if hasattr(library, "clear_controlling_thread"):
                library.clear_controlling_thread()

    return SharedSetting(lambda: [library.get_num_threads() for library in libraries], write)


# The search visits every loaded library, so it is several times quicker before the readers load theirs.
_LIBRARIES = ThreadpoolController().select(user_api="blas").lib_controllers
_PER_THREAD = [library for library in _LIBRARIES if _has_limit_per_thread(library)]
_PER_PROCESS = [library for library in _LIBRARIES if library not in _PER_THREAD]
_process_limits = _thread_limits(_PER_PROCESS)


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Limit the BLAS threads while inside. With most builds the limit holds for the whole process."""
    count = max(1, count)
    with (
        _process_limits.set([count] * len(_PER_PROCESS)),
        _thread_limits(_PER_THREAD).set([count] * len(_PER_THREAD)) if _PER_THREAD else nullcontext(),
    ):
        yield


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _routine(name: str) -> Callable[..., None]:
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    return ctypes.CFUNCTYPE(None)(_capsule_pointer(capsule, _capsule_name(capsule)))


def _call(name: str, dtype: np.dtype[np.floating], *arguments: bytes | int | float | Array) -> None:
    """Call the float32 or float64 version of a Fortran routine, which takes every argument by reference.

    Fortran sees a C-ordered array as its transpose.
    """
    prefix, real = ("s", ctypes.c_float) if dtype == np.float32 else ("d", ctypes.c_double)
    pointers: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            if argument.dtype != dtype or not (argument.flags.forc or name == "gemm"):
                raise TypeError(f"{name} needs contiguous {dtype} arrays")
            pointers.append(ctypes.c_void_p(argument.ctypes.data))
        elif isinstance(argument, bytes):
            pointers.append(argument)
        else:
            scalar = ctypes.c_int(argument) if isinstance(argument, int) else real(argument)
            pointers.append(ctypes.byref(scalar))
    _routine(prefix + name)(*pointers)


def add_cross_product(total: Array, rows: Array, *, upper: bool = False) -> None:
    """Add `rows.T @ rows` to the lower triangle of the C-ordered `total`, or to the upper one."""
    if not rows.size:
        return
    count, size = rows.shape
    rows = rows if rows.flags.forc else np.ascontiguousarray(rows)
    transpose, stride = (b"N", size) if rows.flags.c_contiguous else (b"T", count)
    triangle = b"L" if upper else b"U"
    _call("syrk", total.dtype, triangle, transpose, size, count, 1.0, rows, stride, 1.0, total, size)


def _has_contiguous_rows(matrix: Array) -> bool:
    """Whether BLAS can take it as it lies: C-ordered, or some columns of such a matrix."""
    (row, column), size = matrix.strides, matrix.itemsize
    return matrix.flags.c_contiguous or (column == size and row >= matrix.shape[1] * size and not row % size)


def _leading_dimension(matrix: Array) -> int:
    return int(matrix.shape[1] if matrix.flags.c_contiguous else matrix.strides[0] // matrix.itemsize)


def subtract_product(target: Array, left: Array, right: Array) -> None:
    """Subtract `left @ right` from `target`, whose rows or columns are contiguous, with no temporary."""
    if not len(right) or not target.size:
        return
    if not _has_contiguous_rows(target):
        target, left, right = target.T, right.T, left.T
    if not _has_contiguous_rows(target):
        raise TypeError("gemm needs a target with contiguous rows or columns")
    (count, size), inner = target.shape, len(right)
    left, right, transpose = np.ascontiguousarray(left, target.dtype), np.asarray(right, target.dtype), b"N"
    if not _has_contiguous_rows(right):
        right, transpose = (
            (right.T, b"T") if right.flags.f_contiguous else (np.ascontiguousarray(right), b"N")
        )
    factors = right, _leading_dimension(right), left, inner
    shape = size, count, inner
    _call(
        "gemm", target.dtype, transpose, b"N", *shape, -1.0, *factors, 1.0, target, _leading_dimension(target)
    )


def update_r_factor(factor: Array, rows: Array, *, triangular: bool = False) -> None:
    """Replace the Fortran-ordered R factor `factor` by that of itself stacked on `rows`.

    `triangular` says that `rows` is an R factor too, whose zeros need no work.
    """
    size = len(factor)
    width = min(size, 16 if size <= 1024 else 32)  # reflectors that LAPACK applies together
    reflectors, work = np.empty(width * size), np.empty(width * size)
    step = size if triangular else _QR_BLOCK_ROWS
    for start in range(0, len(rows), step):
        block = np.array(rows[start : start + step], np.float64, order="F")
        count = len(block)
        shape = (count, size, size if triangular else 0, width)
        _call("tpqrt", block.dtype, *shape, factor, size, block, count, reflectors, width, work, 0)


def apply_tridiagonal_reflectors(packed: Array, tau: Array, rows: Array) -> None:
    """Turn eigenvectors of the tridiagonal form from `dsytrd(lower=0)` into those of the matrix, in place."""
    count, size = rows.shape
    work = np.empty(64 * count + 8192)
    options = (b"L", b"U", b"N")
    _call("ormtr", rows.dtype, *options, size, count, packed, size, tau, rows, size, work, len(work), 0)


def matmul_in_place(rows: Array, mixing: Array) -> Array:
    """Return `mixing @ rows`, written over the first of `rows`."""
    for start in range(0, rows.shape[1], COLUMNS_AT_ONCE):
        columns = slice(start, start + COLUMNS_AT_ONCE)
        rows[: len(mixing), columns] = mixing @ rows[:, columns]
    return rows[: len(mixing)]


def column_blocks(parts: list[Array], dtype: type[np.floating]) -> Iterator[tuple[slice, Array]]:
    """Yield the columns and the values of each block of `np.concatenate(parts)`, without forming it whole.

    Every block is a copy in the same buffer, which stays in the cache and which the caller may overwrite.
    """
    count, size = sum(map(len, parts)), parts[0].shape[1]
    step = max(256, min(count, 1024), _CACHED_VALUES // count)
    buffer = np.empty(count * min(step, size), dtype)
    for start in range(0, size, step):
        columns = slice(start, min(start + step, size))
        block = buffer[: count * (columns.stop - start)].reshape(count, -1)
        yield columns, np.concatenate([part[:, columns] for part in parts], out=block)
