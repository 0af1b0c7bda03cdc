"""CSV and TSV files, parsed by pandas one block of lines at a time.

Opening parses the whole file once, to check it, count its rows and load its labels. It keeps the numbers of a
large file on disk, where there is room.
"""

from __future__ import annotations

import csv
import io
import re
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, islice
from typing import IO, Any

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.readers.filesystem import Fetch, File
from streampca.readers.lazy import LazyArray, Region, edge_overlaps
from streampca.readers.parsed_blocks import ParsedBlocks
from streampca.readers.plain_text import PlainText, encoding_error, plain_text
from streampca.readers.source import BLANKS, NoRows, ReadOptions
from streampca.readers.tables import (
    TableFile,
    check_has_features,
    check_label,
    holds_numbers,
    in_column_order,
    score_columns,
    wanted_columns,
)
from streampca.readers.text_labels import TextColumn, holds_words, long_labels
from streampca.typing import Array

BLOCK_BYTES = 4 << 20
_FEW_BLOCKS = 4  # that are quick to parse again
_PARSERS = 2  # threads while opening, each of which holds about six times its block
_LONGEST_RECORD = 64 << 20
_TAIL_BYTES = 1 << 14
_FIRST_RECORDS = 21
_INDEX = ""
_BLANK = " \t\r\n,;|"
_EXCEL_HINT = re.compile(r"sep=.\s*$")
_DECIMAL_COMMA = r"^(-?\d+),(\d+)$"
_NUMBER = re.compile(r"[+-]?[\d.,]*\d\.?(e[+-]?\d+)?", re.IGNORECASE)
_BARE_CR = re.compile(rb"\r(?!\n)")
_OR_OPTIONS = (
    ". If it marks a gap, list it in sp.open's missing_values=. If its row holds units or notes, remove the "
    "row; if that is the header, give the number of lines above it in skip_rows="
)
_SKIP_TITLE = "if it has a title, give the number of lines above the header in sp.open's skip_rows="


def _filled_end(handle: IO[bytes], end: int) -> int:
    """The offset at which the data ends, before any empty rows that a spreadsheet left under it."""
    top, filled = handle.tell(), 0
    while end > top and not filled:
        start = handle.seek(max(top, end - _TAIL_BYTES))
        filled = len(handle.read(end - start).rstrip(_BLANK.encode()))
        end = start + filled
    handle.seek(top)
    return end


def _unterminated_length(handle: IO[bytes], size: int) -> int:
    """The length of the last line if it has values but no line end; else 0."""
    line, end = b"", size
    while end and b"\n" not in line and len(line) < _LONGEST_RECORD:
        start = handle.seek(max(0, end - _TAIL_BYTES))
        line, end = handle.read(end - start).replace(b"\r", b"\n") + line, start
    _, found, line = line.rpartition(b"\n")
    return len(line) if found and line.strip(_BLANK.encode()) else 0


@contextmanager
def _lines_from(file: File, offset: int) -> Iterator[IO[str]]:
    """A file's lines, however they end. In Latin-1 each byte is one character, so lengths give offsets."""
    with file.open() as handle:
        handle.seek(offset)
        yield io.TextIOWrapper(handle, "latin-1", newline="")


def _whole_records(lines: IO[str], start: str, where: str) -> bytes:
    """`start`, and what follows up to the end of a record. A line break inside quotes does not end one."""
    parts, quotes, length = [start], start.count('"'), len(start)
    while (quotes % 2 or not parts[-1].endswith(("\n", "\r"))) and (line := lines.readline(_LONGEST_RECORD)):
        parts.append(line)
        quotes, length = quotes + line.count('"'), length + len(line)
        if length >= _LONGEST_RECORD:
            raise InputError(
                f"{where} has a quote or a line that never ends: close it, or save the file again"
            )
    return "".join(parts).encode("latin-1")


def _blocks(text: PlainText, offset: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Blocks of whole records between two offsets, each with its own."""
    with text.file.open() as handle:
        handle.seek(offset)
        end = _filled_end(handle, size)
    with _lines_from(text.file, offset) as lines:
        while offset < end and (
            data := _whole_records(lines, lines.read(min(BLOCK_BYTES, end - offset)), text.original.name)
        ):
            yield offset, data
            offset += len(data)


def _first_records(text: PlainText, skip_rows: int, size: int) -> Iterator[tuple[int, str]]:
    """The records that are not blank, after `skip_rows` lines, each with its offset."""
    with _lines_from(text.file, 0) as lines:
        # A title may hold a lone quote, but a title cell of a sheet may hold a line break.
        by_record = text.original.format() == "excel"
        skipped = iter(lambda: _whole_records(lines, "", text.original.name), b"") if by_record else lines
        offset = sum(map(len, islice(skipped, skip_rows)))
        while offset < size and (data := _whole_records(lines, "", text.original.name)):
            record = data.decode("utf-8-sig")
            if record.replace('""', "").strip(_BLANK) and not _EXCEL_HINT.match(record):
                yield offset, record
            offset += len(data)


def _cells(records: list[str], separator: str) -> list[list[str]]:
    """The fields of some records, split as pandas will split them."""
    if separator == BLANKS:
        records = [record.replace("\t", " ").strip() for record in records]
    delimiter = " " if separator == BLANKS else separator
    return list(csv.reader(records, delimiter=delimiter, skipinitialspace=separator != " "))


def _separator(line: str, below: list[str]) -> str:
    """The first candidate separator that gives the lines `below` as many fields as the first line."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    marks = [mark for mark in "\t;|," if mark in unquoted] or [","]
    for mark in marks if len(marks) > 1 else ():
        first, *rows = (row for row in csv.reader([line, *below], delimiter=mark) if any(row))
        if all(len(row) - len(first) in (0, 1) for row in rows[:-1] or rows):  # the last may be cut short
            return mark
    return marks[0]


def _read_header(text: PlainText, options: ReadOptions, size: int) -> tuple[int, dict[str, Any]]:
    """The offset of the rows below any header line, and the arguments of `pandas.read_csv` for them."""
    file, header = text.original, options.header
    offsets, records = [], []
    for offset, record in islice(_first_records(text, options.skip_rows, size), _FIRST_RECORDS):
        offsets.append(offset)
        records.append(record)
    if not records:
        below = f" below skip_rows={options.skip_rows}" if options.skip_rows else ""
        raise NoRows(f"{file.name} is empty{below}: give a file with a header line and rows of numbers")
    line = records[0]
    if "\0" in line:  # as in a tar file, or in UTF-16 with no byte-order mark
        raise encoding_error(file, options.encoding)
    separator = options.sep or _separator(line, records[1:])
    names, *rows = _cells(records, separator)
    names = [name.strip() for name in names]
    if header is False:
        rows.insert(0, names)
        names = [str(number) for number in range(len(names))]
    last = rows[-1][0].strip() if rows and len(names) == len(rows[-1]) == 1 else ""
    if re.search(r"\d", last) and not any(_NUMBER.fullmatch(row[0].strip()) for row in rows):
        raise InputError(
            f"{file.name} has one column, of text such as {last[:40]!r}: give its separator in sp.open's "
            f"sep=, as in sep=r'{BLANKS}' for spaces; or, {_SKIP_TITLE}"
        )
    one_more = rows and all(len(row) == len(names) + 1 and row[-1].strip() for row in rows)
    if len(names) > 1 and one_more and file.format() != "excel":
        names.insert(0, _INDEX)  # R names no column of row names
    if rows and len(rows[0]) > len(names) and any(rows[0][len(names) :]):
        raise InputError(
            f"the first line of {file.name}, {line.strip()[:40]!r}, has fewer fields than the next: "
            f"{_SKIP_TITLE}; or else name every column"
        )
    cells = "\n".join(cell for row in rows for cell in row)
    decimal = "," if separator == ";" and re.search(_DECIMAL_COMMA, cells, re.MULTILINE) else "."
    if names[0] == "Unnamed: 0":  # an index that went through pandas twice
        names[0] = _INDEX
    if header is None:
        _check_names(file, names, rows)
    names = [name or (f"unnamed {i + 1}" if i else _INDEX) for i, name in enumerate(names)]
    words = [marker for marker in options.missing_values or () if isinstance(marker, str)]
    start = [*offsets, size][header is not False]
    return start, {"sep": separator, "decimal": decimal, "names": names, "na_values": words or None}


def _check_names(file: File, names: list[str], rows: list[list[str]]) -> None:
    """Raise if the first line could be data rather than a header."""
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    counted = numbers in ([str(i + first) for i in range(len(numbers))] for first in (0, 1))
    # Only a word above a number shows a header: text columns start with a word either way.
    over_numbers = {
        name
        for row in rows
        for name, cell in zip(names, row, strict=False)
        if _NUMBER.fullmatch(cell.strip())
    }
    words = {name.lower() for name in over_numbers.difference(numbers)} - {"", "na", "nan", "n/a", "null"}
    if names[0] != _INDEX and not counted and (2 * len(numbers) >= len(names) or not words):
        raise InputError(
            f"the first line of {file.name} holds numbers, so it may be data or a header: "
            f"say which with sp.open's header=False or header=True; or, {_SKIP_TITLE}"
        )


def _parse(data: bytes | memoryview, parser_args: dict[str, Any]) -> pd.DataFrame:
    return pd.read_csv(
        io.BytesIO(_BARE_CR.sub(b"\n", data)),  # pandas misreads an indented line after a bare CR
        header=None,
        index_col=False,
        skipinitialspace=parser_args["sep"] != " ",
        low_memory=False,
        **parser_args,
    )


def _parse_ahead(
    blocks: Iterator[tuple[int, bytes]], parser_args: dict[str, Any]
) -> Iterator[tuple[int, bytes, pd.DataFrame]]:
    """Yield each block with its table, in order, while threads parse the next ones."""
    waiting = deque[tuple[int, bytes, Future[pd.DataFrame]]]()
    with ThreadPoolExecutor(_PARSERS) as pool:
        while True:
            for offset, data in islice(blocks, _PARSERS - len(waiting)):
                waiting.append((offset, data, pool.submit(_parse, data, parser_args)))
            if not waiting:
                return
            offset, data, table = waiting.popleft()
            yield offset, data, table.result()
            del data, table


def _check_full_lines(file: File, data: bytes, parser_args: dict[str, Any], first_row: int) -> None:
    """Raise if a line is short of fields. Between runs of blanks, nothing shows which one is missing."""
    last = _parse(data, parser_args | {"na_filter": False}).iloc[:, -1]
    if len(short := np.flatnonzero(last == "")):
        raise InputError(
            f"data row {first_row + short[0] + 1} of {file.name} has fewer fields than the header: write "
            f"each gap as NA; or, {_SKIP_TITLE}"
        )


class _CsvArray(LazyArray):
    """The numeric columns of a text file. `spans` holds the offset and size of each block of lines."""

    def __init__(
        self,
        text: PlainText,
        parser_args: dict[str, Any],
        features: list[str],
        spans: list[tuple[int, int]],
        rows: list[int],
        skip_empty: bool,
        parsed: ParsedBlocks,
    ) -> None:
        self.text, self.parser_args, self.features, self.spans = text, parser_args, features, spans
        self.edges, self.skip_empty, self.parsed = [0, *accumulate(rows)], skip_empty, parsed
        self.shape, self.dtype = (self.edges[-1], len(features)), np.dtype(np.float64)
        self.file, self.remote, self.portable = text.original, text.file.remote, text.copy is None

    def read_into(self, region: Region, out: Array) -> None:
        def read_block(fetch: Fetch, overlap: tuple[int, slice, slice]) -> None:
            number, inside, target = overlap
            if number in self.parsed:
                out[target] = self.parsed.get(number, self.features[region[1]])[inside]
                return
            frame = _parse(fetch(*self.spans[number]), self.parser_args)
            frame = frame.dropna(how="all") if self.skip_empty else frame
            out[target] = frame[self.features[region[1]]].iloc[inside].to_numpy(np.float64)

        self.text.file.read_ranges(read_block, edge_overlaps(region[0], self.edges))

    def words(self, names: list[str], number: int) -> pd.DataFrame:
        """Some columns of one block, as text. Words such as NA and None are no gaps: NA may be Namibia."""
        parts, gaps = [], ["", *(self.parser_args["na_values"] or ())]
        args = self.parser_args | {
            "usecols": names,
            "dtype": object,
            "keep_default_na": False,
            "na_values": gaps,
        }
        self.text.file.read_ranges(
            lambda fetch, span: parts.append(_parse(fetch(*span), args)), [self.spans[number]]
        )
        return parts[0]

    def column(self, name: str, number: int) -> Array:
        """The `words` of one column."""
        return np.asarray(self.words([name], number)[name])


def _check_no_totals(file: File, last_row: pd.Series[float], totals: pd.Series[float]) -> None:
    """Raise if the last row is the sum of the others. As a sample it would be the leading mode."""
    above = totals[last_row.index] - last_row
    if np.count_nonzero(last_row) > 1 and np.allclose(last_row, above, rtol=1e-3, atol=0):
        raise InputError(
            f"the last row of {file.name} is the total of the rows above it: remove it, "
            "or pass a DataFrame if it is a sample"
        )


def _typed(keys: pd.Series[Any], decimal: str, is_label: bool) -> pd.Series[Any]:
    """A column of keys as numbers, unless that would change them, as it would change 007.

    A column in `labels` also stays text if two keys would become one, as 1.1 and 1.10 would, or if all are
    like the telephone number +4420.
    """
    text = keys.dropna().astype(str)
    if text.str.match(r"0\d").any():
        return keys
    try:
        numbers = pd.to_numeric(text.str.replace(decimal, "."))
    except ValueError:
        return keys
    if is_label and len(text) and (numbers.nunique() < text.nunique() or text.str.fullmatch(r"\+\d+").all()):
        return keys
    if numbers.dtype.kind in "iu" and len(numbers) < len(keys):
        numbers = numbers.convert_dtypes()  # as floats, long keys would lose digits
    return numbers.reindex(keys.index)


def _scan(text: PlainText, options: ReadOptions, order: Sequence[Any] | None) -> TableFile:
    """Parse every block, to find which columns are numeric and to collect the labels."""
    file, plain = text.original, text.file
    with plain.open() as handle:
        unended = _unterminated_length(handle, plain.size)
    size = plain.size - unended * options.growing
    start, parser_args = _read_header(text, options, size)
    names = [name for name in parser_args["names"] if name != _INDEX]
    unnamed = {name for name in names if name.startswith("unnamed ")}
    wanted = wanted_columns(names, options, file.name)
    keys = parser_args["names"] if score_columns(names, options) else [_INDEX, *options.carried]
    keys = [name for name in keys if name in parser_args["names"] and name not in (wanted or ())]
    parser_args["dtype"] = dict.fromkeys(keys, object)
    spans, rows, labels, used = list[tuple[int, int]](), list[int](), [], []
    numeric: set[str] = set()
    totals = last_row = pd.Series(dtype=float)
    textual: dict[str, None] = dict.fromkeys(name for name in (*keys, options.key) if name in names)
    worth_keeping = size > _FEW_BLOCKS * BLOCK_BYTES and not plain.remote
    parsed = ParsedBlocks(max(size, options.total_bytes) * worth_keeping)
    for offset, data, frame in _parse_ahead(_blocks(text, start, size), parser_args):
        present = frame.notna()
        if parser_args["sep"] == BLANKS and not present.iloc[:, -1].all():
            _check_full_lines(file, data, parser_args, sum(rows))
        used.append(present.any(axis=1).to_numpy())
        filled = frame.columns[present.any()].drop([*keys, options.key], errors="ignore")
        for name in sorted(filled, key=lambda name: name not in unnamed):  # a title explains the rest
            if holds_numbers(frame[name]):
                numeric.add(name)
                continue
            if name in unnamed and len(unnamed) > 1:
                raise InputError(
                    f"{file.name} has text in columns with no name: {_SKIP_TITLE}; or else name them"
                )
            if wanted is None or name in wanted:
                column = frame[name]
                if parser_args["decimal"] == ",":  # so that the message shows the cell that is at fault
                    column = column.replace(_DECIMAL_COMMA, r"\1.\2", regex=True)
                check_label(column, file.name, sum(rows), wanted is not None or name in numeric, _OR_OPTIONS)
            textual[name] = None
        if used[-1].any():
            numbers = frame[[name for name in wanted or names if name in numeric]]
            totals, last_row = (
                totals.add(numbers.sum().astype(float), fill_value=0),
                numbers.iloc[np.flatnonzero(used[-1])[-1]],
            )
            if used[-1].all():  # whether empty rows are samples is not known yet
                parsed.put(len(spans), numbers)
        spans.append((offset, len(data)))
        rows.append(len(frame))
        own = frame[[name for name in frame if name in textual or name == _INDEX]]
        if len(spans) == 1:
            n_blocks = max(size, options.total_bytes) / len(data)
            long = long_labels(own.drop(columns=_INDEX, errors="ignore"), n_blocks)
        labels.append(own.drop(columns=list(long)) if long else own)
        del data, frame, own  # before the next blocks are read
    counts = [int(mask.sum()) for mask in used]
    if not sum(counts):
        raise NoRows(f"{file.name} has no rows under its first line: give a header line and rows of numbers")
    if wanted is None and (mixed := [name for name in textual if name in numeric]):
        raise InputError(
            f"column {mixed[0]!r} of {file.name} starts with text and goes on with numbers: correct it, "
            f"or name the numeric columns in variables={_OR_OPTIONS}"
        )
    empty_and_unnamed = unnamed - numeric
    features = in_column_order(
        wanted or [n for n in names if n not in textual and n not in empty_and_unnamed], order
    )
    check_has_features(features, sum(rows), file.name)
    if sum(counts) > 4:
        _check_no_totals(file, last_row.astype(float).dropna(), totals)
    kept = pd.concat(labels, ignore_index=True)
    # Among labelled rows an empty one is a spacer. Where only their place tells rows apart, it is a sample.
    if labelled := bool(long or kept.notna().any(axis=None)):
        kept, rows = kept[np.concatenate(used)].reset_index(drop=True), counts
    parsed = parsed if textual.keys().isdisjoint(features) else ParsedBlocks()
    lines, cut = _CsvArray(text, parser_args, features, spans, rows, labelled, parsed), size < plain.size
    named = keys if score_columns(names, options) else options.labels
    if reread := [name for name, column in kept.items() if column.hasnans and holds_words(column)]:
        words = pd.concat(lines.words(reread, number)[mask] for number, mask in enumerate(used))
        kept[reread] = words[reread].reset_index(drop=True).infer_objects()
    for name in kept.columns.intersection(keys).difference(reread):
        kept[name] = _typed(kept[name], parser_args["decimal"], name in named)
    if _INDEX in kept:
        index = kept.pop(_INDEX)
        kept = kept.set_axis(pd.Index(index).rename(None)) if index.notna().any() else kept
    return TableFile(
        lines,
        rows,
        features,
        kept,
        has_unterminated_line=bool(unended) and not cut,
        skipped_unterminated_line=cut,
        unread={name: TextColumn(partial(lines.column, name), used, length) for name, length in long.items()},
    )


def read_text(text: PlainText, options: ReadOptions, order: Sequence[Any] | None) -> TableFile:
    """Read the text of a file as a table."""
    file = text.original
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # a line with too many fields
            return _scan(text, options, order)
    except UnicodeDecodeError:
        raise encoding_error(file, options.encoding) from None
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        raise InputError(
            f"{file.name} has a line that does not fit its header ({' '.join(str(error).split())}): "
            f"{_SKIP_TITLE}; if it has another separator, give that in sep=; or else give every line the "
            "same fields"
        ) from None


def open_csv(file: File, options: ReadOptions, order: Sequence[Any] | None) -> TableFile:
    """Open a CSV or TSV file. `order` is the order of the columns in an earlier file."""
    return read_text(plain_text(file, options.encoding), options, order)
