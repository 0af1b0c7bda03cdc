"""S3 and HTTP, from servers on the loopback interface."""

import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from numpy.testing import assert_array_equal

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
