"""The passes over two joined fields: the first of each, and those that multiply one's scores by the other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.block import Block
from streampca.engine import BlockPlan, Executor, Partition, Reduction
from streampca.errors import InputError
from streampca.models.coupled.pairs import naming
from streampca.preprocess import BlockPreprocessor, GapTreatment, Preprocessor
from streampca.solvers.conclude import design_basis
from streampca.solvers.gaps import explaining_faults
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.problem import split
from streampca.typing import Array

# The products that a pass can take, each as (the field that is scored, the field that those scores multiply).
OWN, CROSS = ((0, 0), (1, 1)), ((0, 1), (1, 0))


@dataclass(frozen=True, eq=False)
class Measured:
    """A field after its first pass."""

    passes: Passes
    first: FirstPass[Any]

    @property
    def rows(self) -> Array:
        """Marks the samples that count."""
        marked = np.zeros(self.passes.shape[0], bool)
        for start, stop in np.concatenate(self.first.statistics.row_ranges):
            marked[start:stop] = True
        return marked

    @property
    def squares(self) -> Array:
        """Each feature's sum of squared anomalies, after scaling and weighting."""
        return np.asarray(self.first.statistics.squares * self.first.multiplier**2)

    @property
    def freedom(self) -> int:
        """The samples' degrees of freedom that the baseline leaves."""
        statistics = self.first.statistics
        return statistics.counts.rows - self.passes.problem.n_regressors(statistics.regression)

    def preprocessor(self) -> Preprocessor:
        return self.passes.problem.preprocessor(
            self.first.statistics, (self.first.scale, self.first.multiplier)
        )

    def take_matrix(self) -> Array:
        """Return the Gram or scatter matrix of the anomalies, and free the accumulator."""
        statistics = self.first.statistics
        matrix = statistics.scatter.to_dense(self.first.pending)
        statistics.scatter = split(statistics)[0].scatter = None
        return np.asarray(matrix)

    def project_back(self, series: Array) -> Array:
        """Make a pass by columns for `series @ anomalies`."""
        product = self.passes.project_back(self.first, series)
        if (extra := split(self.first.statistics)[1]) is not None:
            for row, along in zip(product, series @ design_basis(self.passes, self.first), strict=True):
                row += along @ extra
        product *= self.first.multiplier
        return product


def _keeping(passes: Passes, rows: Array) -> GapTreatment:
    """The field's treatment of gaps, for these samples alone."""
    everything = GapTreatment(rows, np.ones(passes.shape[1], bool), passes.problem.design)
    return replace(passes.treatment or everything, rows=rows)


def first_passes(
    both: Sequence[Passes], start: Callable[[Array], Any], treat: Callable[[int, Array], GapTreatment | None]
) -> list[Measured]:
    """Make each field's first pass. Make it again if it has values for samples that the other lacks.

    `treat` plans a field's treatment of gaps in the remaining rows, as the others must not affect it.
    """

    def measure(field: int) -> Measured:
        passes = both[field]
        with naming(field), explaining_faults(passes.data, passes.executor):
            return Measured(passes, passes.first(start))

    fields = [measure(0), measure(1)]
    rows = [field.rows for field in fields]
    if not (common := rows[0] & rows[1]).any():
        raise InputError("x and y have values for none of the same samples: check their missing values")
    for field, passes in enumerate(both):
        if not np.array_equal(rows[field], common):
            del fields[field]  # to make room for the next accumulator
            passes.treatment = treat(field, common)
            passes.treatment = _keeping(passes, common)
            fields.insert(field, measure(field))
    return fields


@dataclass(frozen=True, eq=False)
class _Anomalies:
    """Takes one field's centred anomalies out of a block that holds both."""

    columns: slice
    treatment: GapTreatment
    preprocessor: BlockPreprocessor

    def __call__(self, block: Block) -> Array:
        values = block.values[:, self.columns]
        own = Block(values, block.rows, slice(0, values.shape[1]))
        return self.preprocessor.apply(self.treatment.apply(own, self.preprocessor.samples))


def _add_products(
    anomalies: Sequence[_Anomalies],
    vectors: Sequence[Array] | None,
    wanted: Sequence[tuple[int, int]],
    sub_block: int,
    sums: list[Array] | None,
    block: Block,
) -> list[Array] | None:
    for part in block.split_rows(sub_block):
        values = [field(part) for field in anomalies]
        scores = (
            values if vectors is None else [own @ rows.T for own, rows in zip(values, vectors, strict=True)]
        )
        if sums is None:
            sums = [np.zeros((scores[scored].shape[1], values[other].shape[1])) for scored, other in wanted]
        for total, (scored, other) in zip(sums, wanted, strict=True):
            total += scores[scored].T @ values[other]
    return sums


def _add_sums(first: list[Array], second: list[Array]) -> list[Array]:
    return list(map(np.add, first, second))


class JointPasses:
    """Passes over blocks of whole rows of both fields, which are counted in `made`."""

    def __init__(
        self,
        fields: Sequence[Measured],
        executor: Executor,
        plan: BlockPlan,
        partition: Partition,
        label: str,
    ) -> None:
        self.executor, self.plan, self.partition, self.label = (
            executor.following(plan),
            plan,
            partition,
            label,
        )
        self.made, width = 0, fields[0].passes.shape[1]
        self.anomalies = [
            _Anomalies(
                columns,
                _keeping(field.passes, field.rows),
                field.preprocessor().centred().for_blocks(field.passes.data.samples),
            )
            for field, columns in zip(fields, (slice(width), slice(width, None)), strict=True)
        ]

    def products(self, vectors: Sequence[Array] | None, wanted: Sequence[tuple[int, int]]) -> list[Array]:
        """Return `(A @ vectors.T).T @ B` for each wanted pair (A, B), or with no vectors `A.T @ B`."""
        self.made += 1
        update = partial(_add_products, self.anomalies, vectors, wanted, self.plan.sub_block)
        sums = self.executor.reduce(Reduction(self.label, update, _add_sums), self.partition)
        assert sums is not None
        return sums
