"""The estimators, and the model file.

An estimator (`base`) holds its options and an immutable `FitResult` (`result`). One that can take more
samples keeps that result inside a `StreamState` (`state`). Each kind of model has a folder of its own, and a
line in `registry`.
"""

from streampca.models.coupled.estimator import CCA, MCA
from streampca.models.hilbert.estimator import HilbertPCA
from streampca.models.kernel.estimator import KernelPCA
from streampca.models.merging import merge
from streampca.models.pca.estimator import PCA
from streampca.models.pop.estimator import POP
from streampca.models.probabilistic.estimator import ProbabilisticPCA
from streampca.models.registry import load
from streampca.models.regression.maps import regress
from streampca.models.robust.estimator import RobustPCA
from streampca.models.sparse.estimator import SparsePCA

__all__ = [
    "CCA",
    "MCA",
    "PCA",
    "POP",
    "HilbertPCA",
    "KernelPCA",
    "ProbabilisticPCA",
    "RobustPCA",
    "SparsePCA",
    "load",
    "merge",
    "regress",
]
