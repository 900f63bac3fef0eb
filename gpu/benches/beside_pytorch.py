"""PyTorch's side of beside_pytorch.rs, which sends one case as JSON.

Prints the wall and CPU seconds of each run.
"""

import json
import math
import sys
import time
import warnings
from collections.abc import Callable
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
    folder: str

    def tensors(self, device: str) -> list[Tensor]:
        return [torch.full(shape, 0.02, device=device) for shape in self.shapes]

    def flat(self, device: str) -> Tensor:
        pinned = (device, self.device) == ("cpu", "cuda")
        count = sum(map(math.prod, self.shapes))
        return torch.full([count], 0.02, device=device, pin_memory=pinned)

    def ends(self, direction: str) -> tuple[str, str]:
        return ("cpu", self.device) if direction == "onload" else (self.device, "cpu")


def cast(case: Case, source: str, target: str) -> Work:
    before = case.flat(case.device).to(DTYPES[source])
    after = torch.empty_like(before, dtype=DTYPES[target])
    return lambda: after.copy_(before)


def flat(case: Case, direction: str) -> Work:
    """Card memory is fresh for each onload, and host memory is reused, as ours are."""
    source, target = case.ends(direction)
    before = case.flat(source)
    if direction == "onload":
        return lambda: before.to(target, copy=True)
    after = case.flat(target)
    return lambda: after.copy_(before)


def each(case: Case, direction: str) -> Work:
    source, target = case.ends(direction)
    tensors = case.tensors(source)
    return lambda: [tensor.to(target, copy=True) for tensor in tensors]


def adamw(case: Case) -> Work:
    params = [nn.Parameter(tensor) for tensor in case.tensors(case.device)]
    for param in params:
        param.grad = param.detach().clone()
    optimizer = torch.optim.AdamW(params, fused=True)
    return lambda: (nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def save(case: Case) -> Work:
    parts = ("params", "exp_avg", "exp_avg_sq")
    state = {part: dict(enumerate(case.tensors(case.device))) for part in parts}

    def write() -> object:
        writer = dcp.FileSystemWriter(case.folder, thread_count=case.threads)
        return dcp.save(state, storage_writer=writer, no_dist=True)

    return write


def main() -> None:
    warnings.simplefilter("ignore")
    case = Case(**json.load(sys.stdin))
    torch.set_num_threads(case.threads)
    makers: list[Callable[..., Work]] = [cast, flat, each, adamw, save]
    work = {maker.__name__: maker for maker in makers}[case.work[0]](case, *case.work[1:])
    for _ in range(case.runs):
        wall, cpu = time.perf_counter(), time.process_time()
        result = work()
        if case.device == "cuda":
            torch.cuda.synchronize()
        print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))
        del result


if __name__ == "__main__":
    main()
