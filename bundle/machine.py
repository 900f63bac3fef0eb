"""Prints what this machine is, as lines of JSON. A driver that hangs or crashes loses the rest."""

import ctypes
import json
import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any


def find(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        if found := re.search(pattern, Path(path).read_text(), re.MULTILINE):
            return found[1]
    return None


def ram_free_bytes() -> int | None:
    """The lesser of what the system has available and what a container allows."""
    available_kib = find("/proc/meminfo", r"^MemAvailable:\s+(\d+)")
    limits = [int(available_kib) * 1024] if available_kib else []
    for file in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        if limit := find(file, r"^(\d+)"):
            limits.append(int(limit))
    return min(limits, default=None)


def host() -> dict[str, Any]:
    return {
        "cpu": find("/proc/cpuinfo", r"^model name\s*: (.*)") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "ram_free_bytes": ram_free_bytes(),
        # A kernel's own suffix may name its owner.
        "linux": platform.release().partition("-")[0],
        "glibc": platform.libc_ver()[1],
        "python": platform.python_version(),
        # These settings change the reserved peaks.
        "allocator_settings": os.getenv("PYTORCH_ALLOC_CONF", os.getenv("PYTORCH_CUDA_ALLOC_CONF")),
    }


def driver() -> dict[str, Any]:
    library = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(*arguments):
            raise RuntimeError(f"{function} returned CUDA error {status}")

    def number(function: str, *arguments: object) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value), *arguments)
        return value.value

    def name(ordinal: int) -> str:
        text = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", text, len(text), number("cuDeviceGet", ordinal))
        return text.value.decode()

    call("cuInit", 0)
    version = number("cuDriverGetVersion")
    return {
        "driver_double": hasattr(library, "shardlock_double_calls"),
        "driver": find("/proc/driver/nvidia/version", r"\s(\d+\.\d+(\.\d+)?)\s"),
        "driver_cuda": f"{version // 1000}.{version % 1000 // 10}",
        "gpus": [name(ordinal) for ordinal in range(number("cuDeviceGetCount"))],
    }


def pytorch() -> dict[str, Any]:
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 11):
        raise RuntimeError(f"PyTorch is {torch.__version__}; use a Python with 2.11 or later")
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"PyTorch {torch.__version__} sees no GPU; use a Python with a CUDA build"
        )
    free, total = torch.cuda.mem_get_info(0)
    return {
        "torch": torch.__version__,
        "torch_cuda": torch.version.cuda,
        "gpu_capability": "{}.{}".format(*torch.cuda.get_device_capability(0)),
        "gpu_bytes": total,
        "gpu_free_bytes": free,
    }


if __name__ == "__main__":
    for describe in host, driver, pytorch:
        print(json.dumps(describe()), flush=True)
