"""The estimators and the model file."""

from streampca.models.kernel.estimator import KernelPCA
from streampca.models.merging import merge
from streampca.models.pca import PCA
from streampca.models.probabilistic.estimator import ProbabilisticPCA
from streampca.models.robust.estimator import RobustPCA
from streampca.models.sparse.estimator import SparsePCA
from streampca.models.storage import load

__all__ = ["PCA", "KernelPCA", "ProbabilisticPCA", "RobustPCA", "SparsePCA", "load", "merge"]
