"""Paths, globs, folders and URLs into files."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from streampca.errors import InputError
from streampca.locations import ZARR_MARKS, Options, file_system, is_url, local_path, redact
from streampca.readers.lazy import thread_map
from streampca.readers.storage import File, describe, is_listable, wrap_io_errors

_DATA_NAME = re.compile(r"\.(nc[34]?|cdf|netcdf|h5|hdf5?|he5|zarr|npy|parquet|pq)$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"\.(csv|tsv|tab)$", re.IGNORECASE)


def natural_order(file: File) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", file.name))]


def _as_store(path: str, fs: Any) -> File:
    name = path if fs is None else redact(fs.unstrip_protocol(path))
    return File(path.rstrip("/"), re.sub(r"(?<![:/])/+$", "", name), fs, is_folder=True)


def _entry(path: str, fs: Any) -> File:
    """A Zarr store, a file or a folder."""
    store = _as_store(path, fs)
    name = store.name
    with wrap_io_errors(name):
        try:
            found = describe(path, fs, name)
        except FileNotFoundError:
            if is_store(store):
                return store
            raise InputError(f"{name} does not exist or cannot be reached: check the path") from None
        # A web server shows a folder as a page.
        return store if not store.listable and is_store(store) else found


def is_store(folder: File) -> bool:
    if "?" in folder.path and folder.remote:
        return False
    with wrap_io_errors(folder.name):
        return any(thread_map(folder.key, ZARR_MARKS, folder.remote))


def _children(folder: File) -> list[File]:
    fs = folder.fs
    with wrap_io_errors(folder.name):
        paths = fs.ls(folder.path, detail=False) if fs else [e.path for e in os.scandir(folder.path)]
    paths = [p for p in paths if not os.path.basename(p.rstrip("/")).startswith((".", "_"))]

    def data_file(path: str) -> File | None:
        file = _entry(path, fs)
        if file.is_folder:
            return file if is_store(file) else None
        return file if _DATA_NAME.search(path) or file.format() != "text" else None

    files = [file for file in thread_map(data_file, paths, folder.remote) if file]
    files = files or [_entry(path, fs) for path in paths if _TABLE_NAME.search(path)]
    if not files:
        raise InputError(f"{folder.name} is not a Zarr store and holds no data files: check the path")
    return files


def _files_at(path: str, fs: Any) -> list[File]:
    store = _as_store(path, fs)
    if store.remote and store.path.endswith(".zarr") and is_store(store):  # one round trip in place of three
        return [store]
    found = _entry(path, fs)
    return _children(found) if found.is_folder and not is_store(found) else [found]


def _expand(given: str, storage_options: Options) -> list[File]:
    if is_url(given):
        from streampca.readers.serial_fs import for_threads

        with wrap_io_errors(redact(given)):
            # s3fs would ask for each object's size first, to split it. Chunks already come many at a time.
            defaults = {"max_concurrency": 1} if given.startswith(("s3://", "s3a://")) else {}
            fs, path = file_system(given, {**defaults, **(storage_options or {})})
            fs.invalidate_cache()
            fs = for_threads(fs)
        pattern = glob.has_magic(path if is_listable(fs) else path.partition("?")[0])
    else:
        fs, path = None, local_path(given)
        pattern = glob.has_magic(path) and not os.path.exists(path)
    with wrap_io_errors(redact(given)):
        paths = [path] if not pattern else fs.glob(path) if fs else glob.glob(path, recursive=True)
    if not paths or not given:
        raise InputError(f"no file matches {redact(given)!r}: check the pattern")
    found = thread_map(partial(_files_at, fs=fs), paths, fs is not None)
    files = sorted((file for files in found for file in files), key=natural_order)
    return _in_archive(files, given, storage_options) if is_url(given) and "::" in given else files


def _in_archive(files: list[File], given: str, storage_options: Options) -> list[File]:
    """A path is unique only within its archive, so that is part of the name."""
    from fsspec.archive import AbstractArchiveFileSystem

    if not isinstance(getattr(files[0].fs, "fs", None), AbstractArchiveFileSystem):
        return files
    outer = given.partition("::")[2]
    options = storage_options if "::" in outer else (storage_options or {}).get(outer.partition("://")[0])
    archive = _expand(outer, options)[0]
    return [replace(file, name=f"{file.name}::{archive.name}", archive=archive) for file in files]


def locate(paths: Sequence[Any], storage_options: Options) -> list[File]:
    """Every file that `paths` name, once: in the order given, and in natural order within a pattern."""
    names = [os.fspath(path) for path in paths]
    found = thread_map(lambda name: _expand(name, storage_options), names, is_url(names[0]))
    return list({(file.name, file.path): file for files in found for file in files}.values())
