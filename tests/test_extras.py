"""What happens where an optional dependency is not installed."""

import importlib.util
import pydoc
import socket
import sys
from importlib import import_module

import numpy as np
import pytest

import streampca as sp


@pytest.fixture
def nowhere():
    """A port of our own that takes no connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize("folder", ["s3://bucket", "simplecache::s3://bucket", None])
def test_a_url_names_the_extra_that_it_needs(monkeypatch, nowhere, folder):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": nowhere}
    options = {"s3": options} if folder and "::" in folder else options
    registry = import_module("fsspec.registry")
    for module in "s3fs", "aiohttp", "fsspec.implementations.http":
        monkeypatch.setitem(sys.modules, module, None)
    for protocol in "s3", "http":
        monkeypatch.delitem(registry._registry, protocol, raising=False)
    model = sp.PCA(1).fit(np.eye(3))
    for call in sp.open, sp.load, model.save, lambda out, **more: model.transform(np.eye(3), out=out, **more):
        with pytest.raises(ImportError, match=r"streampca\[cluster\]"):
            call(f"{folder or nowhere}/a.nc", storage_options=options)


def test_star_import_and_help_need_no_matplotlib(monkeypatch):
    assert "plot" in sp.__all__
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "streampca.plot", raising=False)
    fresh, names = importlib.util.module_from_spec(sp.__spec__), {}
    monkeypatch.setitem(sys.modules, "streampca", fresh)
    sp.__spec__.loader.exec_module(fresh)
    exec("from streampca import *", names)
    assert names["PCA"].__name__ in pydoc.render_doc(fresh)
    with pytest.raises(ImportError, match=r"streampca\[plot\]"):
        _ = fresh.plot


@pytest.mark.parametrize(
    ("head", "package", "message"),
    [
        (b"GRIB\0\0\0\2", "cfgrib", r"GRIB.*cfgrib.*streampca\[grib\]"),
        (b"II*\0\x08\0\0\0", "rioxarray", r"GeoTIFF.*rioxarray.*streampca\[geotiff\]"),
        (b"PK\3\4" + bytes(26) + b"xl/", "openpyxl", r"Excel.*openpyxl.*streampca\[excel\]"),
    ],
)
def test_a_format_names_its_package(monkeypatch, tmp_path, head, package, message):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / "data").write_bytes(head + bytes(100))
    with pytest.raises(ImportError, match=message):
        sp.open(tmp_path / "data")
