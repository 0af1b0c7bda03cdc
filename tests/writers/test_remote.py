import io

import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from writers.results import failing, scores

from streampca.errors import InputError
from streampca.writers import check_output, write


@pytest.fixture(scope="module")
def options():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server.start()
        options = {
            "key": "dummy",
            "secret": "dummy",
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        }
        fsspec.filesystem("s3", **options).mkdir("results")
        yield options
        server.stop()


def keys(options, prefix):
    return fsspec.filesystem("s3", skip_instance_cache=True, **options).find(f"results/{prefix}")


def load(url, options):
    return xr.open_zarr(url, storage_options=options).scores.load()


def test_a_store_is_whole_or_absent(options):
    url = "s3://results/whole/out.zarr"
    with pytest.raises(RuntimeError):
        write(failing(RuntimeError()), url, storage_options=options)
    assert not keys(options, "whole")
    write(scores(chunks=3), url, storage_options=options)
    before = keys(options, "whole")
    with pytest.raises(RuntimeError):
        write(failing(RuntimeError()), url, overwrite=True, storage_options=options)
    assert keys(options, "whole") == before
    xr.testing.assert_equal(load(url, options), scores())
    write(scores(4, chunks=3), url, overwrite=True, storage_options=options)
    xr.testing.assert_equal(load(url, options), scores(4))
    assert set(keys(options, "whole")) < set(before)


def test_no_metadata_exists_while_chunks_are_written(options):
    seen, lazy = [], scores(chunks=3)

    def look(block):
        seen.extend(keys(options, "late"))
        return block

    watched = lazy.copy(data=lazy.data.map_blocks(look, meta=np.empty((0, 0), "f4")))
    with dask.config.set(scheduler="synchronous"):
        write(watched, "s3://results/late/out.zarr", storage_options=options)
    assert seen
    assert not [key for key in seen if key.endswith("zarr.json")]


def test_workers_write_the_chunks(options):
    distributed = pytest.importorskip("distributed")
    with distributed.Client(n_workers=1, threads_per_worker=1, dashboard_address=None):
        write(scores(chunks=3), "s3://results/cluster.zarr", storage_options=options)
    xr.testing.assert_equal(load("s3://results/cluster.zarr", options), scores())


def test_files_are_uploaded_and_refusals_hold(options):
    remote = fsspec.filesystem("s3", **options)
    write(scores(chunks=3), "s3://results/out.parquet", storage_options=options)
    table = pd.read_parquet(io.BytesIO(remote.cat_file("results/out.parquet")))
    np.testing.assert_array_equal(table.iloc[:, 1:], scores())
    remote.pipe({"results/photos.zarr/cat.jpg": b"1", "results/killed.zarr/scores/c.0.0": b"1"})
    check_output("s3://results/killed.zarr", overwrite=True, storage_options=options)
    for url, overwrite, message in [
        ("s3://results/out.parquet", False, "exists"),
        ("s3://results/photos.zarr", True, "not a Zarr store"),
        ("s3://results/in.zarr/out.nc", True, "lies inside"),
        ("s3://results/*.zarr", True, "plain name"),
    ]:
        with pytest.raises(InputError, match=message):
            check_output(url, overwrite=overwrite, inputs=["s3://results/in.zarr/"], storage_options=options)
