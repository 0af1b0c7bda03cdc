"""The exceptions and warnings that streampca raises."""

from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """The data, a file or an option is at fault. The message names the cause and the way out."""


class AccuracyError(InputError):
    """No available method reaches `tol` on this data."""


class NotFittedError(InputError, AttributeError):
    """A result was asked of a model that has seen no data."""


class AccuracyWarning(UserWarning):
    """A model that saw its data only once may be further than `tol` from the exact answer."""


def infinite_value(where: str) -> InputError:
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
