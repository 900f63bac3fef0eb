import ctypes
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

CARDS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("filterwarnings", "error::shardlock.ViolationWarning")
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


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
def fake_cuda(two_ranks, monkeypatch):
    """Tensors with a device and no values, and a CUDA mesh. They move and run forward passes."""
    mesh = DeviceMesh("cuda", [0, 1])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    # A fake tensor keeps its device in Python, and the mode holds weak references to it.
    monkeypatch.setattr(FakeTensor, "data", property(FakeTensor.detach, _become), raising=False)
    monkeypatch.setattr(torch.utils, "weakref", SimpleNamespace(getweakrefs=lambda _: []))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, _=None: tensor.to("cuda"))
    monkeypatch.setattr(torch.Tensor, "to", _to)
    # A build without CUDA has no device guard for it, so lend it the CPU's, which does nothing.
    registry = "_ZN3c104impl26device_guard_impl_registryE"
    guards = (ctypes.c_void_p * 2).in_dll(ctypes.CDLL(torch._C.__file__), registry)
    real, guards[1] = guards[1], guards[1] or guards[0]
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield mesh
    guards[1] = real


def _to(tensor, *args, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    device = "cuda:0" if device == torch.device("cuda") else device
    return torch._C.TensorBase.to(tensor, device or tensor.device, dtype)


def _become(tensor, other):
    tensor.fake_device = other.fake_device
