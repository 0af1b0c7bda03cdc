"""Paths and URLs as text: which is which, and how to show one safely."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

Location: TypeAlias = str | os.PathLike[str]
Options: TypeAlias = Mapping[str, Any] | None

ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith(("file://", "local://"))


def local_path(location: str) -> str:
    return os.path.abspath(os.path.expanduser(re.sub(r"^(file|local)://", "", location)))


def redact(text: Location) -> str:
    """Take user names, passwords and queries out of any URL in `text`."""
    text = re.sub(r"(?<=://)[^/]*@", "", str(text))
    # Except on the web, a question mark with no "=" after it is a wildcard.
    return re.sub(r"(https?://[^?\s]*|://[^?]*(?=\?\S*=))\?\S*", r"\1", text)
