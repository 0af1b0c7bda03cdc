"""Adding rows to a table, atomically: it is copied under a hidden name, extended there, and renamed."""

from __future__ import annotations

import csv
import io
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, TYPE_CHECKING

import pandas as pd
import xarray as xr

from streampca.engine import Executor
from streampca.errors import InputError, require
from streampca.readers.filesystem import wrap_io_errors
from streampca.typing import PathLike, StorageOptions
from streampca.writers.dispatch import checked_target
from streampca.writers.tables import unescape_formula, write_parquet, write_text
from streampca.writers.target import Target, holding_lock, stage

if TYPE_CHECKING:
    import pyarrow

_TAIL_BYTES = 1 << 22  # more than a line of the widest table
_ZONE = re.compile(r":\d\d(\.\d+)?([+-]\d\d:?\d\d|Z)")


def appendable_target(out: PathLike, storage_options: StorageOptions) -> tuple[Target, str]:
    """The target and its format, once it is found that it can be replaced in one step."""
    target, file_format = checked_target(out, True, (), None, storage_options, None)
    if file_format == "npy":
        raise InputError(
            f"cannot append to {target.display_name}, as .npy has no times to tell which samples it holds: "
            "end the output in .nc, .parquet or .csv"
        )
    if file_format == "zarr" and target.filesystem is not None:
        raise InputError(
            f"cannot append to {target.display_name}, as a Zarr store at a URL cannot be replaced in one "
            "step: end the output in .nc, .parquet or .csv, or append to a local store"
        )
    return target, file_format


def output_lock(
    target: Target, on_waiting: Callable[[], None] = lambda: None
) -> AbstractContextManager[None]:
    """Hold an output's lock. Its file is hidden, so that no glob for data matches it."""
    folder, name = os.path.split(target.path)
    return holding_lock(replace(target, path=os.path.join(folder, f".{name}")), on_waiting)


@dataclass(eq=False)
class StoredTable(ABC):
    """A table that is to be extended, or to be made if it does not exist."""

    target: Target
    exists: bool

    @property
    @abstractmethod
    def headers(self) -> list[str]:
        """The names of its columns."""

    @property
    def scaling(self) -> str | None:
        """The attribute `scaling`, if the format has a place for it."""
        return None

    @property
    def n_loaded(self) -> int:
        """How many of its rows `extend` holds in memory."""
        return 0

    @abstractmethod
    def columns(self, names: Sequence[str]) -> list[pd.Series]:
        """Read some columns."""

    @abstractmethod
    def extend(self, rows: xr.DataArray, time: str, resolution: str | None, executor: Executor) -> None:
        """Add rows that have its columns. `resolution` is the coarsest in which a new table spells dates."""

    @staticmethod
    def has_zone(dates: pd.Series) -> bool:
        return bool(_ZONE.search(str(dates.iloc[0])))

    def _open(self) -> IO[bytes]:
        file: IO[bytes] = (self.target.filesystem or io).open(self.target.path, "rb")
        return file

    def _damage(self, fault: object) -> InputError:
        return InputError(
            f"cannot append to {self.target.display_name}, as it does not read as a table of scores "
            f"({str(fault).strip()}): mend it, or choose another output"
        )


@dataclass(eq=False)
class TextTable(StoredTable):
    """CSV or TSV. Its bytes stay as they are, and new rows follow them."""

    separator: str

    @cached_property
    def _ends(self) -> tuple[str, str]:
        """The first line and the last, with their line ends."""
        with self._open() as file:
            first, size = file.readline(_TAIL_BYTES), file.seek(0, io.SEEK_END)
            file.seek(max(0, size - 4 * len(first) - (1 << 16)))
            last = file.read().splitlines(keepends=True)[-1]
        return first.decode("utf-8-sig", "replace"), last.decode("utf-8-sig", "replace")

    def _cells(self, line: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=self.separator))
        except csv.Error as error:
            raise self._damage(error) from None

    @cached_property
    def headers(self) -> list[str]:
        return [unescape_formula(name) for name in self._cells(self._ends[0])] if self.exists else []

    def columns(self, names: Sequence[str]) -> list[pd.Series]:
        if not self._ends[1].endswith("\n"):
            raise self._damage("its last line has no line end, and so may have been cut short")
        numbers = [self.headers.index(name) for name in names]
        try:
            with self._open() as file:
                frame = pd.read_csv(
                    file,
                    sep=self.separator,
                    header=0,
                    names=range(len(self.headers)),
                    usecols=numbers,
                    dtype=object,
                    na_filter=False,
                )
        except ValueError as error:
            raise self._damage(error) from None
        return [frame[number].map(unescape_formula) for number in numbers]

    def extend(self, rows: xr.DataArray, time: str, resolution: str | None, executor: Executor) -> None:
        line_end = "\n" if self.exists and not self._ends[0].endswith("\r\n") else "\r\n"
        last = dict(zip(self.headers, self._cells(self._ends[1]), strict=False)) if self.exists else {}
        # Readers of CSV expect one format in a column, so new dates are spelled as the last one was.
        if (spelled := last.get(time, time)) != time:
            resolution = "us" if "." in spelled else "s" if ":" in spelled else "D"
        with stage(self.target) as temporary:
            if self.exists:
                with self._open() as earlier, temporary.open("wb") as copy:
                    shutil.copyfileobj(earlier, copy)
            write_text(
                rows,
                temporary,
                executor,
                self.separator,
                append=self.exists,
                resolution=resolution or "s",
                line_end=line_end,
            )


class ParquetTable(StoredTable):
    """Parquet. It has no way to grow, so it is written again, with its rows in order of time."""

    @cached_property
    def _metadata(self) -> pyarrow.parquet.FileMetaData:
        with wrap_io_errors(self.target.display_name), self._open() as file:
            return require("pyarrow.parquet", "parquet").read_metadata(file)

    def _read(self, names: Sequence[str] | None = None) -> pyarrow.Table:
        with wrap_io_errors(self.target.display_name), self._open() as file:
            return require("pyarrow.parquet", "parquet").ParquetFile(file).read(names)

    @cached_property
    def headers(self) -> list[str]:
        return list(self._metadata.schema.to_arrow_schema().names) if self.exists else []

    @property
    def scaling(self) -> str | None:
        scaling = (self._metadata.metadata or {}).get(b"scaling")
        return None if scaling is None else str(scaling.decode(errors="replace"))

    @property
    def n_loaded(self) -> int:
        return int(self._metadata.num_rows) if self.exists else 0

    def columns(self, names: Sequence[str]) -> list[pd.Series]:
        table = self._read(names)
        return [table[name].to_pandas() for name in names]

    def extend(self, rows: xr.DataArray, time: str, resolution: str | None, executor: Executor) -> None:
        arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
        with stage(self.target) as temporary:
            write_parquet(rows, temporary, executor)
            if not self.exists:
                return
            earlier = self._read()
            with temporary.open("rb") as file:
                new = parquet.ParquetFile(file).read()
            try:
                table = arrow.concat_tables([earlier, new], promote_options="permissive")
            except arrow.ArrowException as error:
                raise InputError(
                    f"cannot append to {self.target.display_name}, as its columns have other types "
                    f"({error}): convert the samples' labels, or choose another output"
                ) from None
            order = table[time].to_pandas().sort_values(kind="stable").index.to_numpy()
            parquet.write_table(table.take(order), temporary, use_dictionary=self.headers[: -rows.shape[1]])


def open_table(target: Target, file_format: str, exists: bool) -> StoredTable:
    if file_format == "parquet":
        return ParquetTable(target, exists)
    return TextTable(target, exists, "," if file_format == "csv" else "\t")
