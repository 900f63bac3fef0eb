"""What guarding costs, and what driving saves, on SmolLM2-135M's shape with random weights.

Run it as `python benches/bench.py guard` or `python benches/bench.py drive`. On a GPU,
`python benches/bench.py moves` times offloads and onloads beside plain pinned copies.
"""

import argparse
import ctypes
import functools
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
)
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import shardlock

MIB = 2**20
GUARD_SECONDS_MAX = 0.003
Blocks = Callable[[str, str], AbstractContextManager[None]]


def smollm2(layers: int, dtype: torch.dtype = torch.float32) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM  # `moves` runs without it.

    config = LlamaConfig(
        vocab_size=49152 * layers // 30,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config).to(dtype)


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor.ndim)


class Engine:
    """It takes no time, so that none of the guard's hides behind it."""

    def sleep(self, level: int) -> None: ...
    def wake_up(self, tags: list[str]) -> None: ...
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...
    def generate(self) -> None: ...


class HollowAdamW(torch.optim.AdamW):
    def step(self, closure: Any = None) -> Any: ...


def guard_cost(layers: int, tokens: int) -> bool:
    actor, ref, engine = smollm2(layers), smollm2(layers).requires_grad_(False), Engine()
    optimizer = torch.optim.AdamW(actor.parameters())
    ids = torch.ones(1, tokens, dtype=torch.long)

    def step() -> None:
        engine.generate()
        engine.sleep(level=2)
        with torch.no_grad():
            actor(ids), ref(ids)
        actor(ids, labels=ids).loss.backward()
        optimizer.step()
        engine.wake_up(tags=["weights"])
        for pair in actor.named_parameters():
            engine.load_weights([pair])
        engine.wake_up(tags=["kv_cache"])

    def cpu_seconds(steps: int, guarded: bool, **options: Any) -> float:
        with ExitStack() as stack:
            if guarded:
                guard = stack.enter_context(shardlock.Guard("1TiB", device="cpu", **options))
                guard.watch("actor", actor)
                guard.watch("ref", ref)
                guard.watch_engine("rollout", engine, serves="actor")
            times = []
            for _ in range(steps + 1):
                start = time.process_time()
                step()
                times.append(time.process_time() - start)
        return statistics.median(times[1:])

    folder = tempfile.TemporaryDirectory()
    journal = Path(folder.name, "journal")
    plain, guarded = cpu_seconds(2, False), cpu_seconds(2, True, journal=journal)

    # The difference is far below the noise of a step. So take the arithmetic out, and leave every
    # module, gradient and piece of state in place for the guard to read.
    output = actor(ids[:, :2], labels=ids[:, :2])
    scalar = torch.ones((), requires_grad=True)
    actor.forward = ref.forward = lambda *_, **__: type(output)(loss=scalar * 2)
    state, optimizer = optimizer.state, HollowAdamW(actor.parameters())
    optimizer.state = state
    bare = cpu_seconds(200, False)
    with folder, redirect_stderr(io.StringIO()):
        costs = {
            "with no journal": cpu_seconds(200, True) - bare,
            "with a journal": cpu_seconds(200, True, journal=journal) - bare,
            "as the switch sets it": cpu_seconds(200, True, journal=journal, announce=True) - bare,
        }

    print(f"a step of {tokens} tokens: {plain:.2f} s of CPU, and {guarded:.2f} s under the guard")
    print(f"the guard's own time (target: {GUARD_SECONDS_MAX * 1e3:.0f} ms a step):")
    for setting, cost in costs.items():
        print(f"  {cost * 1e3:.2f} ms a step, or {cost / plain:.2%}, {setting}")
    return max(costs.values()) < GUARD_SECONDS_MAX


class Ppo:
    def __init__(self, layers: int, tokens: int) -> None:
        self.models: dict[str, nn.Module] = {name: smollm2(layers) for name in ("actor", "critic")}
        self.optimizers = {n: torch.optim.AdamW(m.parameters()) for n, m in self.models.items()}
        self.models |= {name: smollm2(layers, torch.bfloat16) for name in ("ref", "reward")}
        self.ids = torch.ones(1, tokens, dtype=torch.long)

    def step(self, block: Blocks) -> None:
        with block("generate", "rollout"):
            pass
        for name in ("reward", "actor", "ref", "critic"):
            with block("forward", name), torch.no_grad():
                self.models[name](self.ids)
        for name in ("critic", "actor"):
            with block("update", name):
                self.models[name](self.ids, labels=self.ids).loss.backward()
                self.optimizers[name].step()
                self.optimizers[name].zero_grad()

    def bytes_around_every_pass(self) -> int:
        """What loading before each pass and offloading after it would copy."""
        moved = 0

        @contextmanager
        def block(verb: str, name: str) -> Iterator[None]:
            nonlocal moved
            model = self.models.get(name, self.models["actor"])  # A sync needs the actor.
            tensors = [*model.parameters(), *model.buffers()]
            if verb == "update":
                tensors += [t for one in self.optimizers[name].state.values() for t in one.values()]
            moved += 2 * size_of(tensors)
            yield

        self.step(lambda *_: nullcontext())
        self.step(block)
        return moved


def drive_once(layers: int, tokens: int, budget_in_actors: float, kv_share: float) -> bool:
    ppo = Ppo(layers, tokens)
    weights, baseline = size_of(ppo.models["actor"].parameters()), ppo.bytes_around_every_pass()
    budget, engine = int(budget_in_actors * weights), weights // 2
    lock = shardlock.Placement(budget, device="cpu")
    for name, model in ppo.models.items():
        lock.add(name, model, ppo.optimizers.get(name))
    kv = int(kv_share * budget) - engine
    lock.add_engine("rollout", Engine(), serves="actor", weights=engine, kv=kv)
    for _ in range(3):
        before = lock.moved_bytes
        ppo.step(lambda verb, name: getattr(lock, verb)(name, tokens=tokens))
    moved = lock.moved_bytes - before
    print(
        f"{budget / MIB:6.0f} {kv_share:7.0%} {lock.planned_bytes_per_step:13} {moved:13} {baseline:13}"
        f" {moved / baseline:6.2f}"
    )
    return moved == lock.planned_bytes_per_step and moved <= 0.75 * baseline


def drive_traffic(layers: int, tokens: int) -> bool:
    print("   MiB  engine       planned         moved    every pass  ratio (target: 0.75)")
    # At 100% generation evicts everything. At the first budget, an update does too.
    cases = [(4.9, 1.0), (8.0, 1.0), (8.0, 0.5)]
    return not sum(not drive_once(layers, tokens, *case) for case in cases)


class Slabs(nn.Module):
    """`size` bytes of weights, in tensors of at most 64 MiB, as a 7B model has them."""

    def __init__(self, size: int) -> None:
        super().__init__()
        whole = torch.empty(size, dtype=torch.uint8, device="meta")
        slabs = (torch.empty_like(piece, device="cuda") for piece in whole.split(64 * MIB))
        self.slabs = nn.ParameterList(nn.Parameter(slab, requires_grad=False) for slab in slabs)

    def touch(self) -> None:
        """A part that has not been written would leave the GPU with no copy."""
        self.slabs[0][:1].zero_()


@functools.cache
def gpu_clock() -> tuple[str, Callable[[], float]]:
    """Real seconds, or over the driver double its virtual ones."""
    driver = ctypes.CDLL("libcuda.so.1")
    if not hasattr(driver, "shardlock_double_now"):
        return "wall", time.perf_counter
    driver.shardlock_double_now.restype = ctypes.c_uint64
    return "virtual", lambda: driver.shardlock_double_now() / 1e9


def timed(action: Callable[[], object]) -> float:
    _, now = gpu_clock()
    torch.cuda.synchronize()
    start = now()
    action()
    torch.cuda.synchronize()
    return now() - start


def plain_copy_seconds(size: int, repeats: int) -> dict[str, list[float]]:
    """One copy each way between a flat tensor and pinned memory, each on a stream of its own."""
    gpus = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(2)]
    hosts = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    down, up = torch.cuda.Stream(), torch.cuda.Stream()

    def offload() -> None:
        with torch.cuda.stream(down):
            hosts[0].copy_(gpus[0], non_blocking=True)

    def onload() -> None:
        with torch.cuda.stream(up):
            gpus[1].copy_(hosts[1], non_blocking=True)

    def both() -> None:
        offload()
        onload()

    return {it.__name__: [timed(it) for _ in range(repeats)] for it in (offload, onload, both)}


def per_tensor_seconds(size: int, repeats: int) -> list[float]:
    """A hand-over as frameworks write it: `.to()` of each tensor of one model, and then the other's."""
    leaving, arriving = Slabs(size), Slabs(size).cpu()

    def hand_over() -> None:
        for model, device in ((leaving, "cpu"), (arriving, "cuda")):
            for parameter in model.parameters():
                parameter.data = parameter.data.to(device, non_blocking=True)

    times = []
    for _ in range(2 + repeats):  # The first two pin the host's memory.
        times.append(timed(hand_over))
        leaving, arriving = arriving, leaving
    return times[2:]


def kept_seconds(size: int, repeats: int) -> list[float]:
    """The same under `keep_addresses`, on a GPU with room for both while they move."""
    held = max(size, 64 * MIB)  # A smaller model would be mostly the padding of PyTorch's segments.
    models = {"ref": Slabs(held), "teacher": Slabs(held)}
    lock = shardlock.Placement(4 * held + held // 4, floor=0, keep_addresses=True)
    for name, model in models.items():
        lock.add(name, model)
    rates = []
    for name in [*models] * (2 + repeats):
        before = lock.moved_bytes
        with ExitStack() as block:
            seconds = timed(functools.partial(block.enter_context, lock.forward(name)))
            torch.empty(3 * held, dtype=torch.uint8, device="cuda")
            models[name].touch()
        rates.append(seconds * 2 * size / max(lock.moved_bytes - before, 1))
    return rates[4:]


def placement_seconds(size: int, repeats: int) -> tuple[dict[str, list[float]], float]:
    """Times the entry to blocks, planning included. Also returns the time of `reserve_host`."""
    # The two large models fit together, but not with a block's working memory.
    models = {"ref": Slabs(size), "teacher": Slabs(size), "reward": Slabs(1)}
    lock = shardlock.Placement(2 * size + 1, floor=0)
    for name, model in models.items():
        lock.add(name, model)
    reserving = timed(lock.reserve_host)

    def forward(name: str, working_bytes: int) -> tuple[float, int]:
        before = lock.moved_bytes
        with ExitStack() as block:
            seconds = timed(lambda: block.enter_context(lock.forward(name)))
            torch.empty(working_bytes, dtype=torch.uint8, device="cuda")
            models[name].touch()
        return seconds, round((lock.moved_bytes - before) / size)

    laps = []
    # The first lap measures the blocks, and the second fills the allocator's cache.
    for _ in range(2 + repeats):
        laps.append(
            {
                "offload": forward("reward", 3 * size // 2),  # The teacher leaves.
                "onload": forward("ref", size // 4),
                "both": forward("teacher", size // 4),  # It takes the reference's place.
            }
        )
    for lap in laps[2:]:
        if [copies for _, copies in lap.values()] != [1, 1, 2]:
            raise SystemExit(f"these are not the moves to be timed: {lock.transitions[-12:]}")
    return {move: [lap[move][0] for lap in laps[2:]] for move in laps[0]}, reserving


def move_rates(size: int, repeats: int, as_json: bool) -> bool:
    if not torch.cuda.is_available():
        raise SystemExit("`moves` needs a CUDA device")
    plain = plain_copy_seconds(size, repeats)
    ours, reserving = placement_seconds(size, repeats)
    moves = {}
    for move, target in {"offload": 0.95, "onload": 0.95, "both": 0.9}.items():
        copied = 2 * size if move == "both" else size
        rate, plain_rate = (copied / statistics.median(times[move]) for times in (ours, plain))
        moves[move] = {
            "bytes_per_second": rate,
            "plain_bytes_per_second": plain_rate,
            "ratio": rate / plain_rate,
            "target": target,
        }
    is_met = all(move["ratio"] >= move["target"] for move in moves.values())
    hand_overs = {
        "`Placement`": ours["both"],
        "`keep_addresses`": kept_seconds(size, repeats),
        "`.to()` of each tensor": per_tensor_seconds(size, repeats),
        "plain pinned copies": plain["both"],
    }
    hand_over = {way: statistics.median(times) for way, times in hand_overs.items()}
    gpu, (clock, _) = torch.cuda.get_device_name(), gpu_clock()
    if as_json:
        setting = {"gpu": gpu, "torch": torch.__version__, "clock": clock, "bytes": size}
        results = {"reserve_host_seconds": reserving, "moves": moves, "targets_met": is_met}
        print(json.dumps(setting | results | {"hand_over_seconds": hand_over}))
        return True  # The report has the verdict.
    print(f"{size / MIB:.0f} MiB on {gpu}, by the {clock} clock; pinning took {reserving:.2f} s")
    print("move       GB/s  plain  ratio  target")
    for move, figures in moves.items():
        rate, plain_rate, ratio, target = figures.values()
        print(f"{move:8} {rate / 1e9:6.1f} {plain_rate / 1e9:6.1f} {ratio:6.2f} {target:7.2f}")
    for way, seconds in hand_over.items():
        print(f"a hand-over by {way}: {seconds * 1e3:.2f} ms")
    return is_met


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["guard", "drive", "moves"])
    parser.add_argument("--layers", type=int, default=30, help="fewer also scale the vocabulary")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--bytes", type=int, default=4096 * MIB, help="of each model, for `moves`")
    parser.add_argument("--repeats", type=int, default=5, help="for `moves`, which takes medians")
    parser.add_argument("--json", action="store_true", help="for `moves`")
    arguments = parser.parse_args()
    if arguments.what != "moves":
        benchmark = guard_cost if arguments.what == "guard" else drive_traffic
        return benchmark(arguments.layers, arguments.tokens)
    if arguments.bytes < MIB or arguments.repeats < 1:
        parser.error(f"--bytes must be at least {MIB}, and --repeats at least 1")
    return move_rates(arguments.bytes, arguments.repeats, arguments.json)


if __name__ == "__main__":
    raise SystemExit(0 if main() else "a target was missed")
