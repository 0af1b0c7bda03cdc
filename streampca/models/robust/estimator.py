"""Robust PCA."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from streampca.block import Block
from streampca.errors import InputError
from streampca.graph import RowJob
from streampca.graph.rowmap import WholeRowJob
from streampca.models.fitted import FitResult, Report
from streampca.models.linear import LinearModel
from streampca.models.model import Location, StorageOptions, source_dtype
from streampca.models.options import _is_number, _require, checked_count
from streampca.models.robust.fit import pursue
from streampca.models.robust.pursuit import Splitter, tile_rows
from streampca.models.whole_rows import WholeRows, WholeRowScores, refuse_iterator
from streampca.readers import Source
from streampca.typing import Array


@dataclass(frozen=True)
class RobustReport(Report):
    """Attributes:
    penalty: the weight of the sparse part, as given or as chosen.
    residual: what the two parts leave of the data, relative to the low-rank part.
    dual_residual: how far the conditions of an optimum are from being met, relatively.
    """

    penalty: float = 0.0
    iterations: int = 0
    residual: float = 0.0
    dual_residual: float = 0.0


class Parts(NamedTuple):
    low_rank: Any
    sparse: Any


def _scores(splitter: Splitter, weighted: Array) -> Array:
    return splitter.split(weighted)[0]


@dataclass(frozen=True, eq=False)
class Decompose(WholeRowJob):
    """(2, features): the low-rank part and the sparse one."""

    rows: WholeRows
    splitter: Splitter

    def step(self, state: None, block: Block) -> Array:
        pre, count = self.rows.preprocessor, self.shape[1]
        parts, divisor = np.full((len(block.values), *self.shape), np.nan, self.dtype), pre.divisor()
        for places, values, weighted in self.rows.split_rows(block):
            scores, outlying = self.splitter.split(weighted)
            # A feature of no weight took no part, and is left as it is.
            low = np.where(divisor > 0, scores @ self.splitter.vectors * divisor, values)
            parts[places, 0] = pre.unmask(low, count)
            parts[places, 1] = pre.unmask(np.where(outlying, values - low, 0), count)
        return parts


def _field(which: int, segment: slice, shape: tuple[int, ...], parts: Array) -> Array:
    return parts[..., which, segment].reshape(parts.shape[:-2] + shape)


def _pick(parts: Any, which: int, segment: slice, shape: tuple[int, ...]) -> Any:
    """One part of one variable, on its grid."""
    pick = partial(_field, which, segment, shape)
    if isinstance(parts, np.ndarray):
        return pick(parts)
    samples = parts.ndim - 2
    return parts.map_blocks(
        pick,
        chunks=(*parts.chunks[:samples], *shape),
        drop_axis=[samples, samples + 1],
        new_axis=list(range(samples, samples + len(shape))),
        meta=np.empty((0,) * (samples + len(shape)), parts.dtype),
    )


class RobustPCA(LinearModel):
    """Data as a low-rank part plus sparse errors of any size (Candès, Li, Ma and Wright). No mean is removed.

    Args:
        penalty: the weight of the sparse part. None takes 1 / sqrt(max(samples, features)); more leaves
            fewer outliers and a higher rank.
        tol: what the two parts may leave of the data, relative to the low-rank part.
        max_iter: the iterations that may be taken to get there.
        random_state: the seed of the partial SVDs.

    The other options are those of `PCA`.

    Example:
        >>> random = np.random.default_rng(0)
        >>> data = random.normal(size=(100, 2)) @ random.normal(size=(2, 80))
        >>> data[3, 4] += 1000
        >>> low_rank, sparse = RobustPCA().fit(data).decompose(data)
        >>> round(float(sparse[3, 4]))
        1000
    """

    def __init__(
        self,
        *,
        penalty: float | None = None,
        dim: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
        weights: Any = None,
        tol: float = 1e-7,
        max_iter: int = 1000,
        memory: int | str | None = None,
        random_state: Any = 0,
        progress: bool | None = None,
    ) -> None:
        self.penalty = penalty
        self.dim = dim
        self.variables = variables
        self.weights = weights
        self.tol = tol
        self.max_iter = max_iter
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def fit(self, data: Any, y: Any = None, *, storage_options: StorageOptions = None) -> Self:
        """Find the low-rank part's rank, components and singular values. A fit that fails changes nothing."""
        penalty, limit = self.penalty, checked_count("max_iter", self.max_iter)
        valid = penalty is None or (_is_number(penalty) and 0 < penalty < np.inf)
        _require("penalty", penalty, valid, "a positive number")
        refuse_iterator(self, data)
        source, inputs, problem = self._open_first(data, storage_options)
        found = pursue(source, problem, penalty, limit, self._resources(source))
        report = RobustReport(
            "pursuit",
            masked_features=source.n_features - found.eigensystem.n_features,
            skipped_samples=source.n_samples - int(found.eigensystem.n_samples),
            notes=dict(source.notes),
            penalty=float(found.penalty),
            iterations=found.iterations,
            residual=found.residual,
            dual_residual=found.dual_residual,
        )
        self._result = FitResult.of(self.get_params(), inputs, found.preprocessor, found.eigensystem, report)
        return self

    def _operands(self, source: Source, order: Array | None) -> tuple[WholeRows, Splitter]:
        system, report, executor = self.eigensystem_, self.report_, self._resources(source)
        assert isinstance(report, RobustReport)
        width, typical = source.n_features, system.total_variance**0.5
        rows = min(2 * tile_rows(width), executor.memory // (256 * executor.cores * width))
        splitter = Splitter(
            system.vectors, self.singular_values_, report.penalty, typical, self.tol, self.max_iter
        )
        return WholeRows.of(self._fitted, order, rows), splitter

    def _score_job(self, source: Source, order: Array | None) -> RowJob:
        rows, splitter = self._operands(source, order)
        return WholeRowScores((self.n_components_,), source_dtype(source), rows, partial(_scores, splitter))

    def decompose(
        self,
        data: Any,
        *,
        out: Location | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Parts | None:
        """`low_rank` and `sparse`, shaped and labelled like the data, which need not be the fitted data.

        Paths and lazy data give lazy parts. With `out`, they are written there instead, in bounded memory.
        """
        layout = self._fitted.layout
        source, order = self._fitted.inputs.open(data, storage_options)
        job = Decompose((2, layout.n_features), source_dtype(source), *self._operands(source, order))
        both = self._map(source, job, "decompose", out)
        places = [(segment, grid.shape) for segment, grid in zip(layout.segments, layout.grids, strict=True)]
        parts = Parts._make(
            layout.fields_like(source, [_pick(both, which, *place) for place in places], as_kind=out is None)
            for which in range(2)
        )
        if out is None:
            return parts
        self._write(_as_dataset(parts), source, job, out, overwrite, storage_options)
        return None

    @property
    def singular_values_(self) -> Array:
        """Those of the low-rank part."""
        return np.asarray(np.sqrt(self.explained_variance_ * (self.eigensystem_.n_samples - 1)))


def _as_dataset(parts: Parts) -> xr.Dataset:
    """`low_rank` and `sparse`, or `low_rank_<variable>` and so on where there are several variables."""
    variables = {}
    for name, part in parts._asdict().items():
        fields = list(part.data_vars.values()) if isinstance(part, xr.Dataset) else [part]
        for field in fields:
            key = name if len(fields) == 1 else f"{name}_{field.name}"
            if key in field.coords:
                raise InputError(f"the data has a coordinate called {key}, which the result needs: rename it")
            variables[key] = field
    return xr.Dataset(variables)
