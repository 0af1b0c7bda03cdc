"""What the models with complex modes share. Their anomalies are about ``scores @ components``.

For real data that means the product's real part. Either way a complex mode acts on the real matrix of the
data as two real ones, so projecting and reconstructing are the usual row maps.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NoReturn, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from streampca.engine import RowMap
from streampca.errors import InputError
from streampca.layout import Layout, label_samples, scores_like
from streampca.layout.labels import Grid
from streampca.models.appending import forget_appends
from streampca.models.base import LinearModel
from streampca.models.result import FitResult, read_only
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.projection import Project
from streampca.readers import read
from streampca.readers.complex_parts import PART, has_parts, is_complex, join_parts, split_parts
from streampca.readers.lazy import is_dask
from streampca.readers.xarray_objects import to_dataset
from streampca.typing import Array, DataLike, PathLike, StorageOptions
from streampca.writers import check_output


@dataclass(frozen=True, eq=False)
class ComplexResult(FitResult):
    """A result whose eigenvectors are complex. Its layout and preprocessor are those of the real matrix."""

    shows_components: ClassVar[bool] = False  # NetCDF has no complex type for other tools to read

    @property
    def paired(self) -> bool:
        """Whether the data is complex, so that each feature is two columns."""
        return False

    @property
    def derivation(self) -> str:
        return ""

    @property
    def duals(self) -> Array:
        """The (k, p) vectors whose conjugates turn anomalies into scores."""
        return self.eigensystem.vectors

    @cached_property
    def pattern_layout(self) -> Layout:
        """The layout of the features, each of which is one number."""
        if not self.paired:
            return self.layout
        grids = tuple(Grid(g.name, g.dims[:-1], g.shape[:-1], g.attrs) for g in self.layout.grids)
        labels = {name: label for name, label in self.layout.labels.items() if name != PART}
        return replace(self.layout, grids=grids, labels=labels)

    @property
    def components(self) -> Array:
        vectors = self.eigensystem.vectors
        if self.paired:
            return read_only(self.unmask(np.ascontiguousarray(vectors).view(np.float64)).view(complex))
        return read_only(self.unmask(vectors))

    def as_real(self, vectors: Array) -> FitResult:
        """Return a result with two real modes for each of these: one for each part of its score."""
        rows = np.empty((len(vectors), 2, len(self.preprocessor.columns)))
        for vector, pair in zip(vectors, rows, strict=True):
            both = vector * np.array([[1], [1j]])
            pair[...] = both.view(np.float64) if self.paired else both.real
        system, width = self.eigensystem, 1 + self.paired
        system = replace(
            system,
            values=np.repeat(self.variances, 2) / 2,
            vectors=rows.reshape(2 * len(vectors), -1),
            feature_variance=np.repeat(system.feature_variance, width) / 2,
        )
        return replace(FitResult.from_result(self), eigensystem=system)


Result = TypeVar("Result", bound=ComplexResult)


class ComplexModel(LinearModel[Result]):
    """A model whose components and scores are complex."""

    def components(self) -> xr.DataArray | xr.Dataset:
        """Return the modes as complex patterns, on the grid of the data.

        Returns
        -------
        xarray.DataArray or xarray.Dataset
            The patterns, with the dimensions ``(mode, *feature dimensions)`` and NaN at masked features.
            Each has unit length, after scaling and weighting, and its largest entry is real and positive.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(100, 5))
        >>> sp.HilbertPCA(2).fit(data).components().dtype
        dtype('complex128')
        """
        return self._patterns("components", np.array)

    def amplitude(self) -> xr.DataArray | xr.Dataset:
        """Return the size of each component at each feature.

        Returns
        -------
        xarray.DataArray or xarray.Dataset
            The absolute values of `components`.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> wave = np.cos(np.arange(4) - 2 * np.pi * np.arange(100)[:, None] / 10) * [1, 2, 2, 4]
        >>> sp.HilbertPCA(1, padding=None).fit(wave).amplitude().values.round(6).tolist()
        [[0.2, 0.4, 0.4, 0.8]]
        """
        return self._patterns("amplitude", np.abs)

    def phase(self) -> xr.DataArray | xr.Dataset:
        """Return the phase of each component at each feature.

        Returns
        -------
        xarray.DataArray or xarray.Dataset
            The angles of `components`, in radians from -π to π. The phase is zero where the amplitude is
            largest, and falls in the direction in which a wave travels.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> wave = np.cos(np.arange(4) - 2 * np.pi * np.arange(100)[:, None] / 10)
        >>> np.diff(sp.HilbertPCA(1, padding=None).fit(wave).phase()).round(6).tolist()
        [[-1.0, -1.0, -1.0]]
        """
        return self._patterns("phase", np.angle, units="radian")

    def inverse_transform(
        self,
        scores: DataLike,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Return the data that complex scores stand for, in its own units and on its own grid.

        Parameters
        ----------
        scores : path, DataArray, DataFrame or array of shape (n_samples, n_components)
            Scores as `transform` returns them, or writes them to NetCDF or Zarr. Labelled scores may hold
            only some of the modes.
        out : str or path-like, optional
            Write the output there, in bounded memory, instead of returning it.
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        ndarray, DataFrame, DataArray or Dataset of shape (n_samples, n_features), or None
            The reconstruction, which is real if the fitted data was. None if `out` is given.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(100, 5))
        >>> model = sp.HilbertPCA(5).fit(data)
        >>> np.allclose(model.inverse_transform(model.transform(data)), data)
        True
        """
        result = self._fitted
        real = self._copy_with(result.as_real(result.eigensystem.vectors))
        scores = _real_scores(scores, self._mode_names(result), storage_options)
        found = LinearModel.inverse_transform(
            real, scores, out=out, overwrite=overwrite, storage_options=storage_options
        )
        return join_parts(found) if result.paired and out is None else found

    @property
    def derivation_(self) -> str:
        """How `rotate` made the model, such as "varimax rotation". Otherwise empty."""
        return self._fitted.derivation

    def _patterns(
        self, name: str, function: Callable[[Array], Array], **attrs: str
    ) -> xr.DataArray | xr.Dataset:
        result = self._fitted
        patterns = result.pattern_layout.unflatten(function(result.components), result.mode_coords, name=name)
        for part in patterns.values() if isinstance(patterns, xr.Dataset) else [patterns]:
            part.attrs.update(attrs)
        return patterns if attrs else result.with_scaling(patterns, "components")

    def _score_map(self, result: Result, rows: RowMapper) -> RowMap:
        """Return the row map that gives the real and imaginary part of each projection, in turn."""
        if "projection" not in result.cache:
            result.cache["projection"] = result.as_real(result.duals)
        real = result.cache["projection"]
        return Project.of(real, rows.order, result.samples(rows.source), rows.dtype, least_squares=False)

    def _complex_scores(self, result: Result, rows: RowMapper) -> tuple[Any, RowMap | None]:
        """Return the scores, and the row map that they are yet to be computed by."""
        parts = rows.map(row_map := self._score_map(result, rows), "transform")
        return parts[..., ::2] + 1j * parts[..., 1::2], row_map

    def _scores(
        self,
        result: Result,
        data: DataLike,
        out: PathLike | None,
        overwrite: bool,
        storage_options: StorageOptions,
        known: Array | None = None,
        column: str | None = None,
    ) -> Any:
        _refuse_column(column)
        rows = self._open(result, data, out, overwrite, storage_options)
        if out is not None:
            check_output(out, overwrite=overwrite, source=rows.source, storage_options=storage_options)
        values, row_map = self._complex_scores(result, rows)
        if out is None:
            if (library := self._wants_frames()) == "polars":
                raise InputError("Polars has no complex numbers: use set_output(transform='pandas')")
            names = self._mode_names(result) if library else None
            scores = scores_like(rows.source, values, names)
            return result.with_scaling(scores, "scores")
        scores = label_samples(rows.source, values, result.mode_coords, "scores")
        rows.write(split_parts(result.with_scaling(scores, "scores")), row_map)
        forget_appends(out, storage_options)
        return None

    def _fit_for_scores(
        self,
        data: DataLike,
        out: PathLike | None,
        overwrite: bool,
        storage_options: StorageOptions,
        column: str | None = None,
        **options: Any,
    ) -> Callable[[], Any]:
        _refuse_column(column)
        if not is_complex(data):
            return super()._fit_for_scores(split_parts(data), out, overwrite, storage_options, **options)
        if out is not None:
            check_output(out, overwrite=overwrite, storage_options=storage_options)
        self.fit(data, storage_options=storage_options, **options)
        return partial(self.transform, data, out=out, overwrite=overwrite, storage_options=storage_options)

    def _append(self, *arguments: Any) -> NoReturn:
        raise InputError(
            f"the complex scores of a {type(self).__name__} cannot be appended to: score the whole record "
            "with overwrite=True"
        )


def _refuse_column(column: str | None) -> None:
    if column is not None:
        raise InputError("a list column cannot hold complex scores: leave out `column`")


def _real_scores(scores: Any, names: Array, storage_options: StorageOptions) -> Any:
    """Return complex scores as those of `ComplexResult.as_real`, which has twice the modes."""
    if isinstance(scores, pd.DataFrame):
        numbers = {name: number for number, name in enumerate(names, 1)}
        modes = _checked_modes([numbers.get(name, name) for name in scores.columns], len(names))
        values = np.ascontiguousarray(scores, complex).view(np.float64)
        return pd.DataFrame(values, scores.index, (2 * modes[:, None] - [1, 0]).ravel())
    if isinstance(scores, np.ndarray) or (
        is_dask(scores) and not isinstance(scores, xr.DataArray | xr.Dataset)
    ):
        if scores.ndim != 2 or scores.shape[1] != len(names):
            raise InputError(
                f"scores of shape {scores.shape} are not those of {len(names)} modes: label them"
            )
        return split_parts(scores + 0j).reshape(len(scores), -1)
    if not isinstance(scores, xr.DataArray) or PART in scores.dims:
        source = read(scores, feature_dims=("mode", PART), duplicates="keep", storage_options=storage_options)
        if not has_parts(source):
            raise InputError("these are not complex scores: have `transform` write them to .nc or .zarr")
        scores = join_parts(to_dataset(source)[source.fields[0].name])
    if "mode" not in scores.coords:
        raise InputError("the scores have no coordinate `mode`: give them one, which counts from 1")
    scores = scores if "mode" in scores.dims else scores.expand_dims("mode", -1)
    modes = _checked_modes(scores["mode"].values, len(names))
    parts = [scores.real.assign_coords(mode=2 * modes - 1), scores.imag.assign_coords(mode=2 * modes)]
    return xr.concat(parts, "mode")


def _checked_modes(labels: Any, count: int) -> Array:
    modes = np.asarray(labels)
    if modes.dtype.kind not in "iu" or not np.isin(modes, np.arange(1, count + 1)).all():
        raise InputError(f"the scores' modes are not among the model's, 1 to {count}: label them so")
    return modes
