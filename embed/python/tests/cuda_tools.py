"""The driver double's controls, and an engine and a model that hold real CUDA memory."""

import ctypes
import functools

import torch
from torch import nn

MIB, GIB = 2**20, 2**30
MILLISECOND = 10**6
UNRETURNED = "memory that `trim` could not return"


class Double:
    """Calls are chosen by how the names of the driver's functions begin."""

    def __init__(self, library):
        self._library = library
        for name in ("now", "calls", "gauge"):
            getattr(library, f"shardlock_double_{name}").restype = ctypes.c_uint64

    @staticmethod
    @functools.cache
    def find():
        try:
            library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            return None
        return Double(library) if hasattr(library, "shardlock_double_marker") else None

    def now(self):
        """This thread's time on the virtual clock, in nanoseconds."""
        return self._library.shardlock_double_now()

    def calls(self, prefix):
        return self._library.shardlock_double_calls(prefix.encode())

    def gauge(self, name):
        return self._library.shardlock_double_gauge(name.encode())

    def compute(self, stream, nanoseconds):
        handle, duration = ctypes.c_size_t(stream.cuda_stream), ctypes.c_uint64(nanoseconds)
        assert self._library.shardlock_double_compute(handle, duration) == 0

    def fail(self, prefix, skip=0, count=1):
        numbers = map(ctypes.c_uint64, (skip, count))
        self._library.shardlock_double_spoil(prefix.encode(), *numbers, False)

    def heal(self):
        self.fail("", count=0)


class Allocation:
    """GPU memory that is not PyTorch's."""

    _runtime = ctypes.CDLL(torch._C.__file__)

    def __init__(self, size):
        self._address = ctypes.c_void_p()
        if self._runtime.cudaMalloc(ctypes.byref(self._address), ctypes.c_size_t(size)):
            self._runtime.cudaGetLastError()
            raise RuntimeError(f"the engine is out of memory: it wants {size} of {free_bytes()}")

    def __del__(self):
        self._runtime.cudaFree(self._address)


class GpuEngine:
    """Like vLLM, it cannot use what PyTorch has cached, and `graphs` stay while it sleeps."""

    def __init__(self, weights, kv, graphs=0):
        self._sizes = {"weights": weights, "kv_cache": kv}
        self.graphs = Allocation(graphs)
        self.awake = {}
        self.wake_up(list(self._sizes))

    def sleep(self, level):
        self.awake.clear()

    def wake_up(self, tags):
        for tag in tags:
            self.awake[tag] = Allocation(self._sizes[tag])

    def is_sleeping(self):
        return not self.awake

    def load_weights(self, weights):
        assert "weights" in self.awake


class Slab(nn.Module):
    """Four parameters that hold `size` bytes, with values that depend on `seed`."""

    def __init__(self, size, seed=0):
        super().__init__()
        starts = [seed * 4 + index for index in range(4)]
        self.rows = nn.ParameterList(torch.arange(size // 16.0) + start for start in starts)

    def forward(self, inputs):
        return sum(self.rows, inputs)


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def held(lock, holder):
    """The GPU memory that `lock.holders()` gives for `holder`."""
    for line in lock.holders().partition("the host")[0].splitlines()[1:]:
        number, unit, name = line.split(maxsplit=2)
        if name.partition(",")[0] == holder:
            return float(number) * 1024 ** ["B", "KiB", "MiB", "GiB"].index(unit)
    return 0
