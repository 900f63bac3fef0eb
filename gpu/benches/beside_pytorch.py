"""PyTorch's side of beside_pytorch.rs, which sends each case as one line of JSON.

Answers each with one line: the wall and CPU seconds of every run.
"""

import gc
import json
import math
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Work = Callable[[], object]


@dataclass
class Case:
    work: list[str]
    shapes: list[list[int]]
    device: str
    threads: int
    runs: int
    warm_up_seconds: float
    folder: str

    def tensors(self, device: str) -> list[Tensor]:
        return [torch.full(shape, 0.02, device=device) for shape in self.shapes]

    def flat(self, device: str) -> Tensor:
        pinned = (device, self.device) == ("cpu", "cuda")
        count = sum(map(math.prod, self.shapes))
        return torch.full([count], 0.02, device=device, pin_memory=pinned)

    def ends(self, direction: str) -> tuple[str, str]:
        return ("cpu", self.device) if direction == "onload" else (self.device, "cpu")

    def finish(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def warm(self, work: Work) -> Work:
        start = time.perf_counter()
        while time.perf_counter() - start < self.warm_up_seconds:
            work()
            self.finish()
        return work


def cast(case: Case, source: str, target: str) -> Work:
    before = case.flat(case.device).to(DTYPES[source])
    after = torch.empty_like(before, dtype=DTYPES[target])
    return case.warm(lambda: after.copy_(before))


def flat(case: Case, direction: str) -> Work:
    """GPU memory is fresh for each onload, and host memory is reused, as ours are."""
    source, target = case.ends(direction)
    before = case.flat(source)
    if direction == "onload":
        return lambda: before.to(target, copy=True)
    after = case.flat(target)
    return lambda: after.copy_(before)


def opposite(case: Case) -> Work:
    """A copy each way at once, between memory that is reused."""
    pairs = [[case.flat(end) for end in case.ends(way)] for way in ("offload", "onload")]
    streams = [torch.cuda.Stream() if case.device == "cuda" else None for _ in pairs]

    def copy() -> None:
        for (before, after), stream in zip(pairs, streams, strict=True):
            with torch.cuda.stream(stream) if stream else nullcontext():
                after.copy_(before, non_blocking=True)

    return copy


def each(case: Case, direction: str) -> Work:
    source, target = case.ends(direction)
    tensors = case.tensors(source)
    return lambda: [tensor.to(target, copy=True) for tensor in tensors]


def fused_adamw(tensors: list[Tensor]) -> tuple[list[nn.Parameter], torch.optim.AdamW]:
    params = [nn.Parameter(tensor) for tensor in tensors]
    for param in params:
        param.grad = param.detach().clone()
    return params, torch.optim.AdamW(params, fused=True)


def adamw(case: Case) -> Work:
    params, optimizer = fused_adamw(case.tensors(case.device))
    return case.warm(lambda: (nn.utils.clip_grad_norm_(params, 1.0), optimizer.step()))


def flat_adamw(case: Case) -> Work:
    """PyTorch at its best: with one tensor and no clip, nearly all the time is the kernel's."""
    _, optimizer = fused_adamw([case.flat(case.device)])
    return case.warm(optimizer.step)


def save(case: Case) -> Work:
    parts = ("params", "exp_avg", "exp_avg_sq")
    state = {part: dict(enumerate(case.tensors(case.device))) for part in parts}

    def write() -> object:
        writer = dcp.FileSystemWriter(case.folder, thread_count=case.threads)
        return dcp.save(state, storage_writer=writer, no_dist=True)

    return write


def measure(case: Case) -> list[tuple[float, float]]:
    torch.set_num_threads(case.threads)
    makers: list[Callable[..., Work]] = [cast, flat, opposite, each, adamw, flat_adamw, save]
    work = {maker.__name__: maker for maker in makers}[case.work[0]](case, *case.work[1:])
    case.finish()
    times = []
    for _ in range(case.runs):
        wall, cpu = time.perf_counter(), time.process_time()
        result = work()
        case.finish()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
        del result
    return times


def main() -> None:
    warnings.simplefilter("ignore")
    print("ready", flush=True)
    for line in sys.stdin:
        times = measure(Case(**json.loads(line)))
        # The other side runs next, and needs the memory.
        gc.collect()
        torch.cuda.empty_cache()
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
