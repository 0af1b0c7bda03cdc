"""Principal component analysis for data larger than memory.

The main model is `PCA`, which takes arrays, tables, xarray objects, paths and URLs.

Examples
--------
>>> import numpy as np
>>> import streampca as sp
>>> data = np.random.default_rng(0).normal(size=(100, 5))
>>> sp.PCA(2).fit(data).transform(data).shape
(100, 2)
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from streampca.errors import AccuracyError, AccuracyWarning, InputError, NotFittedError

if TYPE_CHECKING:
    from streampca import plot
    from streampca.eigensystem import Eigensystem
    from streampca.models import (
        CCA,
        MCA,
        PCA,
        POP,
        HilbertPCA,
        KernelPCA,
        ProbabilisticPCA,
        RobustPCA,
        SparsePCA,
        load,
        merge,
        regress,
    )
    from streampca.readers import open

__version__ = "0.2.0"
__all__ = [
    "CCA",
    "MCA",
    "PCA",
    "POP",
    "AccuracyError",
    "AccuracyWarning",
    "Eigensystem",
    "HilbertPCA",
    "InputError",
    "KernelPCA",
    "NotFittedError",
    "ProbabilisticPCA",
    "RobustPCA",
    "SparsePCA",
    "load",
    "merge",
    "open",
    "regress",
]
if find_spec("matplotlib"):  # `import *` and `help` fetch every name that is listed
    __all__ += ["plot"]

_MODULES = {"open": "readers", "Eigensystem": "eigensystem"}  # the other names are in `models`


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `streampca --help` loads neither xarray nor Dask.
    if name == "plot":
        return import_module("streampca.plot")
    if name not in __all__:
        raise AttributeError(f"module 'streampca' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"streampca.{_MODULES.get(name, 'models')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
