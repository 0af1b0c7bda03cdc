"""The table of the kinds of model, and `load`, which reads a model file of any of them."""

from __future__ import annotations

import glob
from typing import Any

from streampca.model_file.container import read_tree, reporting_damage
from streampca.model_file.records import UnknownName
from streampca.models.base import BaseEstimator
from streampca.models.coupled.estimator import CCA, MCA
from streampca.models.hilbert.estimator import HilbertPCA
from streampca.models.kernel.estimator import KernelPCA
from streampca.models.pca.estimator import PCA
from streampca.models.pop.estimator import POP
from streampca.models.probabilistic.estimator import ProbabilisticPCA
from streampca.models.robust.estimator import RobustPCA
from streampca.models.schema import schema_for
from streampca.models.sparse.estimator import SparsePCA
from streampca.models.state import StreamState
from streampca.models.storage import record_revision, restore_model
from streampca.typing import PathLike, StorageOptions
from streampca.writers.target import Target

ESTIMATORS: list[type[BaseEstimator[Any]]] = [
    PCA,
    SparsePCA,
    ProbabilisticPCA,
    KernelPCA,
    RobustPCA,
    HilbertPCA,
    POP,
    MCA,
    CCA,
]

_BY_NAME = {estimator._format.name: estimator for estimator in ESTIMATORS}
FULL_SCHEMA, ROOT_FIELDS = schema_for([estimator._format for estimator in ESTIMATORS])


def load(path: PathLike, *, storage_options: StorageOptions = None) -> Any:
    """Read a model that `save` wrote.

    The file holds only numbers and text, so loading it runs no code from it.

    Parameters
    ----------
    path : str or path-like
        The model's NetCDF file or Zarr store, or its URL.
    storage_options : dict, optional
        Passed to fsspec, for URLs.

    Returns
    -------
    estimator
        The fitted model, of its own class. If it was saved with its state, it can take more samples.

    Raises
    ------
    InputError
        If the file is absent, damaged, not a model, or needs a later version of streampca.

    See Also
    --------
    PCA.save : Write a model.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(100, 4))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sp.PCA(2).fit(data).save(f"{folder}/model.nc")
    ...     pca = sp.load(f"{folder}/model.nc")
    >>> pca.transform(data).shape
    (100, 2)
    """
    with reporting_damage(path):
        tree, attrs = read_tree(path, storage_options, FULL_SCHEMA)
        contents = FULL_SCHEMA.decode_fields(tree, ROOT_FIELDS)
        if (estimator := _BY_NAME.get(contents["estimator"])) is None:
            raise UnknownName(f"the estimator {contents['estimator']!r}")
        options, learned = restore_model(estimator._format, contents)
        model = estimator(**options)
    if isinstance(learned, StreamState) and not glob.has_magic(str(path)):
        record_revision(learned, Target.of(path, storage_options), attrs)
    model._learned = learned
    return model
