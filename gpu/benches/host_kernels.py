"""PyTorch's side of host_kernels.rs. Prints the seconds that each run of one case takes."""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def values(count: int) -> Tensor:
    return torch.linspace(0.01, 1.0, count)


def cast(count: int, source: str, target: str) -> Callable[[], object]:
    before, after = values(count).to(DTYPES[source]), torch.empty(count, dtype=DTYPES[target])
    return lambda: after.copy_(before)


def onload(count: int) -> Callable[[], object]:
    source = values(count)
    return lambda: torch.empty_like(source).copy_(source)


def adamw(count: int) -> Callable[[], object]:
    # One flat tensor, so that PyTorch pays nothing for each of a model's many.
    param = nn.Parameter(values(count))
    param.grad = values(count)
    optimizer = torch.optim.AdamW([param], lr=1e-3, fused=True)
    return lambda: (nn.utils.clip_grad_norm_([param], 1.0), optimizer.step())


def main() -> None:
    threads, runs, count = map(int, sys.argv[1:4])
    case, *options = sys.argv[4:]
    torch.set_num_threads(threads)
    cases: dict[str, Callable[..., Callable[[], object]]] = {
        "cast": cast,
        "onload": onload,
        "adamw": adamw,
    }
    work = cases[case](count, *options)
    for _ in range(runs):
        start = time.perf_counter()
        result = work()
        print(time.perf_counter() - start)
        del result


if __name__ == "__main__":
    main()
