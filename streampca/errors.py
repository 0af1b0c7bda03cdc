"""The exceptions and warnings that streampca raises."""

from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """The data, a file or an option is at fault.

    The message names the cause and what to do about it. This is a `ValueError`.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> sp.PCA(1).fit(np.array([[1.0, 2.0], [3.0, np.inf], [5.0, 4.0]]))
    Traceback (most recent call last):
        ...
    streampca.errors.InputError: the data holds an infinite value (inf) in column 1, row 1: ...
    """


class AccuracyError(InputError):
    """No available method reaches `tol` on this data, or an iteration did not converge.

    This is an `InputError`.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(50, 20))
    >>> try:
    ...     sp.RobustPCA(max_iter=1).fit(data)
    ... except sp.AccuracyError:
    ...     print("not converged")
    not converged
    """


class NotFittedError(InputError, AttributeError):
    """A result was asked of a model that has seen no data.

    This is an `InputError`, and also an `AttributeError`, so `hasattr` is false for a fitted attribute.

    Examples
    --------
    >>> import streampca as sp
    >>> sp.PCA(2).components()
    Traceback (most recent call last):
        ...
    streampca.errors.NotFittedError: ...
    >>> hasattr(sp.PCA(2), "components_")
    False
    """


class AccuracyWarning(UserWarning):
    """A model that saw its data only once may be further than `tol` from the exact answer.

    `spectrum()` gives each mode's `solver_error`, and `refine` reads the data again to reach `tol`.

    Examples
    --------
    To have a stream raise in place of warning:

    >>> import warnings
    >>> import numpy as np
    >>> import streampca as sp
    >>> batches = np.random.default_rng(0).normal(size=(4, 50, 6))
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", sp.AccuracyWarning)
    ...     pca = sp.PCA(2).fit(iter(batches))
    """


def infinite_value(where: str) -> InputError:
    """The error for an infinite value at the place that `where` describes."""
    return InputError(
        f"the data holds an infinite value (inf) in {where}: replace it, with NaN if it is missing"
    )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, naming the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}: install streampca's '{extra}' extra, streampca[{extra}]"
        ) from error
