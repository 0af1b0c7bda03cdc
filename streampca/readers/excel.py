"""Excel workbooks. openpyxl streams one sheet's rows into a scratch CSV file, so the same rules hold."""

from __future__ import annotations

import csv
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import Any

import openpyxl

from streampca.errors import InputError
from streampca.readers.csv import read_text
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.plain_text import PlainText
from streampca.readers.source import ReadOptions, format_names
from streampca.readers.tables import TableFile


def _has_values(sheet: Any) -> bool:
    return any(cell is not None for row in sheet.values for cell in row)


def _choose_sheet(sheets: list[Any], wanted: str | int | None, where: str) -> Any:
    if wanted is None:
        sheets = [sheet for sheet in sheets if _has_values(sheet)] or sheets[:1]
        found = sheets
    else:
        found = [sheet for number, sheet in enumerate(sheets) if wanted in (number, sheet.title)]
    if len(found) != 1:
        fault = "several sheets" if found else f"no sheet {wanted!r}"
        raise InputError(
            f"{where} has {fault}: set sp.open's sheet= to one of "
            f"{format_names(sheet.title for sheet in sheets)}"
        )
    return found[0]


def _lines(file: File, wanted: str | int | None) -> Iterator[str]:
    """A sheet's rows as lines of CSV. A formula gives the value that was saved with it."""
    as_line = csv.writer(SimpleNamespace(write=str)).writerow
    with (
        wrap_io_errors(file.name),
        file.open() as handle,
        closing(openpyxl.load_workbook(handle, read_only=True, data_only=True, keep_links=False)) as book,
    ):
        widths = {sheet.title: sheet.max_column or 0 for sheet in book.worksheets}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs state too few rows or columns
        sheet = _choose_sheet(book.worksheets, wanted, file.name)
        for row in sheet.values:
            yield as_line([*row, *[None] * (widths[sheet.title] - len(row))])


def open_excel(file: File, options: ReadOptions, order: Sequence[Any] | None) -> TableFile:
    """Open one sheet of an .xlsx file. `order` is the order of the columns in an earlier file."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it leaves out
        text = PlainText(file, partial(_lines, file, options.sheet))
        return read_text(text, options._replace(sep=",", encoding=None), order)
