import pytest

from genloop import Client
from genloop.repository import source
from tests.served.scripted import serve_scripted
from tests.support.routes import KEY
from tests.support.serving import gateway, logged_errors, serve


@pytest.fixture(scope="session")
def server(tiny, device):
    """A tiny Llama on a real tritonserver, whose context is long enough to cancel in.

    It has several frontends, as a GPU has by default. Most other servers have one.
    """
    with serve(tiny(), device, max_context=4096, frontends=2) as running:
        yield running
        assert running.process.poll() is None
        assert logged_errors(running) == []


@pytest.fixture(scope="session")
def dlpack_server(tiny, device):
    """The same, with the worker in the generation model: ids go in and logits come out."""
    with serve(tiny(), device, max_context=4096, sample_in="generation_model") as running:
        yield running
        assert logged_errors(running) == []


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected


@pytest.fixture(scope="session")
def scripted_server(tmp_path_factory):
    with serve_scripted(tmp_path_factory.mktemp("scripted")) as running:
        yield running


@pytest.fixture(scope="session")
def routes(scripted_server):
    """The address of a gateway in front of its model `genloop`, which writes as Qwen does."""
    with gateway(scripted_server, KEY) as base:
        yield base.removesuffix("/v1")


@pytest.fixture(scope="session")
def whisper():
    return source.fetch("openai/whisper-tiny")


@pytest.fixture(scope="session")
def speech_server(whisper, device):
    precision = "fp32" if device == "cuda" else None
    with serve(whisper, device, precision, max_context=448, frontends=2) as running:
        yield running
        assert logged_errors(running) == []
