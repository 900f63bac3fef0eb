"""What it costs to know that a part is unchanged, and to find its aliases.

Run it as `python benches/unchanged.py`. It uses a GPU if there is one, and otherwise the CPU.
The model has SmolLM2-135M's tensors in bf16.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import shardlock
from shardlock._torch.digest import can_compute, digests

MIB = 2**20


def smollm2_tensors(layers: int, device: str) -> nn.Module:
    attention = [(576, 576), (192, 576), (192, 576), (576, 576), (576,)]
    feed_forward = [(1536, 576), (1536, 576), (576, 1536), (576,)]
    shapes = [(49152 * layers // 30, 576), *(attention + feed_forward) * layers, (576,)]
    tensors = (torch.rand(shape).to(device, torch.bfloat16) for shape in shapes)
    return nn.ParameterList(nn.Parameter(tensor, requires_grad=False) for tensor in tensors)


def median_seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(layers: int, repeats: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if not can_compute(torch.device(device)):
        raise SystemExit("this device's kernels compute nothing, so their time would say nothing")
    model = smollm2_tensors(layers, device)
    tensors = list(model.parameters())
    size = sum(tensor.nbytes for tensor in tensors)
    hosts = [torch.empty_like(it, device="cpu", pin_memory=device == "cuda") for it in tensors]
    lock = shardlock.Placement(device=device)
    lock.add("ref", model)

    def copy() -> None:
        for host, tensor in zip(hosts, tensors, strict=True):
            host.copy_(tensor, non_blocking=True)

    def digest() -> None:
        digests([tensor.untyped_storage() for tensor in tensors])

    def trip(inside: Callable[[], object] = lambda: None) -> None:
        with lock.forward("ref"):
            kept = inside()
        lock.vacate()
        del kept

    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{size / MIB:.0f} MiB in {len(tensors)} tensors on {name}", end=", ")
    print(f"with {torch.get_num_threads()} host thread(s)")
    cases: dict[str, Callable[[], object]] = {
        "a plain copy to the host": copy,
        "a digest": digest,
        "a trip, unchanged": trip,
        "a trip, written in place": lambda: trip(tensors[-1].neg_),
        "a trip, written through .data": lambda: trip(lambda: tensors[-1].data.neg_().numel()),
        "a trip, with a new state_dict": lambda: trip(model.state_dict),
        "a digest while offloaded": digest,
    }
    for case, action in cases.items():
        action()  # The first run pins and allocates.
        before = lock.moved_bytes
        seconds = median_seconds(action, repeats)
        moved = (lock.moved_bytes - before) / repeats
        print(f"{case:30} {seconds * 1e3:7.1f} ms {size / seconds / 1e9:6.1f} GB/s", end="")
        print(f" {moved / MIB:6.0f} MiB moved" if moved else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30, help="fewer also scale the vocabulary")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.repeats) < 1:
        parser.error("--layers and --repeats must be at least 1")
    measure(arguments.layers, arguments.repeats)
