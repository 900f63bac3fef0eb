"""Tests marked `gpu` run on a real GPU or over the driver double: `pytest -m gpu`."""

import gc

import pytest
import torch
import torch.distributed as dist
from cuda_tools import Double
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

CARDS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line(
        "markers", "arithmetic: needs kernels that compute, unlike the double's"
    )
    config.addinivalue_line("filterwarnings", "error::shardlock.ViolationWarning")
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("arithmetic") and Double.find():
        pytest.skip("the driver double's kernels compute nothing")


@pytest.fixture(autouse=True)
def clean_gpu(request):
    """A GPU test starts with an empty cache and default settings, and leaves no race behind."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    torch.cuda.synchronize()
    gc.collect()
    # Later collections then skip what has been imported, which is most of their time.
    gc.freeze()
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("")
    double = Double.find()
    races = double and double.gauge("races")
    yield
    if double:
        double.heal()
        assert double.gauge("races") == races, "copies on two streams had no order between them"


@pytest.fixture
def double():
    return Double.find() or pytest.skip("it needs the driver double's controls")


@pytest.fixture(params=CARDS)
def card(request):
    return request.param


@pytest.fixture
def two_ranks():
    """This process as the first of two ranks, with collectives that do nothing."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.fixture
def cpu_mesh(two_ranks):
    """With no mesh, FSDP would choose the GPU wherever there is one."""
    return DeviceMesh("cpu", [0, 1])


@pytest.fixture
def cuda_mesh(two_ranks):
    return DeviceMesh("cuda", [0, 1])
