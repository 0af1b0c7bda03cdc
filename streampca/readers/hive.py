"""The keys of Hive folders, such as `year=2020/region=north`, as label columns."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from streampca.readers.filesystem import File
from streampca.readers.label_columns import ConstantColumn
from streampca.readers.tables import TableFile
from streampca.readers.times import parse_iso

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")  # as a number, 007 would lose its zeros


def key_names(files: Sequence[File]) -> list[str]:
    return list(dict.fromkeys(unquote(name) for file in files for name, _ in file.partition))


def with_keys(files: Sequence[File], tables: Sequence[TableFile]) -> list[TableFile]:
    """Give each table the keys of its folders, but for any that it has as columns already."""
    keys = [
        {unquote(name): unquote(text) for name, text in file.partition if text != _NULL} for file in files
    ]
    tables = list(tables)
    for name in key_names(files):
        texts = [own[name] for own in keys if name in own]
        whole = all(map(_INTEGER.fullmatch, texts))
        dated = parse_iso(np.array(texts, object)) is not None
        for number, (table, own) in enumerate(zip(tables, keys, strict=True)):
            if name not in (*table.unread, *table.labels.columns, *table.features):
                value: Any = int(own[name]) if whole and name in own else own.get(name)
                column = ConstantColumn(value, table.array.shape[0], dated)
                tables[number] = table._replace(unread={**table.unread, name: column})
    return tables
