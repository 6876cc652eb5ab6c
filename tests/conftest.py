import functools
import os
from pathlib import Path

import pytest

from genloop.device.driver import gpu_count
from genloop.repository import source
from tests.support import checkpoints, hub
from tests.support.hybrid import save_hybrid


def pytest_addoption(parser):
    parser.addoption(
        "--smollm2", help="a folder to use in place of the hub's SmolLM2-135M-Instruct"
    )
    parser.addoption("--flan-t5", help="a folder to use in place of the hub's flan-t5-small")
    parser.addoption(
        "--backend-directory", help="holds Triton's native onnxruntime backend, to test on"
    )


def pytest_configure(config):
    # These libraries' threads spin, and two test processes would then all but stop each other.
    os.environ["OMP_NUM_THREADS"] = os.environ["ORT_INTRA_OP_NUM_THREADS"] = "1"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["GENLOOP_TEST_BACKENDS"] = config.getoption("--backend-directory") or ""


def pytest_collection_modifyitems(items):
    if not gpu_count():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GENLOOP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def cuda():
    """Each test gets its own, since kernels run on the stream of the device opened last."""
    from genloop.device.cuda import CudaDevice

    return CudaDevice()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of the tiny random checkpoint of that name, made on first use."""
    root = tmp_path_factory.mktemp("checkpoints")

    def folder(name="llama"):
        if not (root / name).exists():
            checkpoints.save_tiny(name, root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """The same, for the checkpoints that have linear attention."""
    return functools.cache(lambda name="qwen3_5": save_hybrid(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def smollm2(request):
    given = request.config.getoption("--smollm2")
    return Path(given) if given else hub.download(source.DEFAULT_MODEL)
