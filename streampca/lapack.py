"""In-place BLAS and LAPACK calls that release the GIL, which SciPy's Python wrappers hold."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray
from scipy.linalg import cython_blas, cython_lapack
from threadpoolctl import ThreadpoolController

from streampca.shared_settings import SharedSetting

# The search goes through every loaded library, so it is several times quicker before the readers' are.
_LIBRARIES = ThreadpoolController().select(user_api="blas").lib_controllers

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_UNPACKED = 10**6  # multiplications up to which OpenBLAS has kernels for small matrices
NARROW = 56  # the side up to which OpenBLAS keeps a symmetric eigenproblem on one thread
_QR_TILE_ROWS = 256  # keeps a tile and a panel of reflectors in the cache


def _has_limit_per_thread(library: Any) -> bool:
    return getattr(library, "threading_layer", "") == "openmp" or "MKL_Set_Num_Threads_Local" in getattr(
        library, "check_symbols", ()
    )


def _thread_limits(libraries: list[Any]) -> SharedSetting[list[int]]:
    def write(counts: list[int]) -> None:
        for library, count in zip(libraries, counts, strict=True):
            library.set_num_threads(count)
            # Otherwise threadpoolctl ignores every other thread, and one of those may be the last to end.
            if hasattr(library, "clear_controlling_thread"):
                library.clear_controlling_thread()

    return SharedSetting(lambda: [library.get_num_threads() for library in libraries], write)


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


@cache
def _routine(name: str) -> Callable[..., None]:
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    return ctypes.CFUNCTYPE(None)(_capsule_pointer(capsule, _capsule_name(capsule)))


def _call(name: str, dtype: np.dtype[Any], *arguments: bytes | int | float | NDArray[Any]) -> None:
    prefix, real = ("s", ctypes.c_float) if dtype == np.float32 else ("d", ctypes.c_double)
    pointers: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            if argument.dtype != dtype or not argument.flags.forc:
                raise TypeError(f"{name} needs contiguous {dtype} arrays")
            pointers.append(ctypes.c_void_p(argument.ctypes.data))
        elif isinstance(argument, bytes):
            pointers.append(argument)
        else:
            pointers.append(
                ctypes.byref(ctypes.c_int(argument) if isinstance(argument, int) else real(argument))
            )
    _routine(prefix + name)(*pointers)


def add_cross_product(total: NDArray[Any], rows: NDArray[Any], *, upper: bool = False) -> None:
    """Add `rows.T @ rows` to the lower triangle of the C-ordered `total`, or to the upper one."""
    count, size = rows.shape
    if rows.size:
        rows = rows if rows.flags.forc else np.ascontiguousarray(rows)
        mode, stride = (b"N", size) if rows.flags.c_contiguous else (b"T", count)
        _call(
            "syrk",
            total.dtype,
            b"L" if upper else b"U",
            mode,
            size,
            count,
            1.0,
            rows,
            stride,
            1.0,
            total,
            size,
        )


def thin_product(rows: NDArray[Any], matrix: NDArray[Any], out: NDArray[Any]) -> None:
    """`rows @ matrix` into the C-ordered `out`, as products so small that OpenBLAS copies no operand."""
    count = _UNPACKED // max(1, matrix.size) // 8 * 8
    whole = len(rows) // count * count if count >= 32 else 0
    if whole:
        batches = (
            rows[:whole].reshape(whole // count, count, -1),
            out[:whole].reshape(whole // count, count, -1),
        )
        np.matmul(batches[0], matrix, out=batches[1])
    np.matmul(rows[whole:], matrix, out=out[whole:])


def subtract_product(target: NDArray[Any], left: NDArray[Any], right: NDArray[Any]) -> None:
    """Subtract `left @ right` from the contiguous `target`, with no temporary of its size."""
    (count, size), inner = target.shape, len(right)
    if not inner or not target.size:
        return
    if not target.flags.forc:
        raise TypeError("gemm needs a contiguous target")
    if not target.flags.c_contiguous:
        subtract_product(target.T, right.T, left.T)
    else:
        left = np.ascontiguousarray(left, target.dtype)
        right = np.asarray(right, target.dtype, order="K" if right.flags.forc else "C")
        mode, stride = (b"N", size) if right.flags.c_contiguous else (b"T", inner)
        shape = (size, count, inner)
        _call("gemm", target.dtype, mode, b"N", *shape, -1.0, right, stride, left, inner, 1.0, target, size)


def absorb_rows(triangle: NDArray[Any], rows: NDArray[Any], *, triangular: bool = False) -> None:
    """Replace the Fortran-ordered R factor `triangle` by that of itself stacked on `rows`."""
    size = len(triangle)
    panel = min(size, 16 if size <= 1024 else 32)
    reflectors, work = np.empty(panel * size), np.empty(panel * size)
    step = size if triangular else _QR_TILE_ROWS
    for start in range(0, len(rows), step):
        tile = np.array(rows[start : start + step], np.float64, order="F")
        count = len(tile)
        shape = (count, size, size if triangular else 0, panel)
        _call("tpqrt", tile.dtype, *shape, triangle, size, tile, count, reflectors, panel, work, 0)


def svd(matrix: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The thin SVD: by divide and conquer, or by QR iteration where close singular values defeat that."""
    try:
        left, singular, right = np.linalg.svd(matrix, full_matrices=False)
    except np.linalg.LinAlgError:
        left, singular, right = scipy.linalg.svd(matrix, full_matrices=False, lapack_driver="gesvd")
    return left, singular, right


def apply_tridiagonal_reflectors(packed: NDArray[Any], tau: NDArray[Any], rows: NDArray[Any]) -> None:
    """Turn eigenvectors of the tridiagonal form from `dsytrd(lower=0)` into those of the matrix, in place."""
    count, size = rows.shape
    work = np.empty(64 * count + 8192)
    _call(
        "ormtr", rows.dtype, b"L", b"U", b"N", size, count, packed, size, tau, rows, size, work, len(work), 0
    )
