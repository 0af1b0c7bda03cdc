import gc
import json
from pathlib import Path

import dask
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Every full garbage collection would otherwise walk all the libraries and all the tests."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000)


@pytest.fixture(autouse=True)
def _no_stale_scheduler():
    """Dask's settings are process-wide, and a cluster's own threads may put one back after its test."""
    if dask.config.get("scheduler", None) == "dask.distributed":
        try:
            pytest.importorskip("distributed").default_client()
        except ValueError:
            dask.config.set(scheduler=None)


@pytest.fixture(scope="session")
def shared():
    """Real files with outside answers, kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the shared data folder is absent")
    return folder


@pytest.fixture(scope="session")
def expected(shared):
    return json.loads((shared / "expected.json").read_text())
