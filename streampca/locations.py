"""Paths and URLs: telling them apart, finding their file system, and showing them without credentials."""

from __future__ import annotations

import hashlib
import os
import re
from typing import TYPE_CHECKING, Any

from streampca.errors import require

if TYPE_CHECKING:  # it imports NumPy, which `streampca --help` does not need
    from streampca.typing import PathLike, StorageOptions

ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
_CLIENTS = {"s3": "s3fs", "s3a": "s3fs", "http": "aiohttp", "https": "aiohttp"}


def is_url(location: str) -> bool:
    """Whether a location needs fsspec. A file:// URL does not."""
    return "://" in location and not location.startswith(("file://", "local://"))


def local_path(location: str) -> str:
    """The absolute path of a local location, which may start with ~ or file://."""
    return os.path.abspath(os.path.expanduser(re.sub(r"^(file|local)://", "", location)))


def file_system(url: str, storage_options: StorageOptions) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path on it."""
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url, **(storage_options or {}))
    except ImportError:
        for link in url.split("::"):
            if client := _CLIENTS.get(link.partition("://")[0]):
                require(client, "cluster")
        raise
    return system, path


def redact(text: PathLike) -> str:
    """Take user names, passwords and queries out of any URL in `text`."""
    text = re.sub(r"(?<=://)[^/]*@", "", str(text))
    # Except on the web, a question mark with no "=" after it is a wildcard.
    return re.sub(r"(https?://[^?\s]*|://[^?]*(?=\?\S*=))\?\S*", r"\1", text)


def digest(*facts: object) -> str:
    """A short hash of some values. Model files store these in place of paths and modification times."""
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()
