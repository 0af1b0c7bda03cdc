import pytest
from cluster.probes import local_client


@pytest.fixture(scope="package", autouse=True)
def no_metadata_lookup():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="session")
def _two_workers():
    with local_client(2, env={"AWS_EC2_METADATA_DISABLED": "true"}) as client:
        yield client


@pytest.fixture
def client(_two_workers):
    """Two worker processes of one thread and 1 GB, active for the test."""
    _two_workers.wait_for_workers(2)
    with _two_workers.as_current():
        yield _two_workers


@pytest.fixture(scope="session")
def _server():
    pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    from s3_server import Server

    server = Server()
    yield server
    server.close()


@pytest.fixture
def s3(_server):
    yield _server
    _server.behave()


@pytest.fixture
def stopped_at_the_end(monkeypatch):
    """Leaves the checkpoint of a fit that was killed just before it could be removed."""

    def fit(pca, data, checkpoint, **options):
        with monkeypatch.context() as patch:
            patch.setattr("streampca.solvers.checkpoint.Checkpoint.remove", lambda self: None)
            return pca.fit(data, checkpoint=checkpoint, **options)

    return fit
