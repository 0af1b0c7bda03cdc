"""Moved."""

from streampca.readers.parquet import open_parquet_file as open_file  # noqa: F401
