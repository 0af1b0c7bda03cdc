"""S3 and HTTP, from servers on the loopback interface."""

import io
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import streampca as sp
from streampca import InputError
from streampca.readers import read, read_stored


@pytest.fixture(scope="module")
def s3():
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
        fs = s3fs.S3FileSystem(**options)
        fs.mkdir("readers")
        yield fs, options
        server.stop()


@pytest.fixture
def web(tmp_path):
    pytest.importorskip("aiohttp")
    refused = {}

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            status = next((code for part, code in refused.items() if part in self.path), None)
            if (span := self.headers["Range"]) and self.path.startswith("/ranged"):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                part = (tmp_path / self.path[1:]).read_bytes()[first : last + 1]
                self.send_response(206)
                self.send_header("Content-Length", str(len(part)))
                self.end_headers()
                return io.BytesIO(part)
            return self.send_error(status) if status else super().send_head()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}", refused
        server.shutdown()


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4", "zarr", "shards"])
def test_s3(s3, cube, tmp_path, values, kind):
    fs, options = s3
    for year in "2000", "2001":
        if kind.startswith("NETCDF"):
            encoding = {"zlib": True, "chunksizes": (2, 3, 4)} if kind == "NETCDF4" else {}
            cube(start=year).to_netcdf(tmp_path / year, format=kind, encoding={"sst": encoding})
        else:
            encoding = {"chunks": (2, 3, 4)} | ({"shards": (4, 3, 4)} if kind == "shards" else {})
            cube(start=year).to_zarr(tmp_path / year, consolidated=False, encoding={"sst": encoding})
        fs.put(str(tmp_path / year), f"readers/{kind}/{year}", recursive=True)
    for url in f"s3://readers/{kind}", f"s3://readers/{kind}/20*":
        source = read(url, storage_options=options)
        assert_array_equal(values(source), np.concatenate([cube().sst] * 2))
        assert source.paths == (f"s3://readers/{kind}/2000", f"s3://readers/{kind}/2001")
    assert read_stored(source.paths[0], options).equals(cube())
    with pytest.raises(InputError, match="does not exist"):
        read("s3://readers/none", storage_options=options)


def test_a_replaced_object_is_noticed(s3, tmp_path, values):
    fs, options = s3
    sources = []
    for number in range(2):
        np.save(tmp_path / "a.npy", np.full((2, 2), number))
        fs.put(str(tmp_path / "a.npy"), "readers/a.npy")
        sources.append(read("s3://readers/a.npy", storage_options=options))
    assert values(sources[1]).all()
    with pytest.raises(InputError, match="has changed"):
        values(sources[0])


@pytest.mark.parametrize("status", [403, 500])
def test_a_refused_chunk_is_not_a_fill_value(web, cube, tmp_path, values, status):
    host, refused = web
    cube().to_zarr(tmp_path / "a.zarr", zarr_format=2, encoding={"sst": {"chunks": (2, 3, 4)}})
    source = read(f"http://reader:sesame@{host}/a.zarr")
    assert_array_equal(values(source), cube().sst)
    assert source.paths == (f"http://{host}/a.zarr",)
    refused["sst/1.0.0"] = status
    with pytest.raises(InputError, match=f"chunk 1.0.0.*{status}") as error:
        values(source)
    assert "sesame" not in "".join(traceback.format_exception(error.value))
    refused.clear()
    refused["time/0"] = status
    with pytest.raises(InputError, match=str(status)):
        read(f"http://{host}/a.zarr")


def test_a_signature_stays_out_of_messages(web):
    with pytest.raises(InputError, match=r"none\.nc") as error:
        read(f"http://{web[0]}/none.nc?signature=sesame")
    assert "sesame" not in str(error.value)


@pytest.mark.parametrize("name", ["a.csv", "a.npy", "a.nc", "a.parquet", "a.zarr"])
def test_a_server_that_ignores_ranges_is_named_as_the_cause(web, tmp_path, name):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 2)), columns=["x", "y"])
    write = {
        "a.csv": table.to_csv,
        "a.npy": partial(np.save, arr=table),
        "a.nc": xr.DataArray(table.values).to_netcdf,
        "a.parquet": table.sample(40_000, replace=True, random_state=0).cumsum().to_parquet,
        "a.zarr": partial(zarr.create_array, data=table.values, chunks=(300, 2), shards=(600, 2)),
    }
    write[name](tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*ignores Range requests: download"):
        sp.PCA(1).fit(f"http://{web[0]}/{name}")


def test_a_server_that_honours_ranges_is_read(web, cube, tmp_path, values):
    cube(100).to_netcdf(tmp_path / "ranged.nc")
    assert_array_equal(values(read(f"http://{web[0]}/ranged.nc")), cube(100).sst)


def test_a_model_loads_from_a_server_that_ignores_ranges(web, tmp_path):
    model = sp.PCA(1).fit(np.eye(3))
    model.save(tmp_path / "model.nc")
    assert_array_equal(sp.load(f"http://{web[0]}/model.nc").components_, model.components_)


def test_a_zarr_model_loads_from_a_server_that_lists_nothing(web, tmp_path):
    model = sp.PCA(2).fit(np.random.default_rng(0).normal(size=(20, 4)))
    model.save(tmp_path / "model.zarr")
    assert_array_equal(sp.load(f"http://{web[0]}/model.zarr").components_, model.components_)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_model_in_a_bucket_is_replaced_and_checked(s3, suffix):
    (fs, options), values = s3, np.random.default_rng(0).normal(size=(20, 4))
    url, where = f"s3://readers/model{suffix}", {"storage_options": options}
    sp.PCA(2).fit(values[:10]).save(url, **where)
    sp.load(url, **where).partial_fit(values[10:]).save(url, **where)
    assert sp.load(url, **where).n_samples_seen_ == 20
    if suffix == ".zarr":
        fs.rm(f"{url}/streampca_internal/small_arrays/c.0")
    else:
        fs.pipe(url, (content := fs.cat(url))[:500] + b"?" * 64 + content[564:])
    with pytest.raises(InputError, match="checksum"):
        sp.load(url, **where)
