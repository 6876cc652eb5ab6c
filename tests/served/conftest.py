import pytest

from genloop import Client
from tests.support.serving import logged_errors, serve


@pytest.fixture(scope="session")
def server(tiny, device):
    """A tiny Llama on a real tritonserver, whose context is long enough to cancel in."""
    with serve(tiny(), device, max_context=4096) as running:
        yield running
        assert running.process.poll() is None
        assert logged_errors(running) == []


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected
